"""Elementwise work on many small tensors, done on stacks of those that have the same shape.

An op costs far more to trace, compile and start than a small tensor costs to copy.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from fedcore.arrays.dispatch import namespace_of, xp
from fedcore.arrays.typing import Tensor
from fedcore.types import tensors

Group: TypeAlias = list[int]
_T = TypeVar("_T", bound=Tensor)

_MAX_ELEMENTS = 4096
_MIN_TENSORS = 8


def groups(*columns: Sequence[Tensor]) -> list[Group]:
    """All positions in equally long lists: those worth stacking together, and the others alone."""
    if columns and len(columns[0]) < _MIN_TENSORS:
        return [[index] for index, _ in enumerate(zip(*columns, strict=True))]
    alike = collections.defaultdict(list)
    for index, row in enumerate(zip(*columns, strict=True)):
        forms = tuple(map(_small_form, row))
        alike[index if None in forms else forms].append(index)
    grouped: list[Group] = []
    for group in alike.values():
        grouped += [group] if len(group) >= _MIN_TENSORS else ([index] for index in group)
    return sorted(grouped)


def _small_form(tensor: Tensor) -> tuple[object, ...] | None:
    """The dtype and the sizes of a small floating-point tensor."""
    space = namespace_of(tensor)
    if not (
        space.is_tensor(tensor) and tensors.is_shape_fully_defined(shape := space.shape(tensor))
    ):
        return None
    # Scalars are left alone: there are a few, such as metrics' totals, in any model.
    if 1 < math.prod(shape) <= _MAX_ELEMENTS and tensors.is_floating(dtype := space.dtype(tensor)):
        return dtype, *shape
    return None


def join(given: Sequence[_T], grouped: Sequence[Group]) -> list[_T]:
    """A stack for each group, or its lone tensor."""
    parts = ([given[index] for index in group] for group in grouped)
    return [xp.stack(each) if len(each) > 1 else each[0] for each in parts]


def split(stacks: Sequence[_T], grouped: Sequence[Group]) -> list[_T]:
    """The inverse of `join`."""
    found: dict[int, Any] = {}
    for stack, group in zip(stacks, grouped, strict=True):
        parts = [stack] if len(group) == 1 else xp.unstack(stack)
        found.update(zip(group, parts, strict=True))
    return [found[index] for index in range(len(found))]


def map_rows(
    function: Callable[..., Sequence[_T]], *columns: Sequence[Any]
) -> list[tuple[_T, ...]]:
    """As `map`, for an elementwise function of tensors of one shape that gives a tuple of them."""
    grouped = groups(*columns)
    results = map(function, *(join(column, grouped) for column in columns))
    parts = (split(column, grouped) for column in zip(*results, strict=True))
    return list(zip(*parts, strict=True))


def map_tensors(function: Callable[..., _T], *columns: Sequence[Any]) -> list[_T]:
    """The same for a function that gives one tensor."""
    return [result for (result,) in map_rows(lambda *row: (function(*row),), *columns)]
