"""Sums inside a graph that raise an OverflowError where `+` would wrap."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from fedcore.ir.secure import overflow_message
from fedcore.runtime.reducers import elementwise, integer_sum
from fedcore.tensorflow import specs
from fedcore.tensorflow.failures import require
from fedcore.tensorflow.typing import Tensor
from fedcore.types import TensorType, tensors


def carried_types(kind: TensorType) -> Sequence[TensorType]:
    """The types to add values of `kind` up in, side by side."""
    if tensors.is_integer(kind.dtype):
        return integer_sum.carried_types(kind)
    return elementwise.Sum(kind).carried_types


def total(carried: Iterator[Tensor], kind: TensorType, caller: str, field: str) -> Tensor:
    """Takes the sums in the `carried_types`, and gives the one in `kind`."""
    parts = [next(carried) for _ in carried_types(kind)]
    result = tf.cast(parts[0], specs.tf_dtype(kind.dtype))
    if not tensors.is_integer(kind.dtype):
        return result
    distance = tf.abs(tf.cast(parts[-1], tf.float64) - tf.cast(result, tf.float64))
    fits = tf.reduce_all(distance < 2.0 ** (np.iinfo(kind.dtype).bits - 1))
    check = require(fits, OverflowError, overflow_message(caller, field, kind.dtype))
    with tf.control_dependencies([check]):
        return tf.identity(result)
