"""What `fedcore.structure` means, in plain recursive Python. Tests hold the two equal."""

import collections
import dataclasses
from collections.abc import Mapping, MappingView, Sequence

import attrs

from fedcore.structure import Struct, to_elements


def kind(value):
    if isinstance(value, Struct):
        return "struct"
    if isinstance(value, Mapping):
        return "mapping"
    if attrs.has(type(value)) or dataclasses.is_dataclass(type(value)):
        return "record"
    if isinstance(value, list):
        return "list"
    if isinstance(value, tuple):
        return "namedtuple" if hasattr(value, "_fields") else "tuple"
    if isinstance(value, str | bytes | bytearray):
        return "leaf"
    return "sequence" if isinstance(value, Sequence | MappingView) else "leaf"


def children(value):
    """The (key, child) pairs in the container's own order. The key is None for a mere position."""
    match kind(value):
        case "struct":
            return to_elements(value)
        case "mapping":
            return list(value.items())
        case "namedtuple":
            return list(zip(value._fields, value, strict=True))
        case "record":
            fields = attrs.fields if attrs.has(type(value)) else dataclasses.fields
            return [(field.name, getattr(value, field.name)) for field in fields(type(value))]
    return [(None, child) for child in value]


def children_in_leaf_order(value):
    return sorted(value.items()) if kind(value) == "mapping" else children(value)


def shape(value):
    """A value that two nests share exactly when they have the same structure."""
    if kind(value) == "leaf":
        return None
    if kind(value) in ("struct", "mapping", "list"):
        container = kind(value)
    elif kind(value) == "namedtuple":
        container = ("namedtuple", type(value).__name__, value._fields)
    else:
        container = type(value)
    return container, [(key, shape(child)) for key, child in children_in_leaf_order(value)]


def flatten(value):
    if kind(value) == "leaf":
        return [value]
    return [leaf for _, child in children_in_leaf_order(value) for leaf in flatten(child)]


def rebuild(like, pairs):
    values = [child for _, child in pairs]
    if isinstance(like, Struct):
        return Struct(pairs)
    if isinstance(like, collections.defaultdict):
        return type(like)(like.default_factory, pairs)
    if kind(like) == "mapping":
        return type(like)(dict(pairs))
    return type(like)(*values) if kind(like) in ("namedtuple", "record") else type(like)(values)


def pack(like, leaves):
    """`leaves` is an iterator."""
    if kind(like) == "leaf":
        return next(leaves)
    pairs = [(key, pack(child, leaves)) for key, child in children_in_leaf_order(like)]
    if kind(like) == "mapping":
        pairs = [(key, dict(pairs)[key]) for key in like]
    return rebuild(like, pairs)


def from_container(value):
    if kind(value) in ("leaf", "sequence"):
        return value
    return Struct((key, from_container(child)) for key, child in children(value))


def to_odict_or_tuple(value):
    if kind(value) == "leaf":
        return value
    pairs = [(key, to_odict_or_tuple(child)) for key, child in children(value)]
    if kind(value) != "struct":
        return rebuild(value, pairs)
    if all(key is None for key, _ in pairs):
        return tuple(child for _, child in pairs)
    if any(key is None for key, _ in pairs):
        raise ValueError("some fields are unnamed")
    return collections.OrderedDict(pairs)


def diff(a, b, path=()):
    """Yields the path and kind of each difference, in no set order."""
    outline_a, outline_b = shape(a), shape(b)
    if outline_a == outline_b:
        return
    if outline_a is None or outline_b is None or outline_a[0] != outline_b[0]:
        yield path, "container"
        return
    left, right = children(a), children(b)
    if all(key is not None for key, _ in left + right) and kind(a) in ("mapping", "struct"):
        left, right = dict(left), dict(right)
        yield from (((*path, key), "missing") for key in left if key not in right)
        yield from (((*path, key), "extra") for key in right if key not in left)
        common = [key for key in left if key in right]
        if kind(a) == "struct" and common != [key for key in right if key in left]:
            yield path, "order"
        for key in common:
            yield from diff(left[key], right[key], (*path, key))
        return
    if len(left) != len(right):
        yield path, "length"
    for index, ((name, x), (other, y)) in enumerate(zip(left, right, strict=False)):
        if name != other:
            yield (*path, index), "name"
        else:
            yield from diff(x, y, (*path, index if name is None else name))


@dataclasses.dataclass(frozen=True)
class PlainStruct:
    """Compares, hashes and prints as a Struct should, by Python's own recursion."""

    elements: tuple

    def __repr__(self):
        return f"Struct({list(self.elements)!r})"

    def __str__(self):
        fields = (str(v) if name is None else f"{name}={v}" for name, v in self.elements)
        return f"<{','.join(fields)}>"


def without_structs(value):
    if kind(value) == "leaf":
        return value
    pairs = [(key, without_structs(child)) for key, child in children(value)]
    return PlainStruct(tuple(pairs)) if kind(value) == "struct" else rebuild(value, pairs)
