"""The formulas inside intrinsics: those of a mean, and those that leave out a dropped client."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcore.arrays import Tensor, stacks, xp
from fedcore.types import TensorType

# A branch costs a client less than a pass over more elements than this.
_MAX_SELECTED = 4096


def weighed_types(kinds: Sequence[TensorType]) -> list[TensorType]:
    # Half-precision products would overflow at ordinary weights.
    wide = (TensorType(np.float32, k.shape) if k.dtype.itemsize < 4 else k for k in kinds)
    return [*wide, TensorType(np.float64)]


def weigh(results: Sequence[TensorType], *leaves: Tensor) -> list[Tensor]:
    """Each leaf but the last, times the last; and then that weight."""
    *values, weight = leaves
    dtypes = [kind.dtype for kind in results]
    weights = {dtype: xp.astype(weight, dtype) for dtype in dict.fromkeys(dtypes)}
    pairs = zip(values, dtypes, strict=False)
    return [*(xp.astype(x, dtype) * weights[dtype] for x, dtype in pairs), weights[dtypes[-1]]]


def divide(results: Sequence[TensorType], *totals: Tensor) -> list[Tensor]:
    """Each leaf but the last, over the last."""
    pairs = zip(totals[:-1], results, strict=True)
    return [xp.astype(x / xp.astype(totals[-1], xp.dtype(x)), kind.dtype) for x, kind in pairs]


def neutralise(flags: int, fills: Sequence[Any] | None, *leaves: Tensor) -> list[Tensor]:
    """The leaves after the flags, or, if any flag is 1, `fills` or zeros."""
    is_kept, given = _is_kept(leaves[:flags]), leaves[flags:]
    groups = stacks.groups(given)
    joined = stacks.join(given, groups)

    def select() -> list[Tensor]:
        others = (
            xp.asarray(fills[group[0]], xp.dtype(x)) if fills else xp.zeros((), xp.dtype(x))
            for x, group in zip(joined, groups, strict=True)
        )
        return [xp.where(is_kept, *pair) for pair in zip(joined, others, strict=True)]

    is_small = sum(math.prod(size or 0 for size in xp.shape(x)) for x in joined) <= _MAX_SELECTED
    return stacks.split(select() if is_small else xp.cond(is_kept, lambda: joined, select), groups)


def undo(flags: int, *leaves: Tensor) -> list[Tensor]:
    """From flags and a fold's states after and before a client to the one that goes on."""
    states, size = list(leaves[flags:]), (len(leaves) - flags) // 2
    return xp.cond(_is_kept(leaves[:flags]), lambda: states[:size], lambda: states[size:])


def _is_kept(flags: Sequence[Tensor]) -> Tensor:
    return xp.equal(functools.reduce(operator.add, flags), 0)
