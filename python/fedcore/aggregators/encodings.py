"""How a tensor between two bounds becomes small non-negative integers, and their sum a total."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from fedcore.aggregators import parts
from fedcore.tensorflow.failures import SLOT, require
from fedcore.types import TensorType

_STEPS = 2**32 - 1


class Encoding(abc.ABC):
    """Each method is TensorFlow code. `place` starts an error message."""

    @property
    @abc.abstractmethod
    def bitwidth(self) -> int:
        """The bits that an encoded value may need."""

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
    """Rounds to the nearest multiple of `(upper - lower) / (2**32 - 1)`.

    Multiples are counted from the number between the bounds that is nearest to zero, so zero stays
    exact and bounds far from it lose nothing. `spans_zero` promises that this number is zero.
    """

    spans_zero: bool

    @property
    def bitwidth(self) -> int:
        # Rounding at both ends can give a little more than `_STEPS`.
        return 33

    def grid(self, lower: Any, upper: Any) -> tuple[Any, ...]:
        low, high = tf.cast(lower, tf.float64), tf.cast(upper, tf.float64)
        origin = tf.minimum(tf.maximum(low, 0.0), high)
        # Halves, because the span can overflow. Equal bounds give infinity.
        scale = tf.minimum(_STEPS / 2 / (high / 2 - low / 2), tf.float64.max)
        # Even, so that ties round the same way with the offset as without it.
        offset = 2 * tf.floor((low - origin) * scale / 2)
        return lower, upper, origin, scale, 2.0**52 - offset

    def encode(self, tensor: Any, grid: Sequence[Any]) -> Any:
        lower, upper, origin, scale, shift = grid
        if lower.shape.rank == upper.shape.rank == 0:
            # One pass, where tf.clip_by_value makes two.
            tensor = tf.raw_ops.ClipByValue(t=tensor, clip_value_min=lower, clip_value_max=upper)
        else:
            tensor = tf.clip_by_value(tensor, lower, upper)
        wide = tf.cast(tensor, tf.float64)
        # From 2**52 on, float64 holds only integers, in its low bits: this addition rounds too.
        rounded = (wide if self.spans_zero else wide - origin) * scale + shift
        is_small = parts.is_small(TensorType(tensor.dtype, tensor.shape))
        digits = (tf.cast if is_small else tf.bitcast)(rounded, tf.int64)
        return tf.bitwise.bitwise_and(digits, 2**self.bitwidth - 1)

    def decode(self, total: Any, count: Any, grid: Sequence[Any], place: str) -> Any:
        lower, _, origin, scale, shift = grid
        steps = total + count * tf.cast(2.0**52 - shift, tf.int64)
        result = tf.cast(steps, tf.float64) / scale
        if not self.spans_zero:
            result += tf.cast(count, tf.float64) * origin
        return tf.cast(result, lower.dtype)


@dataclasses.dataclass(frozen=True)
class Integers(Encoding):
    """Exact: the distance from the lower bound, at most `span`, in one or two 32-bit digits."""

    span: int

    @property
    def bitwidth(self) -> int:
        return min(self.span.bit_length(), 32)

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


class CoarseIntegers(Encoding):
    """The distance from the lower bound, rounded down to a step that leaves it 32 bits."""

    @property
    def bitwidth(self) -> int:
        return 32

    def grid(self, lower: Any, upper: Any) -> tuple[Any, ...]:
        span = tf.cast(upper - lower, tf.uint64)
        return lower, upper, span // _STEPS + 1

    def encode(self, tensor: Any, grid: Sequence[Any]) -> Any:
        lower, upper, step = grid
        return tf.cast(tf.cast(_distance(tensor, lower, upper), tf.uint64) // step, tf.int64)

    def decode(self, total: Any, count: Any, grid: Sequence[Any], place: str) -> Any:
        lower, _, step = grid
        return _sum_of_products([(total, step), (count, lower)], lower.dtype, place)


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
