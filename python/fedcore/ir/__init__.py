"""The intermediate representation of computations. Internal; nothing here loads TensorFlow."""
