"""Finds infinities and NaNs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.arrays import stacks


def all_finite(tensors: Sequence[Any]) -> Any:
    """A scalar tensor: whether every floating-point element is finite."""
    checks = [tf.reduce_all(tf.math.is_finite(t)) for t in _floats(tensors)]
    return tf.reduce_all(checks) if checks else tf.constant(True)


def surely_finite(tensors: Sequence[Any]) -> Any:
    """As `all_finite` in one pass with no temporaries, but also false when a sum overflows."""
    sums = [tf.cast(tf.reduce_sum(t), tf.float32) for t in _floats(tensors)]
    return tf.math.is_finite(tf.add_n(sums)) if sums else tf.constant(True)


def _floats(tensors: Sequence[Any]) -> list[Any]:
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating]
    return stacks.join(floats, stacks.groups(floats))
