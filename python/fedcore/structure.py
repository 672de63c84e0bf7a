"""`Struct`, and functions on nests of Structs and Python's containers.

The containers are Structs, mappings, lists, tuples, namedtuples, attrs and dataclass instances,
other sequences that are not text or bytes, and mapping views. Everything else is a leaf. A nest
that contains itself, or has more than 4,000,000 levels, raises `ValueError`.
"""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

from fedcore import _core
from fedcore._core import Struct, update_struct
from fedcore._lazy import explain_missing_names

__all__ = [
    "Difference",
    "Struct",
    "StructureError",
    "assert_same_structure",
    "diff",
    "flatten",
    "from_container",
    "has_field",
    "is_same_structure",
    "iter_elements",
    "map_structure",
    "name_list",
    "name_list_with_nones",
    "name_to_index_map",
    "pack_sequence_as",
    "to_elements",
    "to_odict",
    "to_odict_or_tuple",
    "update_struct",
]
explain_missing_names(__name__)

_DIFFERENCES_SHOWN = 10

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _also_for_types(function: _Function, *, deep: bool = True) -> _Function:
    """Lets `function` take a `StructType` as an argument, since in TFF that is a Struct."""

    def convert(value: Any) -> Any:
        as_struct = getattr(type(value), "_fedcore_as_struct", None)
        return value if as_struct is None else as_struct(value, deep)

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})

    return cast(_Function, wrapper)


flatten = _also_for_types(_core.flatten)
is_same_structure = _also_for_types(_core.is_same_structure)
pack_sequence_as = _also_for_types(_core.pack_sequence_as)
to_odict_or_tuple = _also_for_types(_core.to_odict_or_tuple)
from_container = _also_for_types(_core.from_container, deep=False)
has_field = _also_for_types(_core.has_field, deep=False)
iter_elements = _also_for_types(_core.iter_elements, deep=False)
name_list = _also_for_types(_core.name_list, deep=False)
name_list_with_nones = _also_for_types(_core.name_list_with_nones, deep=False)
name_to_index_map = _also_for_types(_core.name_to_index_map, deep=False)
to_elements = _also_for_types(_core.to_elements, deep=False)
to_odict = _also_for_types(_core.to_odict, deep=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Difference:
    """One place where two nests differ.

    Attributes:
        path: The names, keys and positions that lead there; empty for the nests themselves.
        kind: "container", "length", "missing", "extra", "name", "order", "leaf", "dtype" or
            "shape".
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


@_also_for_types
def diff(
    a: object, b: object, limit: int | None = 100, *, check_leaves: bool = False
) -> list[Difference]:
    """Returns where the structures of two nests differ, outer containers first.

    Args:
        a: Any nest.
        b: Any nest.
        limit: The walk stops after this many differences. `None` finds them all.
        check_leaves: Also compare the `dtype` and `shape` of leaves that have both.
    """
    most = sys.maxsize if limit is None else min(operator.index(limit), sys.maxsize)
    if most < 1:
        raise ValueError(f"Expected `limit` to be at least 1, or None, found {limit}.")
    records = _core.find_differences(a, b, most, _compare_leaves if check_leaves else None)
    return [Difference(*record) for record in records]


@_also_for_types
def assert_same_structure(a: object, b: object, *, check_leaves: bool = False) -> None:
    """Raises `StructureError`, which shows the first differences, unless two nests match.

    With `check_leaves=True`, the `dtype` and `shape` of leaves that have both must match too.
    """
    if differences := diff(a, b, _DIFFERENCES_SHOWN + 1, check_leaves=check_leaves):
        raise _mismatch("`a` and `b`", differences)


@_also_for_types
def map_structure(fn: Callable[..., object], *structures: object) -> Any:
    """Returns a nest like the first, holding `fn` of the nests' leaves at each place.

    Raises `StructureError`, before any call of `fn`, if the nests differ in structure.
    """
    if not structures:
        raise ValueError("Expected at least one nest after `fn`, found none.")
    if not callable(fn):
        raise TypeError(f"Expected `fn` to be callable, found {type(fn).__name__}.")
    for index, other in enumerate(structures[1:], 1):
        if differences := diff(structures[0], other, _DIFFERENCES_SHOWN + 1):
            raise _mismatch(f"`structures[0]` and `structures[{index}]`", differences)
    return _core.map_leaves(fn, *structures)


def _mismatch(subject: str, differences: list[Difference]) -> StructureError:
    shown = differences[:_DIFFERENCES_SHOWN]
    lines = [f"{subject} do not have the same structure:", *map(str, shown)]
    if len(differences) > len(shown):
        lines.append("and more, which `diff` lists")
    error = StructureError("\n  ".join(lines))
    error.differences = shown
    return error


def _compare_leaves(a: Any, b: Any) -> list[tuple[str, str, str]]:
    if not (_is_array(a) and _is_array(b)):
        either = _is_array(a) or _is_array(b)
        return [("leaf", _describe_leaf(a), _describe_leaf(b))] if either else []
    found = [
        ("dtype", _dtype_name(a.dtype), _dtype_name(b.dtype)),
        ("shape", _shape_text(a.shape), _shape_text(b.shape)),
    ]
    return [(kind, left, right) for kind, left, right in found if left != right]


def _is_array(leaf: object) -> bool:
    # A class such as `np.float32` has both attributes, but only as descriptors.
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)


def _describe_leaf(leaf: Any) -> str:
    if _is_array(leaf):
        return f"an array of {_dtype_name(leaf.dtype)} with shape {_shape_text(leaf.shape)}"
    return type(leaf).__name__


def _dtype_name(dtype: object) -> str:
    """A name that NumPy, TensorFlow, Keras, JAX and PyTorch agree on."""
    kind = getattr(dtype, "kind", None)
    if kind in ("S", "U"):
        # The width of a NumPy string is a property of the values.
        return "string"
    # All of NumPy's record dtypes of one size share a `name`.
    name = dtype if kind == "V" else getattr(dtype, "name", dtype)
    return str(name).removeprefix("torch.")


def _shape_text(shape: Any) -> str:
    if shape is None or getattr(shape, "rank", 0) is None:
        return "unknown"
    return f"[{', '.join(map(str, shape))}]"
