"""A Struct's pickled state, and well-behaved nests against the Python twin."""

import collections
import contextlib
import json
import pickle
import random

from fedcore import _core
from fedcore import structure as st
from fuzz.targets import seeded_by
from structure import agreement, nests


class Choices(random.Random):
    """Makes each choice from the next bytes of an input, and then from zeros."""

    def __init__(self, data):
        super().__init__()
        self._bytes = iter(data)

    def random(self):
        return next(self._bytes, 0) / 256

    def getrandbits(self, k):
        return next(self._bytes, 0) % 2**k


def random_inputs():
    return [random.Random(seed).randbytes(400) for seed in range(40)]


@seeded_by(random_inputs)
def plain_nests(data):
    rng = Choices(data)
    makers = rng.choice([nests.EVERY_KIND, nests.PICKLABLE, nests.HASHABLE, nests.STRUCTS])
    nest = nests.random_nest(rng, makers)
    a, b = nests.in_struct(nest), nests.in_struct(nests.mutated(rng, nest, makers))
    agreement.comparison(a, b)
    agreement.leaves(a)
    agreement.conversions(a)
    agreement.equality_and_text(a, b)
    if makers in (nests.HASHABLE, nests.STRUCTS):
        agreement.hashes(a, b)
    if makers is not nests.EVERY_KIND:
        agreement.copies(nests.in_struct(nests.chain(rng.randrange(12), nests.in_list, leaf=a)))
    return True


class Sub(st.Struct):
    pass


_CLASSES = [st.Struct, Sub, dict, collections.OrderedDict, collections.Counter, list, tuple]
_OBJECTS = {
    **{kind.__name__: kind for kind in (*_CLASSES, nests.Point, nests.Stack, int)},
    "a": "a",
    "endless": range(2**62),
    "unfilled": st.Struct.__new__(st.Struct),
}


def _state_seeds():
    def in_others(value):
        return nests.Point(collections.OrderedDict(k=value), value)

    wrappers = nests.in_struct, nests.in_list, in_others, nests.in_tuple, nests.in_dict
    states = [
        Sub.named(a=nests.chain(13, *wrappers), b=None).__reduce__()[1],
        st.Struct.unnamed(1).__reduce__()[1],
    ]
    names = {"default": lambda item: item.__name__ if isinstance(item, type) else "a"}
    # Containers among the items are short ones, which `pickle` restores by itself.
    return [json.dumps(state, **names).encode() for state in states] + [
        b'[1, [1, 0, 1, 1], ["list", "endless", "Struct", null]]',
        b'[1, [1, 0, 1, 1], ["Point", "unfilled", "Struct", null]]',
    ]


def _objects(node):
    if isinstance(node, list):
        return list(map(_objects, node))
    return _OBJECTS.get(node, node) if isinstance(node, str) else node


@seeded_by(_state_seeds)
def struct_pickle(data):
    """An input is the arguments of `restore_struct` as JSON, in which names stand for objects."""
    try:
        version, codes, items = _objects(json.loads(data))
    except (ValueError, TypeError, RecursionError):
        return False
    try:
        struct = _core.restore_struct(version, codes, items)
    except (TypeError, ValueError):
        return False
    # An unfilled Struct, or a namedtuple of the wrong length, is refused by what reads it.
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        assert len(pickle.loads(pickle.dumps(struct))) == len(struct)
    return isinstance(struct, st.Struct)
