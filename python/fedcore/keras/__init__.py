"""Keras and TensorFlow models, behind the seam of `learning`, which exports their public names."""
