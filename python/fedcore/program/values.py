"""The nests that programs store and release, where the stored formats differ from `structure`.

Keys need not be comparable, a ragged tensor is its parts, and what stores itself is a leaf.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore._rebuilding import form_of
from fedcore.types import containers, tensors

MAX_DEPTH = 100

Path: TypeAlias = tuple[Any, ...]
JsonData: TypeAlias = (
    "bool | int | float | str | Sequence[JsonData] | Mapping[str, JsonData] | None"
)


def is_serializable(value: object) -> bool:
    """Whether `value` stores itself, as a data source's iterator does."""
    kind = type(value)
    return hasattr(kind, "to_bytes") and hasattr(kind, "from_bytes") and not isinstance(value, int)


def children(value: Any, path: Path) -> list[tuple[Any, Any]] | None:
    """The keys, names or positions in a container, with their values. None for a leaf."""
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"value: expected a nest of at most {MAX_DEPTH} levels, found one that is deeper, or "
            f"that contains itself, under {path_text(path[:5])}."
        )
    if is_serializable(value):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    fields = containers.fields(value)
    if fields is None:
        return None
    pairs = enumerate(zip(*fields, strict=True))
    return [(index if name is None else name, child) for index, (name, child) in pairs]


def rebuild(like: Any, items: Sequence[tuple[Any, Any]]) -> Any:
    """A container of the class of `like`, from pairs such as `children` gives."""
    if isinstance(like, Mapping):
        return form_of(like, like.__class__).build(dict(items))
    names = tuple(key if isinstance(key, str) else None for key, _ in items)
    container = form_of(like, type(like)) if isinstance(like, list | tuple) else type(like)
    return containers.builder(container, names)([child for _, child in items])


def copy_containers(value: Any, path: Path = ()) -> Any:
    items = children(value, path)
    if items is None:
        return value
    return rebuild(value, [(key, copy_containers(child, (*path, key))) for key, child in items])


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path. A mapping's keys are sorted, which gives TFF's order of columns."""
    items = children(value, path)
    if items is None:
        yield path, value
        return
    if isinstance(value, Mapping):
        items.sort(key=lambda item: (0, item[0]) if isinstance(item[0], int) else (1, str(item[0])))
    for key, child in items:
        yield from leaves(child, (*path, key))


def named_leaves(value: Any) -> dict[str, Any]:
    """The leaves under names such as `train/loss`, with tensors and datasets read."""
    paths: dict[str, Path] = {}
    named = {}
    for path, leaf in leaves(value):
        name = "/".join(map(str, path))
        if name in paths:
            raise ValueError(
                f"value: expected a name of its own for each metric, found {name!r} for "
                f"both the paths {paths[name]} and {path}. Rename one of them."
            )
        paths[name] = path
        if tensors.is_tensorflow(leaf, "data.Dataset"):
            leaf = [np.asarray(element).tolist() for element in leaf.as_numpy_iterator()]
        named[name] = leaf.numpy() if hasattr(leaf, "numpy") else leaf
    return named


def path_text(path: Path) -> str:
    return containers.path_text(path) or "top level"
