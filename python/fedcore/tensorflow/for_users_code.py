"""What code without a framework needs where a user's function or global seed is TensorFlow's."""

import tensorflow as tf

from fedcore.tensorflow.internals.graphs import global_seed
from fedcore.tensorflow.tracing import computation
from fedcore.tensorflow.typing import Spec, Tensor
from fedcore.types import TensorType

__all__ = ["bytes_of", "computation", "global_seed", "random_integer", "spec_of"]


def spec_of(kind: TensorType) -> Spec:
    return tf.TensorSpec(kind.shape, kind.dtype)


def bytes_of(value: object) -> Tensor:
    """The int64 size of a tensor, which may be known only when the graph runs."""
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype == tf.string:
        return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
    return tf.size(tensor, tf.int64) * tensor.dtype.size


def random_integer(stop: int) -> Tensor:
    return tf.random.uniform([], 0, stop, tf.int64)
