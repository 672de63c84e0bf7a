"""How a tensor between two bounds becomes integers, and their modular sum a total."""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fedcore.aggregators import nested, value_types
from fedcore.arrays import xp
from fedcore.arrays.namespace import SLOT
from fedcore.arrays.typing import Nest, Tensor
from fedcore.types import TensorType
from fedcore.types.tensors import DType

MODULUS = 2**63
MAX_CLIENTS = 2**28
"""A client moves a sum by at most 2**33, so this many cannot take it halfway round `MODULUS`."""

_STEPS = 2**32 - 1
# The middle of the range in which float64 holds the integers and nothing else.
_ROUNDER = 1.5 * 2**52


class Encoding(abc.ABC):
    """Each method is part of a formula. `place` starts an error message."""

    @abc.abstractmethod
    def grid(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, ...]:
        """What the other methods need of the bounds. The server computes it once a round."""

    @abc.abstractmethod
    def encode(self, tensor: Tensor, grid: Sequence[Tensor]) -> Nest:
        """`tensor`, clipped to the bounds, as int64 digits: one tensor, or a tuple of them."""

    @abc.abstractmethod
    def decode(self, total: Nest, count: Tensor, grid: Sequence[Tensor], place: str) -> Tensor:
        """The sum of `count` clipped tensors, from the sum of their digits."""


@dataclasses.dataclass(frozen=True)
class Floats(Encoding):
    """Rounds to the nearest multiple of a step of `(upper - lower) / (2**32 - 1)`.

    For large float32 tensors the step is the power of two below that, which halves the work.
    Multiples are counted from the number between the bounds that is nearest to zero, so zero stays
    exact and bounds far from it lose nothing. `spans_zero` promises that this number is zero.
    """

    spans_zero: bool

    def grid(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, ...]:
        low, high = xp.astype(lower, np.float64), xp.astype(upper, np.float64)
        origin = xp.minimum(xp.maximum(low, 0.0), high)
        # Halves, because the span can overflow. Equal bounds would give a step of zero.
        step = xp.maximum((high / 2 - low / 2) / (_STEPS / 2), np.finfo(np.float64).tiny)
        exponent_bits = xp.bitwise_and(xp.bitcast(step, np.int64), 0x7FF << 52)
        return lower, upper, origin, step, xp.bitcast(exponent_bits, np.float64) * _ROUNDER

    def encode(self, tensor: Tensor, grid: Sequence[Tensor]) -> Nest:
        lower, upper, origin, step, rounder = grid
        tensor, is_quick = xp.clip(tensor, lower, upper), _is_large_float32(tensor, lower)
        wide = xp.astype(tensor, np.float64)
        distance = wide if self.spans_zero else wide - origin
        if is_quick:
            # The last bit of `rounder` is worth one step. So this one addition scales and rounds,
            # and its bits are those of `rounder` plus the number of steps.
            return xp.bitcast(distance + rounder, np.int64)
        return xp.astype(xp.round(distance / step), np.int64)

    def decode(self, total: Nest, count: Tensor, grid: Sequence[Tensor], place: str) -> Tensor:
        lower, _, origin, step, rounder = grid
        if _is_large_float32(total, lower):
            total, step = total - count * xp.bitcast(rounder, np.int64), rounder / _ROUNDER
        result = _signed_from_residue(total) * step
        if not self.spans_zero:
            result += xp.astype(count, np.float64) * origin
        return xp.astype(result, xp.dtype(lower))


class ScaledFloats(Floats):
    """Takes only its step from the bounds. A second digit shows if the sum can have wrapped."""

    _UNIT, _MAX_UNITS = 2.0**31, 2**30

    def encode(self, tensor: Tensor, grid: Sequence[Tensor]) -> Nest:
        step = grid[3]
        peak = xp.maximum(xp.maximum(nested.greatest(tensor), -nested.least(tensor)), 0)
        units = xp.ceil(xp.astype(peak, np.float64) / step / self._UNIT)
        steps = xp.round(xp.astype(tensor, np.float64) / step)
        return xp.astype(steps, np.int64), xp.astype(xp.minimum(units, self._MAX_UNITS), np.int64)

    def decode(self, total: Nest, count: Tensor, grid: Sequence[Tensor], place: str) -> Tensor:
        (steps, units), (_, upper, _, step, _) = total, grid
        message = (
            f"{place}: expected magnitudes that add up to less than 2**30 times the learnt bound, "
            f"{SLOT}, found more. Scale the values or their weights down."
        )
        xp.require(units < self._MAX_UNITS, OverflowError, message, [upper])
        return xp.astype(_signed_from_residue(steps) * step, xp.dtype(upper))


