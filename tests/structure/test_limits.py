"""Deep, self-containing and heavily shared nests."""

import collections
import copy
import gc
import itertools
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedcore import structure as st
from fedcore._core import MAX_DEPTH
from fedcore.structure import Struct
from structure.meddlers import Iterated
from structure.nests import Layer, Point, chain, in_dict, in_list, in_struct, in_tuple

pytestmark = pytest.mark.slow

WALKS = {
    "compare": lambda nest: st.is_same_structure(nest, nest),
    "diff": lambda nest: st.diff(nest, nest, check_leaves=True),
    "flatten": st.flatten,
    "pack": lambda nest: st.pack_sequence_as(nest, range(2**62)),
    "map": lambda nest: st.map_structure(id, nest),
    "convert": lambda nest: st.from_container(nest, recursive=True),
    "to_odict": lambda nest: st.to_odict(nest, recursive=True),
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
}


class Leaf:
    pass


@pytest.fixture(autouse=True)
def no_automatic_collection():
    """Collections would take most of the time that building these nests does."""
    gc.disable()
    yield
    gc.enable()


def on_small_stack(work):
    # From 3.13, CPython itself recurses thousands of levels to free nested lists.
    usual = threading.stack_size((128 if sys.version_info < (3, 13) else 2048) * 1024)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    finally:
        threading.stack_size(usual)


def in_others(value):
    return Point(collections.OrderedDict(k=value), ())


def test_a_million_levels():
    def work():
        a = chain(1_000_000, in_struct)
        b = st.pack_sequence_as(a, [2])
        facts = [st.is_same_structure(a, b), st.flatten(b) == [2], a != b, hash(a) != hash(b)]
        assert all(facts)

    on_small_stack(work)


@pytest.mark.parametrize(
    "wrappers",
    [[in_struct], [in_list, in_dict], [in_struct, in_list, in_tuple, in_dict, in_others]],
    ids=["structs", "plain", "mixed"],
)
def test_no_operation_recurses(wrappers):
    # The small stack has room for only a few bytes a level.
    depth = 100_000

    def work():
        a, b, c = (in_struct(chain(depth, *wrappers, leaf=leaf)) for leaf in (1, 1, [2]))
        # Plain truth values, since pytest would print a failing nest at length.
        facts = {
            "same": st.is_same_structure(a, b) and not st.is_same_structure(a, c),
            "equal": a == b and a != c,
            "diff": len(st.diff(a, c)[0].path) > depth,
            "flatten": st.flatten(c) == [2],
            "map": st.flatten(st.map_structure(int.__add__, a, b)) == [2],
            "convert": st.flatten(st.from_container(c, recursive=True)) == [2],
            "to_odict": st.flatten(st.to_odict(a, recursive=True)) == [1],
            "text": min(len(repr(a)), len(str(a))) > 2 * depth,
            "pickle": pickle.loads(pickle.dumps(a)) == a,
            "copy": copy.deepcopy(a) == a,
        }
        assert [name for name, holds in facts.items() if not holds] == []

    on_small_stack(work)


def test_deep_hash():
    def work():
        a, b, c = (in_struct(chain(300_000, in_struct, in_tuple, leaf=leaf)) for leaf in (1, 1, 2))
        hashes = [hash(nest) for nest in (a, b, c, in_struct(chain(300_000, in_tuple)))]
        assert hashes[0] == hashes[1]
        assert len(set(hashes)) == 3

    on_small_stack(work)


@pytest.mark.parametrize("wrappers", [[in_struct], [in_struct, in_list, in_dict]])
@pytest.mark.parametrize("cyclic", [False, True])
def test_a_deep_nest_is_freed(wrappers, cyclic):
    def work():
        leaf = Leaf()
        watch, nest = weakref.ref(leaf), chain(300_000, *wrappers, leaf=leaf)
        if cyclic:
            leaf.owner = nest
        del leaf, nest
        assert (watch() is not None) == cyclic
        gc.collect()
        assert watch() is None

    on_small_stack(work)


