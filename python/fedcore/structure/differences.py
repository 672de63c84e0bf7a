"""Where two nests differ."""

import dataclasses
import operator
import sys
from collections.abc import Hashable, Sequence

from fedcore import _core
from fedcore.structure.struct_types import also_for_types

_DIFFERENCES_SHOWN = 10


@dataclasses.dataclass(frozen=True, slots=True)
class Difference:
    """One place where two nests differ.

    Attributes:
        path: The names, keys and positions that lead there; empty for the nests themselves.
        kind: "container", "length", "missing", "extra", "name", "order", "static", "leaf", "dtype",
            "shape" or "opaque". `validate` and `compare` have more.
        a: What the first nest has there, in words.
        b: What the second nest has there, in words.
    """

    path: tuple[Hashable, ...]
    kind: str
    a: str
    b: str

    def __str__(self) -> str:
        place = _core.format_path(self.path) or "top level"
        return f"{place}: {self.kind}: {self.a} vs {self.b}"


class StructureError(ValueError, TypeError):
    """Nests that should have the same structure do not.

    TFF and `tf.nest` raise `ValueError` for some mismatches and `TypeError` for others, so this is
    both. `differences` holds the mismatches that the message shows.
    """

    differences: Sequence[Difference] = ()


@also_for_types
def diff(
    a: object, b: object, limit: int | None = 100, *, check_leaves: bool = False
) -> list[Difference]:
    """Returns where the structures of two nests differ, outer containers first.

    Args:
        a: Any nest.
        b: Any nest.
        limit: The walk stops after this many differences. `None` finds them all.
        check_leaves: Also compare arrays' dtypes and shapes, other leaves' classes, and the insides
            of classes that are registered with JAX, PyTorch or optree. A `torch.nn.Module` stands
            for its `state_dict`, and an object that may hide arrays is reported as "opaque".
    """
    most = sys.maxsize if limit is None else min(operator.index(limit), sys.maxsize)
    if most < 1:
        raise ValueError(f"limit: expected at least 1, or None, found {limit}.")
    records = _core.find_differences(a, b, most, bool(check_leaves))
    return [Difference(*record) for record in records]


@also_for_types
def assert_same_structure(a: object, b: object, *, check_leaves: bool = False) -> None:
    """Raises `StructureError`, which shows the first differences, unless two nests match.

    With `check_leaves=True`, the leaves must match too, as in `diff`.
    """
    require_same("`a` and `b`", a, b, check_leaves)


def require_same(subject: str, a: object, b: object, check_leaves: bool = False) -> None:
    if not (differences := diff(a, b, _DIFFERENCES_SHOWN + 1, check_leaves=check_leaves)):
        return
    shown = differences[:_DIFFERENCES_SHOWN]
    lines = [f"{subject} do not have the same structure:", *map(str, shown)]
    if len(differences) > len(shown):
        lines.append("and more, which `diff` lists")
    error = StructureError("\n  ".join(lines))
    error.differences = shown
    raise error