def _is_large_float32(tensor: Tensor, bound: Tensor) -> bool:
    kind = TensorType(xp.dtype(bound), xp.shape(tensor))
    return kind.dtype == np.float32 and not value_types.is_small(kind)


@dataclasses.dataclass(frozen=True)
class Integers(Encoding):
    """Exact: the distance from the lower bound, at most `span`, in one or two 32-bit digits."""

    span: int

    def grid(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, ...]:
        return lower, upper

    def encode(self, tensor: Tensor, grid: Sequence[Tensor]) -> Nest:
        distance = _distance(tensor, *grid)
        if self.span <= _STEPS:
            return distance
        high = xp.bitwise_right_shift(distance, 32)
        return xp.bitwise_and(distance, _STEPS), xp.bitwise_and(high, _STEPS)

    def decode(self, total: Nest, count: Tensor, grid: Sequence[Tensor], place: str) -> Tensor:
        digits = [total] if self.span <= _STEPS else total
        terms = [(digit, xp.asarray(2 ** (32 * i), np.int64)) for i, digit in enumerate(digits)]
        return _sum_of_products([*terms, (count, grid[0])], xp.dtype(grid[0]), place)


class UnclippedIntegers(Integers):
    """Takes the whole range of the dtype for its bounds."""

    def grid(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, ...]:
        limits = np.iinfo(xp.dtype(lower))
        return tuple(xp.asarray(end, limits.dtype) for end in (limits.min, limits.max))


class UnclippedFloats(Encoding):
    """Ignores the bounds. Four signed digits hold a number below 2**64, in steps of 2**-64."""

    _UNITS = (2.0**32, 1.0, 2.0**-32, 2.0**-64)

    def grid(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, ...]:
        return (lower,)

    def encode(self, tensor: Tensor, grid: Sequence[Tensor]) -> Nest:
        rest = xp.astype(tensor, np.float64)
        is_too_large, digits = xp.any(xp.abs(rest) >= 2.0**64), []
        for unit in self._UNITS:
            digits.append(xp.round(rest / unit))
            rest -= digits[-1] * unit
        return tuple(xp.astype(part, np.int64) for part in (is_too_large, *digits))

    def decode(self, total: Nest, count: Tensor, grid: Sequence[Tensor], place: str) -> Tensor:
        too_large, *digits = total
        message = f"{place}: expected magnitudes below 2**64, found more at {SLOT} clients."
        parts = (
            _signed_from_residue(x) * unit for x, unit in zip(digits, self._UNITS, strict=True)
        )
        xp.require(xp.equal(too_large, 0), OverflowError, message, [too_large])
        return xp.astype(sum(parts), xp.dtype(grid[0]))


def unclipped(dtype: DType) -> Encoding:
    return UnclippedFloats() if dtype.kind == "f" else UnclippedIntegers(256**dtype.itemsize - 1)


def _signed_from_residue(residue: Tensor) -> Tensor:
    """As a float64, the number nearest to zero that has this residue."""
    return xp.astype(xp.bitwise_right_shift(xp.bitwise_left_shift(residue, 1), 1), np.float64)


def ordered(tensor: Tensor) -> Tensor:
    """Numbers as far apart, in a dtype that every library compares. PyTorch has few unsigned."""
    if xp.dtype(tensor) == np.uint64:
        return xp.bitwise_xor(xp.bitcast(tensor, np.int64), -(2**63))
    return xp.astype(tensor, np.int64) if xp.dtype(tensor) in (np.uint16, np.uint32) else tensor


def _distance(tensor: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """How far the clipped tensor is above `lower`, modulo 2**64."""
    tensor, lower, upper = map(ordered, (tensor, lower, upper))
    return xp.astype(xp.clip(tensor, lower, upper), np.int64) - xp.astype(lower, np.int64)


def _sum_of_products(terms: Sequence[tuple[Tensor, Tensor]], dtype: DType, place: str) -> Tensor:
    """The exact result in `dtype`, or an OverflowError. The terms themselves may overflow."""

    def computed_in(wide: DTypeLike) -> Tensor:
        first, *others = (xp.astype(a, wide) * xp.astype(b, wide) for a, b in terms)
        return sum(others, first)

    # Integers give the result up to a multiple of 2**bits, and floats tell which multiple.
    wrapped, rough = xp.astype(computed_in(np.int64), dtype), computed_in(np.float64)
    fits = xp.all(xp.abs(rough - xp.astype(wrapped, np.float64)) < 2.0 ** (8 * dtype.itemsize - 1))
    message = f"{place}: the total over {SLOT} clients does not fit {dtype.name}."
    advice = " Use a wider dtype." if dtype.itemsize < 8 else ""
    xp.require(fits, OverflowError, message + advice, [terms[-1][0]])
    return wrapped
