"""Keras's optimizers as pure steps, and any optimizer's steps as `fit` takes them."""
