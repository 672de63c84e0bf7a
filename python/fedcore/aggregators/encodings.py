"""How a tensor between two bounds becomes integers, and their modular sum a total."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.aggregators import value_types
from fedcore.tensorflow.failures import SLOT, require
from fedcore.types import TensorType
from fedcore.types.tensors import DType

MODULUS = 2**63
MAX_CLIENTS = 2**28
"""A client moves a sum by at most 2**33, so this many cannot take it halfway round `MODULUS`."""

_STEPS = 2**32 - 1
# The middle of the range in which float64 holds the integers and nothing else.
_ROUNDER = 1.5 * 2**52


class Encoding(abc.ABC):
    """Each method is TensorFlow code. `place` starts an error message."""

    @abc.abstractmethod
    def grid(self, lower: Any, upper: Any) -> tuple[Any, ...]:
        """What the other methods need of the bounds. The server computes it once a round."""

    @abc.abstractmethod
    def encode(self, tensor: Any, grid: Sequence[Any]) -> Any:
        """`tensor`, clipped to the bounds, as int64 digits: one tensor, or a tuple of them."""

    @abc.abstractmethod
    def decode(self, total: Any, count: Any, grid: Sequence[Any], place: str) -> Any:
        """The sum of `count` clipped tensors, from the sum of their digits."""


@dataclasses.dataclass(frozen=True)
class Floats(Encoding):
    """Rounds to the nearest multiple of a step of `(upper - lower) / (2**32 - 1)`.

    For large float32 tensors the step is the power of two below that, which halves the work.
    Multiples are counted from the number between the bounds that is nearest to zero, so zero stays
    exact and bounds far from it lose nothing. `spans_zero` promises that this number is zero.
    """

    spans_zero: bool

    def grid(self, lower: Any, upper: Any) -> tuple[Any, ...]:
        low, high = tf.cast(lower, tf.float64), tf.cast(upper, tf.float64)
        origin = tf.minimum(tf.maximum(low, 0.0), high)
        # Halves, because the span can overflow. Equal bounds would give a step of zero.
        step = tf.maximum((high / 2 - low / 2) / (_STEPS / 2), np.finfo(np.float64).tiny)
        exponent_bits = tf.bitwise.bitwise_and(tf.bitcast(step, tf.int64), 0x7FF << 52)
        return lower, upper, origin, step, tf.bitcast(exponent_bits, tf.float64) * _ROUNDER

    def encode(self, tensor: Any, grid: Sequence[Any]) -> Any:
        lower, upper, origin, step, rounder = grid
        is_quick = _is_large_float32(tensor.dtype, tensor.shape)
        if is_quick and lower.shape.rank == upper.shape.rank == 0:
            # One pass, where tf.clip_by_value makes two.
            tensor = tf.raw_ops.ClipByValue(t=tensor, clip_value_min=lower, clip_value_max=upper)
        else:
            tensor = tf.minimum(tf.maximum(tensor, lower), upper)
        wide = tf.cast(tensor, tf.float64)
        distance = wide if self.spans_zero else wide - origin
        if is_quick:
            # The last bit of `rounder` is worth one step. So this one addition scales and rounds,
            # and its bits are those of `rounder` plus the number of steps.
            return tf.bitcast(distance + rounder, tf.int64)
        return tf.cast(tf.math.rint(distance / step), tf.int64)

    def decode(self, total: Any, count: Any, grid: Sequence[Any], place: str) -> Any:
        lower, _, origin, step, rounder = grid
        if _is_large_float32(lower.dtype, total.shape):
            total, step = total - count * tf.bitcast(rounder, tf.int64), rounder / _ROUNDER
        result = _signed(total) * step
        if not self.spans_zero:
            result += tf.cast(count, tf.float64) * origin
        return tf.cast(result, lower.dtype)


class ScaledFloats(Floats):
    """Takes only its step from the bounds. A second digit shows if the sum can have wrapped."""

    _UNIT, _MAX_UNITS = 2.0**31, 2**30

    def encode(self, tensor: Any, grid: Sequence[Any]) -> Any:
        step = grid[3]
        peak = tf.maximum(tf.maximum(tf.reduce_max(tensor), -tf.reduce_min(tensor)), 0)
        units = tf.math.ceil(tf.cast(peak, tf.float64) / step / self._UNIT)
        steps = tf.math.rint(tf.cast(tensor, tf.float64) / step)
        return tf.cast(steps, tf.int64), tf.cast(tf.minimum(units, self._MAX_UNITS), tf.int64)

    def decode(self, total: Any, count: Any, grid: Sequence[Any], place: str) -> Any:
        (steps, units), (_, upper, _, step, _) = total, grid
        message = (
            f"{place}: expected magnitudes that add up to less than 2**30 times the learnt bound, "
            f"{SLOT}, found more. Scale the values or their weights down."
        )
        shown = [tf.strings.format("{}", upper)]
        with tf.control_dependencies(
            [require(units < self._MAX_UNITS, OverflowError, message, shown)]
        ):
            return tf.cast(_signed(steps) * step, upper.dtype)


def _is_large_float32(dtype: Any, shape: Any) -> bool:
    return dtype == tf.float32 and not value_types.is_small(TensorType(dtype, shape))


@dataclasses.dataclass(frozen=True)
class Integers(Encoding):
    """Exact: the distance from the lower bound, at most `span`, in one or two 32-bit digits."""

    span: int

    def grid(self, lower: Any, upper: Any) -> tuple[Any, ...]:
        return lower, upper

    def encode(self, tensor: Any, grid: Sequence[Any]) -> Any:
        distance = _distance(tensor, *grid)
        if self.span <= _STEPS:
            return distance
        high = tf.bitwise.right_shift(distance, 32)
        return tf.bitwise.bitwise_and(distance, _STEPS), tf.bitwise.bitwise_and(high, _STEPS)

    def decode(self, total: Any, count: Any, grid: Sequence[Any], place: str) -> Any:
        digits = [total] if self.span <= _STEPS else total
        terms = [(digit, tf.constant(2 ** (32 * i), tf.int64)) for i, digit in enumerate(digits)]
        return _sum_of_products([*terms, (count, grid[0])], grid[0].dtype, place)


class UnclippedIntegers(Integers):
    """Takes the whole range of the dtype for its bounds."""

    def grid(self, lower: Any, upper: Any) -> tuple[Any, ...]:
        return tf.constant(lower.dtype.min, lower.dtype), tf.constant(lower.dtype.max, lower.dtype)


class UnclippedFloats(Encoding):
    """Ignores the bounds. Four signed digits hold a number below 2**64, in steps of 2**-64."""

    _UNITS = (2.0**32, 1.0, 2.0**-32, 2.0**-64)

    def grid(self, lower: Any, upper: Any) -> tuple[Any, ...]:
        return (lower,)

    def encode(self, tensor: Any, grid: Sequence[Any]) -> Any:
        rest = tf.cast(tensor, tf.float64)
        is_too_large, digits = tf.reduce_any(tf.abs(rest) >= 2.0**64), []
        for unit in self._UNITS:
            digits.append(tf.math.rint(rest / unit))
            rest -= digits[-1] * unit
        return tuple(tf.cast(part, tf.int64) for part in (is_too_large, *digits))

    def decode(self, total: Any, count: Any, grid: Sequence[Any], place: str) -> Any:
        too_large, *digits = total
        message = f"{place}: expected magnitudes below 2**64, found more at {SLOT} clients."
        parts = (_signed(x) * unit for x, unit in zip(digits, self._UNITS, strict=True))
        check = require(tf.equal(too_large, 0), OverflowError, message, [too_large])
        with tf.control_dependencies([check]):
            return tf.cast(sum(parts), grid[0].dtype)


def unclipped(dtype: DType) -> Encoding:
    return UnclippedFloats() if dtype.kind == "f" else UnclippedIntegers(256**dtype.itemsize - 1)


def _signed(residue: Any) -> Any:
    """As a float64, the number nearest to zero that has this residue."""
    return tf.cast(tf.bitwise.right_shift(tf.bitwise.left_shift(residue, 1), 1), tf.float64)


def _distance(tensor: Any, lower: Any, upper: Any) -> Any:
    """How far the clipped tensor is above `lower`, modulo 2**64."""
    clipped = tf.minimum(tf.maximum(tensor, lower), upper)
    return tf.cast(clipped, tf.int64) - tf.cast(lower, tf.int64)


def _sum_of_products(terms: Sequence[tuple[Any, Any]], dtype: Any, place: str) -> Any:
    """The exact result in `dtype`, or an OverflowError. The terms themselves may overflow."""

    def computed_in(wide: Any) -> Any:
        first, *others = (tf.cast(a, wide) * tf.cast(b, wide) for a, b in terms)
        return sum(others, first)

    # Integers give the result up to a multiple of 2**bits, and floats tell which multiple.
    wrapped, rough = tf.cast(computed_in(tf.int64), dtype), computed_in(tf.float64)
    fits = tf.reduce_all(tf.abs(rough - tf.cast(wrapped, tf.float64)) < 2.0 ** (8 * dtype.size - 1))
    message = f"{place}: the total over {SLOT} clients does not fit {dtype.name}."
    advice = " Use a wider dtype." if dtype.size < 8 else ""
    with tf.control_dependencies([require(fits, OverflowError, message + advice, [terms[-1][0]])]):
        return tf.identity(wrapped)
