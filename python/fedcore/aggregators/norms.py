"""TensorFlow code for the norm of all of a value's tensors together, and for limiting it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore.aggregators import nested, value_types
from fedcore.types import TensorType

# Between these, float32 squares neither overflow nor lose anything that matters to underflow.
_LEAST_SAFE_NORM, _GREATEST_SAFE_NORM = 1e-12, 1e18


def exceeds(norm: Any, limit: Any) -> Any:
    """Whether `norm` is above `limit`, or is NaN."""
    # Not `~(norm <= limit)`, which TensorFlow's optimiser turns into `norm > limit`.
    return (norm > limit) | tf.math.is_nan(norm)


def clip(flat: Sequence[Any], limit: Any) -> tuple[list[Any], Any]:
    """The tensors, scaled down to an L2 norm of `limit` if theirs is larger, and their own norm."""

    def scaled(norm: Any) -> tuple[list[Any], Any]:
        bound = tf.cast(limit, norm.dtype)
        # A NaN norm spoils every element, so that none gets past unclipped.
        factor = tf.where(norm <= bound, tf.ones([], norm.dtype), bound / norm)
        return [_scaled(tensor, factor, tf.multiply) for tensor in flat], tf.cast(norm, tf.float32)

    return _given_l2_norm(flat, scaled)


def clip_finite(flat: Sequence[Any], limit: Any) -> tuple[list[Any], Any]:
    """As `clip`, in at least 32 bits. Tensors of which any is not finite count as zeros."""

    def scaled(norm: Any) -> tuple[list[Any], Any]:
        bound, is_finite = tf.cast(limit, norm.dtype), tf.math.is_finite(norm)
        factor = tf.where(norm <= bound, tf.ones([], norm.dtype), bound / norm)
        factor, norm = (tf.where(is_finite, x, tf.zeros([], x.dtype)) for x in (factor, norm))
        results = [_scaled(nested.widened(x), factor, tf.math.multiply_no_nan) for x in flat]
        return results, tf.cast(norm, tf.float32)

    return _given_l2_norm(flat, scaled)


def _scaled(tensor: Any, factor: Any, multiply: Callable[[Any, Any], Any]) -> Any:
    dtype = max(tensor.dtype, factor.dtype, key=lambda dtype: dtype.size)
    return tf.cast(multiply(tf.cast(tensor, dtype), tf.cast(factor, dtype)), tensor.dtype)


def zero(flat: Sequence[Any], limit: Any, order: float) -> tuple[list[Any], Any]:
    """The tensors, or zeros if their norm of that order is above `limit`, and that norm."""
    found = norm(flat, order)
    is_over = exceeds(found, limit)
    if _are_small(flat):
        return [tf.where(is_over, tf.zeros([], x.dtype), x) for x in flat], found
    # A branch hands the usual client's tensors on without a pass over them.
    zeros = tf.cond(is_over, lambda: tuple(map(tf.zeros_like, flat)), lambda: tuple(flat))
    return list(zeros), found


def norm(flat: Sequence[Any], order: float) -> Any:
    """The float32 norm of order 1, 2 or infinity."""
    if order == 2:
        return _given_l2_norm(flat, lambda norm: tf.cast(norm, tf.float32))
    if order == math.inf:
        # Two reductions are quicker than making the absolute values.
        ends = [end for x in flat for end in (tf.reduce_max(x), -tf.reduce_min(x))]
        return tf.reduce_max(_stacked(ends))
    return tf.reduce_sum(_stacked([tf.reduce_sum(tf.abs(nested.widened(x))) for x in flat]))


def _given_l2_norm(flat: Sequence[Any], then: Callable[[Any], Any]) -> Any:
    """`then(norm)`. The norm is a float64 where float32 might not give it."""
    if flat and _are_small(flat):
        return then(_careful_l2_norm(flat))
    halves = [tf.nn.l2_loss(nested.widened(tensor)) for tensor in flat]
    norm = tf.sqrt(2 * tf.reduce_sum(_stacked(halves)))
    if not flat:
        return then(norm)
    is_safe = (norm > _LEAST_SAFE_NORM) & (norm < _GREATEST_SAFE_NORM)
    return tf.cond(is_safe, lambda: then(norm), lambda: then(_careful_l2_norm(flat)))


def _careful_l2_norm(flat: Sequence[Any]) -> Any:
    joined = tf.concat([tf.reshape(tf.cast(x, tf.float64), [-1]) for x in flat], axis=0)
    if all(tensor.dtype != tf.float64 for tensor in flat):
        return tf.sqrt(tf.reduce_sum(tf.square(joined)))
    unit = tf.clip_by_value(tf.reduce_max(tf.abs(joined)), 1e-300, 1e300)
    return unit * tf.sqrt(tf.reduce_sum(tf.square(joined / unit)))


def _stacked(scalars: Sequence[Any]) -> Any:
    """A float32 vector, with a zero that stands in when there is nothing else."""
    return tf.stack([*(tf.cast(scalar, tf.float32) for scalar in scalars), 0.0])


def _are_small(flat: Sequence[Any]) -> bool:
    return value_types.is_small(*(TensorType(tensor.dtype, tensor.shape) for tensor in flat))
