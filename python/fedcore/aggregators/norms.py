"""Formulas for the norm of all of a value's tensors together, and for limiting it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fedcore.aggregators import nested, value_types
from fedcore.arrays import xp
from fedcore.arrays.typing import Scalar, Tensor
from fedcore.types import TensorType

_Result = TypeVar("_Result")

# Between these, float32 squares neither overflow nor lose anything that matters to underflow.
_LEAST_SAFE_NORM, _GREATEST_SAFE_NORM = 1e-12, 1e18


def exceeds(norm: Tensor, limit: Scalar) -> Tensor:
    """Whether `norm` is above `limit`, or is NaN."""
    # Not `~(norm <= limit)`, which TensorFlow's optimiser turns into `norm > limit`.
    return (norm > limit) | xp.isnan(norm)


def clip(flat: Sequence[Tensor], limit: Tensor) -> tuple[list[Tensor], Tensor]:
    """The tensors, scaled down to an L2 norm of `limit` if theirs is larger, and their own norm."""

    def scaled(norm: Tensor) -> tuple[list[Tensor], Tensor]:
        factor = _factor(norm, limit)
        return [_times_factor(x, factor, operator.mul) for x in flat], xp.astype(norm, np.float32)

    return _given_l2_norm(flat, scaled)


def clip_finite(flat: Sequence[Tensor], limit: Tensor) -> tuple[list[Tensor], Tensor]:
    """As `clip`, in at least 32 bits. Tensors of which any is not finite count as zeros."""

    def scaled(norm: Tensor) -> tuple[list[Tensor], Tensor]:
        is_finite = xp.isfinite(norm)
        factor, norm = (xp.where(is_finite, x, 0) for x in (_factor(norm, limit), norm))
        # A float32 norm is known to be finite.
        multiply = operator.mul if xp.dtype(norm) == np.float32 else xp.multiply_no_nan
        results = [_times_factor(nested.widened(x), factor, multiply) for x in flat]
        return results, xp.astype(norm, np.float32)

    return _given_l2_norm(flat, scaled)


def _factor(norm: Tensor, limit: Tensor) -> Tensor:
    bound = xp.astype(limit, xp.dtype(norm))
    # A NaN norm spoils every element, so that none gets past unclipped.
    return xp.where(norm <= bound, 1, bound / norm)


def _times_factor(
    tensor: Tensor, factor: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    own = xp.dtype(tensor)
    dtype = max(own, xp.dtype(factor), key=lambda dtype: dtype.itemsize)
    return xp.astype(multiply(xp.astype(tensor, dtype), xp.astype(factor, dtype)), own)


def zero(flat: Sequence[Tensor], limit: Scalar, order: float) -> tuple[list[Tensor], Tensor]:
    """The tensors, or zeros if their norm of that order is above `limit`, and that norm."""
    found = norm(flat, order)
    is_over = exceeds(found, limit)
    if _are_small(flat):
        return [xp.where(is_over, 0, x) for x in flat], found
    # A branch hands the usual client's tensors on without a pass over them.
    zeros = xp.cond(is_over, lambda: tuple(map(xp.zeros_like, flat)), lambda: tuple(flat))
    return list(zeros), found


def norm(flat: Sequence[Tensor], order: float) -> Tensor:
    """The float32 norm of order 1, 2 or infinity."""
    if order == 2:
        return _given_l2_norm(flat, lambda norm: xp.astype(norm, np.float32))
    if order == math.inf:
        # Two reductions are quicker than making the absolute values.
        ends = [end for x in flat for end in (nested.greatest(x), -nested.least(x))]
        return xp.max(_float32_vector(ends))
    return xp.sum(_float32_vector([xp.sum(xp.abs(nested.widened(x))) for x in flat]))


def _given_l2_norm(flat: Sequence[Tensor], then: Callable[[Tensor], _Result]) -> _Result:
    """`then(norm)`. The norm is a float64 where float32 might not give it."""
    if flat and _are_small(flat):
        return then(_careful_l2_norm(flat))
    squares = [xp.sum_of_squares(nested.widened(tensor)) for tensor in flat]
    norm = xp.sqrt(xp.sum(_float32_vector(squares)))
    if not flat:
        return then(norm)
    is_safe = (norm > _LEAST_SAFE_NORM) & (norm < _GREATEST_SAFE_NORM)
    return xp.cond(is_safe, lambda: then(norm), lambda: then(_careful_l2_norm(flat)))


def _careful_l2_norm(flat: Sequence[Tensor]) -> Tensor:
    joined = xp.concat([xp.reshape(xp.astype(x, np.float64), [-1]) for x in flat], axis=0)
    if all(xp.dtype(tensor) != np.float64 for tensor in flat):
        return xp.sqrt(xp.sum(xp.square(joined)))
    unit = xp.clip(nested.greatest(xp.abs(joined)), 1e-300, 1e300)
    return unit * xp.sqrt(xp.sum(xp.square(joined / unit)))


def _float32_vector(scalars: Sequence[Tensor]) -> Tensor:
    """A float32 vector, with a zero that stands in when there is nothing else."""
    return xp.stack(
        [*(xp.astype(scalar, np.float32) for scalar in scalars), xp.zeros((), np.float32)]
    )


def _are_small(flat: Sequence[Tensor]) -> bool:
    return value_types.is_small(*(TensorType(xp.dtype(x), xp.shape(x)) for x in flat))
