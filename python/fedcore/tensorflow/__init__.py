"""Local computations, written in TensorFlow."""

from fedcore._lazy import explain_missing_names
from fedcore.tensorflow.tracing import computation

__all__ = ["computation"]
explain_missing_names(__name__)
