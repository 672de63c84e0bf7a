"""Asserts that the native walkers agree with the twin on the Structs given."""

import collections
import copy
import itertools
import pickle

from fedcore import structure as st
from structure import twin


def spelled_out(nest):
    """Every class, key and leaf, in order."""
    if twin.kind(nest) == "leaf":
        return type(nest), nest
    return type(nest), [(key, spelled_out(child)) for key, child in twin.children(nest)]


def comparison(a, b):
    """Returns whether the two have the same structure."""
    same = twin.shape(a) == twin.shape(b)
    assert st.is_same_structure(a, b) == st.is_same_structure(b, a) == same
    found = st.diff(a, b, limit=None)
    places = collections.Counter((d.path, d.kind) for d in found)
    assert places == collections.Counter(twin.diff(a, b))
    assert st.diff(a, b, limit=2) == found[:2]
    with_leaves = st.diff(a, b, limit=None, check_leaves=True)
    assert [d for d in with_leaves if d.kind != "leaf"] == found
    validated = [x.difference for x in st.validate(a, [b, b]).groups if x.candidates]
    assert {(d.path, d.kind) for d in validated} == {(d.path, d.kind) for d in with_leaves}
    return same


def leaves(a):
    flat = twin.flatten(a)
    assert st.flatten(a) == flat
    numbered = st.pack_sequence_as(a, range(len(flat)))
    assert spelled_out(numbered) == spelled_out(twin.pack(a, itertools.count()))
    mapped = st.map_structure(lambda index, leaf: f"{index}{leaf!r}", numbered, a)
    labels = (f"{index}{leaf!r}" for index, leaf in enumerate(flat))
    assert spelled_out(mapped) == spelled_out(twin.pack(a, labels))


def conversions(a):
    assert spelled_out(st.from_container(a, recursive=True)) == spelled_out(twin.from_container(a))
    assert _unless_unnamed(st.to_odict_or_tuple, a) == _unless_unnamed(twin.to_odict_or_tuple, a)


def _unless_unnamed(convert, a):
    try:
        return spelled_out(convert(a))
    except ValueError as error:
        assert "unnamed" in str(error)
        return None


def equality_and_text(a, b):
    plain = twin.without_structs(a)
    equal = plain == twin.without_structs(b)
    assert (a == b, a != b) == (equal, not equal)
    assert (repr(a), str(a)) == (repr(plain), str(plain))


def hashes(a, b):
    assert (hash(a) == hash(b)) == (hash(twin.without_structs(a)) == hash(twin.without_structs(b)))


def copies(a, protocol=None):
    assert spelled_out(pickle.loads(pickle.dumps(a, protocol))) == spelled_out(a)
    assert spelled_out(copy.deepcopy(a)) == spelled_out(a)