def test_the_depth_limit_at_its_edge():
    deepest = chain(MAX_DEPTH, in_tuple)
    assert st.flatten(deepest) == [1]
    for walk in (st.flatten, lambda nest: st.diff(nest, nest)):
        with pytest.raises(ValueError, match=f"limit of {MAX_DEPTH} levels"):
            walk([deepest])


def test_the_depth_limit_holds_when_structs_are_built():
    deepest = chain(MAX_DEPTH, Struct.unnamed)
    with pytest.raises(ValueError, match=f"limit of {MAX_DEPTH} levels"):
        Struct.unnamed(deepest)


def ring(lead, length):
    end = []
    end.append(chain(length - 1, in_dict, in_struct, in_tuple, leaf=end))
    return in_struct(chain(lead, in_list, leaf=end))


@pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)
@pytest.mark.parametrize(("lead", "length"), [(0, 1), (0, 3), (0, 100), (22, 2), (23, 2), (100, 1)])
def test_a_nest_inside_itself(walk, lead, length):
    with pytest.raises(ValueError, match=r"At \['v'\].*list contains itself"):
        walk(ring(lead, length))


def test_other_ways_to_meet_a_cycle():
    with pytest.raises(ValueError, match="contains itself"):
        _ = ring(0, 2) == ring(0, 2)
    layer = Layer([], 0)
    layer.w.append(layer)
    with pytest.raises(ValueError, match="Layer contains itself"):
        st.flatten(layer)


def test_a_cycle_with_no_mutable_member():
    class Loop(Struct):
        def __init__(self, length):
            super().__init__([("v", chain(length, lambda x: Point(0, x), leaf=self))])

    for length in (1, 2, 7):
        for walk in (repr, str, hash, st.flatten):
            with pytest.raises(ValueError, match="contains itself"):
                walk(in_struct([Loop(length)] if walk is repr else Loop(length)))


@pytest.mark.parametrize("operation", [hash, repr, str, "=="])
def test_the_limit_on_structs_with_other_classes_between(operation):
    def in_other(inner):
        return Iterated([inner]) if operation is hash else collections.deque([inner])

    def attempt(structs):
        a, b = (chain(2 * structs, in_other, in_struct) for _ in range(2))
        return a == b if operation == "==" else operation(a)

    assert attempt(200)
    with pytest.raises(RecursionError, match="More than 200 Structs"):
        attempt(201)


def doubled(*wrappers, leaf=1):
    """120 containers, and 2**120 paths through them."""
    return in_struct(
        chain(120, *(lambda x, wrap=wrap: wrap([x, x]) for wrap in wrappers), leaf=leaf)
    )


@pytest.mark.parametrize("wrappers", [[st.from_container], [list], [tuple, st.from_container]])
def test_shared_parts_are_walked_once(wrappers):
    a, b, c = (doubled(*wrappers, leaf=leaf) for leaf in (1, 1, [1]))
    converted = st.from_container(a, recursive=True)
    facts = [
        st.is_same_structure(a, b),
        not st.is_same_structure(a, c),
        not st.diff(a, b, check_leaves=True),
        len(st.diff(a, c, limit=3)) == 3,
        a == b == copy.deepcopy(a) == pickle.loads(pickle.dumps(a)),
        hash(converted) == hash(doubled(st.from_container)),
    ]
    assert all(facts)


def test_more_leaves_than_memory_holds():
    for nest in (doubled(st.from_container), range(2**62)):
        with pytest.raises(MemoryError):
            st.flatten(nest)
    assert st.flatten(doubled(st.from_container, leaf=Struct([]))) == []


def interrupt(work):
    if not hasattr(signal, "setitimer"):
        pytest.skip("needs interval timers")
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def test_ctrl_c_ends_an_endless_walk():
    interrupt(lambda: st.flatten(doubled(list, leaf=[])))


def test_ctrl_c_ends_a_long_construction():
    elements = itertools.repeat((None, 0), 20_000_000)
    interrupt(lambda: Struct(elements))
    assert next(elements, None)


def test_ctrl_c_is_not_swallowed_while_differences_are_worded():
    for _ in range(5):
        interrupt(lambda: st.diff(doubled(list), doubled(list, leaf=[]), limit=200_000))
