"""Finds infinities and NaNs."""

import functools
from collections.abc import Sequence

import numpy as np

from fedcore import structure
from fedcore.arrays import Tensor, stacks, xp
from fedcore.arrays.typing import Nest
from fedcore.types import tensors


def all_finite(given: Sequence[Tensor]) -> Tensor:
    """A scalar: whether every floating-point element is finite."""
    checks = [xp.all(xp.isfinite(x)) for x in _floats(given)]
    return xp.all(xp.stack(checks)) if checks else xp.asarray(True)


def unless_finite(update: Sequence[Tensor], kept: Nest, instead: Nest) -> tuple[list[Tensor], Nest]:
    """`update` and `kept` if the update is finite, and otherwise zeros and `instead`."""
    groups = stacks.groups(update)
    joined = stacks.join(update, groups)
    usual = [*joined, *structure.flatten(kept)]

    def look_closely() -> list[Tensor]:
        is_finite = all_finite(joined)
        zero = functools.cache(lambda dtype: xp.zeros([], dtype))
        others = [*(zero(xp.dtype(x)) for x in joined), *structure.flatten(instead)]
        return [xp.where(is_finite, x, y) for x, y in zip(usual, others, strict=True)]

    chosen = xp.cond(_surely_finite(joined), lambda: usual, look_closely)
    update = stacks.split(chosen[: len(groups)], groups)
    return update, structure.pack_sequence_as(kept, chosen[len(groups) :])


def _surely_finite(given: Sequence[Tensor]) -> Tensor:
    """As `all_finite` in one pass with no temporaries, but also false when a sum overflows."""
    sums = [xp.astype(xp.sum(x), np.float32) for x in _floats(given)]
    return xp.isfinite(xp.sum(xp.stack(sums))) if sums else xp.asarray(True)


def _floats(given: Sequence[Tensor]) -> list[Tensor]:
    floats = [x for x in given if tensors.is_floating(xp.dtype(x))]
    return stacks.join(floats, stacks.groups(floats))
