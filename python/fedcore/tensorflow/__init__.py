"""Local computations, written in TensorFlow."""

from fedcore._lazy import explain_missing_names
from fedcore.tensorflow.tracing import computation
from fedcore.tensorflow.transforms import transform_args, transform_result
from fedcore.types.conversions import tensorflow_to_type as to_type

__all__ = ["computation", "to_type", "transform_args", "transform_result"]
explain_missing_names(__name__)
