"""Keras's recurrent layers in a form that is faster on a CPU."""
