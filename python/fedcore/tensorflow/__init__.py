"""Local computations, written in TensorFlow."""

from fedcore.tensorflow.tracing import computation

__all__ = ["computation"]
