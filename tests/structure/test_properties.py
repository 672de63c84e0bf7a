"""The native walkers against the Python twin and dm-tree, on seeded random nests."""

import collections
import copy
import itertools
import pickle
import random

import pytest
import tree

from fedcore import structure as st
from structure import nests, twin
from structure.nests import in_struct, mutated, random_nest

CASES = 400


def pairs(makers=nests.EVERY_KIND):
    for seed in range(CASES):
        rng = random.Random(seed)
        nest = random_nest(rng, makers)
        yield in_struct(nest), in_struct(mutated(rng, nest, makers))


def spelled_out(nest):
    """Every class, key and leaf, in order."""
    if twin.kind(nest) == "leaf":
        return type(nest), nest
    return type(nest), [(key, spelled_out(child)) for key, child in twin.children(nest)]


@pytest.mark.parametrize("makers", [nests.STRUCTS, nests.EVERY_KIND], ids=["structs", "all"])
def test_comparison(makers):
    verdicts = collections.Counter()
    for a, b in pairs(makers):
        same = twin.shape(a) == twin.shape(b)
        verdicts[same] += 1
        assert st.is_same_structure(a, b) == st.is_same_structure(b, a) == same
        found = st.diff(a, b, limit=None)
        assert collections.Counter((d.path, d.kind) for d in found) == collections.Counter(
            twin.diff(a, b)
        )
        assert st.diff(a, b, limit=2) == found[:2]
        assert st.diff(a, b, limit=None, check_leaves=True) == found
    assert min(verdicts[True], verdicts[False]) > CASES / 5


def test_plain_nests_go_as_in_dm_tree():
    makers = [m for m in nests.EVERY_KIND if not isinstance(m(random.Random(0), []), unknown())]
    for (a,), (b,) in pairs(makers):
        assert st.flatten(a) == tree.flatten(a)
        try:
            tree.assert_same_structure(a, b)
        except (TypeError, ValueError):
            assert st.diff(a, b)
        else:
            assert not st.diff(a, b)


def unknown():
    """The containers that dm-tree takes for leaves."""
    return st.Struct, nests.Layer


@pytest.mark.parametrize("makers", [nests.STRUCTS, nests.EVERY_KIND], ids=["structs", "all"])
def test_flatten_pack_and_map(makers):
    for a, _ in pairs(makers):
        leaves = twin.flatten(a)
        assert st.flatten(a) == leaves
        numbered = st.pack_sequence_as(a, range(len(leaves)))
        assert spelled_out(numbered) == spelled_out(twin.pack(a, itertools.count()))
        mapped = st.map_structure(lambda index, leaf: f"{index}{leaf!r}", numbered, a)
        labels = (f"{index}{leaf!r}" for index, leaf in enumerate(leaves))
        assert spelled_out(mapped) == spelled_out(twin.pack(a, labels))


def test_conversions():
    for a, _ in pairs():
        converted = st.from_container(a, recursive=True)
        assert spelled_out(converted) == spelled_out(twin.from_container(a))
        try:
            expected = twin.to_odict_or_tuple(a)
        except ValueError:
            with pytest.raises(ValueError, match="unnamed"):
                st.to_odict_or_tuple(a)
        else:
            assert spelled_out(st.to_odict_or_tuple(a)) == spelled_out(expected)


def test_equality_and_text():
    for a, b in pairs():
        plain = twin.without_structs(a)
        equal = plain == twin.without_structs(b)
        assert (a == b, a != b) == (equal, not equal)
        assert (repr(a), str(a)) == (repr(plain), str(plain))


def test_equal_structs_hash_alike_and_others_do_not():
    for a, b in pairs(nests.HASHABLE):
        assert (hash(a) == hash(b)) == (
            hash(twin.without_structs(a)) == hash(twin.without_structs(b))
        )


@pytest.mark.parametrize("extra_levels", [0, 12])
def test_pickle_and_deepcopy(extra_levels):
    for seed in range(CASES):
        rng = random.Random(seed)
        nest = random_nest(rng, nests.PICKLABLE, 3)
        for _ in range(extra_levels):
            nest = rng.choice(nests.PICKLABLE)(rng, [nest, random_nest(rng, nests.PICKLABLE, 1)])
        nest = in_struct(nest)
        protocol = seed % (pickle.HIGHEST_PROTOCOL + 1)
        assert spelled_out(pickle.loads(pickle.dumps(nest, protocol))) == spelled_out(nest)
        assert spelled_out(copy.deepcopy(nest)) == spelled_out(nest)


@pytest.mark.parametrize("width", [15, 16, 17, 33])
def test_a_mismatch_is_found_at_each_place_of_a_wide_dict(width):
    a = {f"k{i}": i for i in range(width)}
    for key in a:
        renamed = {"other" if k == key else k: v for k, v in a.items()}
        assert [d.path for d in st.diff(a, renamed)] == [(key,), ("other",)]
        assert [d.path for d in st.diff(a, a | {key: []})] == [(key,)]
