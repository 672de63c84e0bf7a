"""A program's state as a JSON tree whose leaves point at arrays, and back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore import structure
from fedcore.program import values
from fedcore.program.checkpoints import checkpoint_leaves as leaves
from fedcore.program.checkpoints.checkpoint_leaves import Arrays, Entry
from fedcore.program.checkpoints.growing import GrowingState
from fedcore.program.values import Path
from fedcore.runtime.values import frozen

_DIFFERENCES_SHOWN = 20


def encode(state: Any) -> tuple[Entry, Arrays, dict[int, NDArray[Any]]]:
    """Also the frozen leaves, by the numbers of their arrays."""
    arrays: Arrays = []
    frozen_leaves = {}

    def entry_of(leaf: Any) -> Entry:
        if frozen.is_frozen(leaf):
            frozen_leaves[len(arrays)] = leaf
        return leaves.encode(leaf, arrays)

    return _tree(state, entry_of, "program_state", ()), arrays, frozen_leaves


def parse(node: Entry, unused: dict[int, NDArray[Any]], depth: int = 0) -> Entry:
    """A stored tree with its leaves read from `unused`. Raises unless `encode` could give it."""
    if depth > values.MAX_DEPTH:
        raise ValueError(f"its state has more than {values.MAX_DEPTH} levels")
    if "fields" not in node:
        return leaves.parse(node, unused)
    fields = [(label, parse(child, unused, depth + 1)) for label, child in node["fields"]]
    _check_labels([label for label, _ in fields])
    return {"fields": fields}


@dataclasses.dataclass(frozen=True)
class _Key:
    """A checkpoint keeps only the `repr` of a key that is no string."""

    text: str

    def __repr__(self) -> str:
        return self.text


def as_nest(node: Entry, leaf_of: Callable[[Entry, Path], object], path: Path = ()) -> object:
    """A tree as dicts, for `structure`."""
    if len(path) > values.MAX_DEPTH:
        raise ValueError(f"its state has more than {values.MAX_DEPTH} levels")
    if "fields" not in node:
        return leaf_of(node, path)
    fields = {}
    for label, child in node["fields"]:
        key = _Key(str(label[0])) if isinstance(label, list) else label
        if key in fields:
            raise ValueError("its state has two fields of one name")
        fields[key] = as_nest(child, leaf_of, (*path, key))
    return fields


def _differences(expected: Entry, found: Entry) -> list[structure.Difference]:
    stored: dict[Path, Entry] = {}

    def wanted(entry: Entry, path: Path) -> object:
        is_met = path in stored and leaves.fits(entry, stored[path])
        return leaves.stand_in(stored[path] if is_met else entry)

    given = as_nest(found, lambda entry, path: leaves.stand_in(stored.setdefault(path, entry)))
    records = structure.diff(
        as_nest(expected, wanted), given, _DIFFERENCES_SHOWN + 1, check_leaves=True
    )
    return [
        dataclasses.replace(d, path=tuple(k.text if isinstance(k, _Key) else k for k in d.path))
        for d in records
    ]


def restore(tree: Entry, like: Any, source: object) -> Any:
    """A parsed state in the containers of `like`. Raises StructureError if the two differ."""
    found = _differences(_tree(like, leaves.expect, "structure", ()), tree)
    if not found:
        return _restore(tree, like)
    shown = found[:_DIFFERENCES_SHOWN]
    lines = [f"The checkpoint {source} holds another state than `structure` describes:"]
    lines += [f"{values.path_text(d.path)}: {d.kind}: expected {d.a}, found {d.b}" for d in shown]
    lines += ["and more"] * (len(found) - len(shown))
    error = structure.StructureError("\n  ".join(lines))
    error.differences = shown
    raise error


def _tree(value: Any, entry_of: Callable[[Any], Entry], argument: str, path: Path) -> Entry:
    if isinstance(value, GrowingState):
        value = value._expected_fields() if entry_of is leaves.expect else value._stored_fields()
    items = values.children(value, path)
    try:
        if items is None:
            return entry_of(value)
        labels = [_label(value, key) for key, _ in items]
        _check_labels(labels)
    except TypeError as error:
        raise TypeError(f"{argument}, {values.path_text(path)}: expected {error}.") from error
    nodes = [_tree(child, entry_of, argument, (*path, key)) for key, child in items]
    return {"fields": list(zip(labels, nodes, strict=True))}


def _label(container: Any, key: Any) -> Any:
    """A name or a position as it is. Any other key of a mapping is its `repr`, in a list."""
    if isinstance(key, str) or not isinstance(container, Mapping):
        return key
    return [repr(_plain_key(key))]


def _check_labels(labels: list[Any]) -> None:
    seen = set()
    for label in labels:
        match label:
            case str() | int() | [str()] if _hashable(label) not in seen:
                seen.add(_hashable(label))
            case _:
                raise TypeError(f"keys that can be told apart, found {label!r} among others")


def _plain_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    if isinstance(key, np.generic):
        return key.item()
    if key is None or isinstance(key, int | float | str | bytes):
        return key
    raise TypeError(f"keys that are strings, numbers or tuples of them, found {key!r}")


def _hashable(label: Any) -> Any:
    return tuple(label) if isinstance(label, list) else label


def _fields(node: Entry) -> dict[Any, Entry]:
    return {_hashable(label): child for label, child in node["fields"]}


def _restore(node: Entry, like: Any) -> Any:
    if isinstance(like, GrowingState):
        return like._restored(_restore(node, like._expected_fields()))
    items = values.children(like, ())
    if items is None:
        return leaves.restore(node, like)
    stored = _fields(node)
    given = {_hashable(_label(like, key)): (key, child) for key, child in items}
    # A mapping's order is part of its value. Any other container's is part of its class.
    order = stored if isinstance(like, Mapping) else given
    restored = [(given[at][0], _restore(stored[at], given[at][1])) for at in order]
    return values.rebuild(like, restored)
