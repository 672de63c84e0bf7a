"""The native walkers against the Python twin and dm-tree, on seeded random nests."""

import collections
import pickle
import random

import pytest
import tree

from fedcore import structure as st
from structure import agreement, nests
from structure.nests import in_struct, mutated, random_nest

CASES = 400


def pairs(makers=nests.EVERY_KIND):
    for seed in range(CASES):
        rng = random.Random(seed)
        nest = random_nest(rng, makers)
        yield in_struct(nest), in_struct(mutated(rng, nest, makers))


@pytest.mark.parametrize("makers", [nests.STRUCTS, nests.EVERY_KIND], ids=["structs", "all"])
def test_comparison(makers):
    verdicts = collections.Counter(agreement.comparison(a, b) for a, b in pairs(makers))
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
        agreement.leaves(a)


def test_conversions():
    for a, _ in pairs():
        agreement.conversions(a)


def test_equality_and_text():
    for a, b in pairs():
        agreement.equality_and_text(a, b)


def test_equal_structs_hash_alike_and_others_do_not():
    for a, b in pairs(nests.HASHABLE):
        agreement.hashes(a, b)


@pytest.mark.parametrize("extra_levels", [0, 12])
def test_pickle_and_deepcopy(extra_levels):
    for seed in range(CASES):
        rng = random.Random(seed)
        nest = random_nest(rng, nests.PICKLABLE, 3)
        for _ in range(extra_levels):
            nest = rng.choice(nests.PICKLABLE)(rng, [nest, random_nest(rng, nests.PICKLABLE, 1)])
        agreement.copies(in_struct(nest), seed % (pickle.HIGHEST_PROTOCOL + 1))


@pytest.mark.parametrize("width", [15, 16, 17, 33])
def test_a_mismatch_is_found_at_each_place_of_a_wide_dict(width):
    a = {f"k{i}": i for i in range(width)}
    for key in a:
        renamed = {"other" if k == key else k: v for k, v in a.items()}
        assert [d.path for d in st.diff(a, renamed)] == [(key,), ("other",)]
        assert [d.path for d in st.diff(a, a | {key: []})] == [(key,)]
