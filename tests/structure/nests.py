"""Containers of every kind, and seeded random nests of them."""

import collections
import dataclasses
import types

import attrs

from fedcore.structure import Struct
from structure import twin

Point = collections.namedtuple("Point", "x y")
Size = collections.namedtuple("Size", "x y")


@attrs.frozen
class Span:
    stop: object
    start: object


@dataclasses.dataclass(frozen=True)
class Layer:
    w: object
    b: object


class Stack(list):
    pass


class Row(tuple):
    pass


NAMES = ["a", "b", "c", "layer", "a_rather_long_name", "é", "重み", "\ud800", ""]


def names(rng, count):
    # Copies, so that equal names are often different objects.
    return ["".join(list(name)) for name in rng.sample(NAMES, count)]


def keyed(make):
    return lambda rng, values: make(dict(zip(names(rng, len(values)), values, strict=True)))


def two_fields(make):
    return lambda rng, values: make(*[*values, 0, 0][:2])


def partly_named(rng, values):
    fields = zip(names(rng, len(values)), values, strict=True)
    return Struct((rng.choice([name, name, None]), value) for name, value in fields)


STRUCTS = [
    keyed(lambda fields: Struct.named(**fields)),
    lambda rng, values: Struct.unnamed(*values),
    partly_named,
]
HASHABLE = [
    *STRUCTS,
    lambda rng, values: tuple(values),
    lambda rng, values: Row(values),
    *map(two_fields, [Point, Size, Span, Layer]),
]
PICKLABLE = [
    *HASHABLE,
    *map(keyed, [dict, dict, collections.OrderedDict, collections.UserDict]),
    keyed(lambda fields: collections.defaultdict(list, fields)),
    lambda rng, values: list(values),
    lambda rng, values: Stack(values),
    lambda rng, values: collections.deque(values),
]
EVERY_KIND = [*PICKLABLE, keyed(types.MappingProxyType)]


def random_nest(rng, makers=EVERY_KIND, depth=4):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice([0, 1, 1.0, None, "text", b"bytes", frozenset({1}), rng.random()])
    values = [random_nest(rng, makers, depth - 1) for _ in range(rng.randrange(4))]
    if values and rng.random() < 0.2:
        values.append(values[0])
    return rng.choice(makers)(rng, values)


def mutated(rng, nest, makers=EVERY_KIND, rate=0.04):
    """A copy in which a few parts are replaced, re-housed, reordered or shortened."""
    if rng.random() < rate:
        return random_nest(rng, makers, 1)
    if twin.kind(nest) == "leaf":
        return nest
    pairs = [(key, mutated(rng, child, makers, rate)) for key, child in twin.children(nest)]
    if rng.random() < rate:
        return rng.choice(makers)(rng, [child for _, child in pairs])
    if rng.random() < 2 * rate and twin.kind(nest) not in ("record", "namedtuple"):
        pairs = rng.choice([pairs[::-1], pairs[1:]])
    return twin.rebuild(nest, pairs)


def chain(depth, *wrappers, leaf=1):
    """`depth` levels, made by each of `wrappers` in turn, from the inside out."""
    nest = leaf
    for level in range(depth):
        nest = wrappers[level % len(wrappers)](nest)
    return nest


def in_struct(value):
    return Struct.named(v=value)


def in_list(value):
    return [value]


def in_tuple(value):
    return (value,)


def in_dict(value):
    return {"k": value}
