"""Models in TensorFlow: those that hold variables, and those made of pure functions."""
