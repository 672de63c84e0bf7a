"""Objects that run a test's code in the middle of a walk, and the walks to try them on."""

import copy
import pickle
from collections.abc import Mapping, Sequence

from fedcore import structure as st


class Boom(TypeError):
    """A TypeError, which a walker might mistake for one of its own."""


class Meddler:
    """Calls `act` from every method that a walk might use."""

    def __init__(self, act):
        self.act = act

    def __eq__(self, other):
        return self.act() or True

    def __lt__(self, other):
        return self.act() or id(self) < id(other)

    def __hash__(self):
        return self.act() or 0

    def __repr__(self):
        return self.act() or "meddler"

    def __reduce__(self):
        return self.act() or (int, ())

    @property
    def dtype(self):
        return self.act()


class MeddlingSequence(Meddler, Sequence):
    def __len__(self):
        return self.act() or 2

    def __getitem__(self, index):
        return self.act() or (1, [2])[index]


class MeddlingMapping(Meddler, Mapping):
    def __len__(self):
        return self.act() or 1

    def __iter__(self):
        yield self.act() or "k"

    def __getitem__(self, key):
        return self.act() or [1]


class MeddlingList(Meddler, list):
    def __iter__(self):
        return self.act() or super().__iter__()


class Iterated(tuple):
    """Hashes in C, and is not walked by a Struct's `hash`."""

    def __iter__(self):
        return super().__iter__()


MEDDLERS = [Meddler, MeddlingSequence, MeddlingMapping, MeddlingList]

OPERATIONS = {
    "same": st.is_same_structure,
    "diff": lambda a, b: st.diff(a, b, check_leaves=True),
    "equal": lambda a, b: a == b,
    "map": lambda a, b: st.map_structure(lambda x, y: x, a, b),
    "flatten": lambda a, b: st.flatten(a),
    "pack": lambda a, b: st.pack_sequence_as(a, st.flatten(b)),
    "convert": lambda a, b: st.from_container(a, recursive=True),
    "to_odict": lambda a, b: st.to_odict_or_tuple(a),
    "hash": lambda a, b: hash(a),
    "repr": lambda a, b: repr(a),
    "pickle": lambda a, b: pickle.loads(pickle.dumps(a)),
    "deepcopy": lambda a, b: copy.deepcopy(a),
}
