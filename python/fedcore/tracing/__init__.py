"""Turns Python functions into computations. Internal; nothing here loads TensorFlow."""
