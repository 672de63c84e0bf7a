"""All of TensorFlow's and Keras's private API that fedcore uses, each beside the check of it."""
