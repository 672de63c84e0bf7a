"""Walks over nests that raise, change, re-enter and are collected, as an input directs."""

import collections
import contextlib
import gc

from fedcore import structure as st
from fuzz.structs import Choices, Sub, random_inputs
from fuzz.targets import seeded_by
from structure import nests, twin
from structure.meddlers import MEDDLERS, OPERATIONS, Boom, Iterated, Meddler

# These keep the number of paths through a nest small.
_PARTS, _ACTS = 8, 12
_CLEAR_ERRORS = TypeError, ValueError, RuntimeError, LookupError
_CALLS = [
    *OPERATIONS.values(),
    lambda a, b: str(a),
    lambda a, b: st.update_struct(a[0], a=b),
    lambda a, b: st.from_container(a[0]),
]


class Finalized:
    """Garbage that acts whenever the collector gets to it."""

    def __init__(self, act):
        self.act, self.cycle = act, self

    def __del__(self):
        with contextlib.suppress(*_CLEAR_ERRORS):
            self.act()


class Program:
    def __init__(self, data):
        self.rng, self.parts, self.keys, self.acts = Choices(data), [0.5], [], 0

    def some_parts(self):
        return [self.rng.choice(self.parts) for _ in range(self.rng.randrange(4))]

    def build(self):
        rng, values = self.rng, self.some_parts()
        match rng.randrange(8):
            case 0:
                return rng.choice(MEDDLERS)(self.act)
            case 1:
                kind = rng.choice([dict, collections.OrderedDict])
                pairs = [(Meddler(self.act), value) for value in values]
                # CPython's own `repr` of an OrderedDict crashes if a key is freed while it hashes.
                self.keys += [key for key, _ in pairs]
                return kind(pairs)
            case 2:
                return rng.choice([list, Iterated])(values)
            case 3:
                return st.Struct.__new__(rng.choice([st.Struct, Sub]))
        return rng.choice(nests.EVERY_KIND)(rng, values)

    def change(self):
        part = self.rng.choice(self.parts)
        if isinstance(part, st.Struct):
            part.__init__((None, value) for value in self.some_parts())
        elif isinstance(part, Meddler) and self.rng.randrange(2):
            part.__class__ = self.rng.choice(MEDDLERS)
        elif isinstance(part, list | dict | collections.deque) and self.rng.randrange(2):
            part.clear()
        elif isinstance(part, list | collections.deque):
            part.extend([self.rng.choice(self.parts), *map(float, range(9))])
        elif isinstance(part, dict):
            part.update({str(n): [n] for n in range(9)}, a=self.rng.choice(self.parts))

    def act(self):
        if not self.acts:
            return
        self.acts -= 1
        match self.rng.randrange(8):
            case 1:
                raise Boom
            case 2:
                gc.collect(0)
            case 3:
                Finalized(self.act)
            case 4:
                self.walk()
            case 5:
                self.parts[self.rng.randrange(len(self.parts))] = 0.5
            case 6 | 7:
                self.change()

    def walk(self):
        a, b = (st.Struct.unnamed(self.rng.choice(self.parts[::-1])) for _ in "ab")
        self.rng.choice(_CALLS)(a, b)

    def run(self):
        for _ in range(_PARTS):
            with contextlib.suppress(TypeError):
                self.parts.append(self.build())
        for _ in range(self.rng.randrange(3)):
            with contextlib.suppress(TypeError):
                self.change()
        self.acts = _ACTS
        for _ in range(4):
            Finalized(self.act)
            with contextlib.suppress(*_CLEAR_ERRORS):
                self.walk()
        self.acts = 0


@seeded_by(random_inputs)
def hostile_nests(data):
    """Any result or clear error will do. Afterwards the walker still agrees with the twin."""
    program, usual = Program(data), gc.get_threshold()
    # Collections start at nearly every allocation, and stay out of the oldest objects.
    gc.set_threshold(1 + program.rng.randrange(8), 10, 10**9)
    try:
        program.run()
    finally:
        gc.set_threshold(*usual)
    try:
        leaves = st.flatten(program.parts)
    except (TypeError, ValueError):
        return True
    # Whether a Struct's field is a leaf was settled before any change of class.
    if not any(isinstance(leaf, Meddler) for leaf in leaves):
        assert list(map(id, leaves)) == list(map(id, twin.flatten(program.parts)))
    return True
