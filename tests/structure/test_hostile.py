"""Containers that raise, lie or change during a walk; and that no walk leaks."""

import collections
import contextlib
import dataclasses
import gc
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedcore import _core
from fedcore import structure as st
from fedcore.structure import Struct
from structure.meddlers import MEDDLERS, OPERATIONS, Boom, Meddler, MeddlingList, MeddlingSequence
from structure.nests import Layer, Point, Span, chain, in_list, in_struct


def meddled(act):
    parts = [kind(act) for kind in MEDDLERS]
    return Struct.unnamed(*parts, {Meddler(act): [1], 5.5: Point(parts[0], [2])})


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_an_exception_from_any_call_comes_through_as_itself(operation):
    boom, countdown = Boom(), -1

    def act():
        nonlocal countdown
        countdown -= 1
        if countdown == 0:
            raise boom

    a, b = meddled(act), meddled(act)
    for call in range(1, 200):
        countdown, raised = call, None
        try:
            operation(a, b)
        except TypeError as error:
            raised = error
        if countdown > 0:
            break
        assert raised is boom
    assert 1 < call < 199


def test_a_container_is_read_once_when_it_is_reached():
    outer = [1, None, [3.5]]
    outer[1] = MeddlingSequence(outer.clear)
    assert st.flatten(outer) == [1, 1, 2, 3.5]


@pytest.mark.parametrize("change", [list.clear, lambda items: items.append(0)])
def test_a_nest_that_the_mapped_function_changes(change):
    later = [2]
    with pytest.raises(RuntimeError, match="changed"):
        st.map_structure(lambda leaf: change(later) if leaf == 1 else None, [1, later])


def test_containers_that_lie():
    class Endless(Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return 0

    class Misnamed(tuple):
        _fields = ("a", "b")

    with pytest.raises(ValueError, match=r"At \[0\]: This Endless has length 3, but gives more"):
        st.flatten([Endless()])
    with pytest.raises(ValueError, match="2 names in `_fields` but 1 items"):
        st.from_container(Misnamed([1]))


@pytest.mark.parametrize("codes", [range(2**62), [-1], [2**64], [2**62], [1, 1], ["0"], [0, 0]])
@pytest.mark.parametrize("items", [range(2**40), [Struct, None]])
def test_a_damaged_pickle(codes, items):
    with pytest.raises(ValueError, match="damaged"):
        _core.restore_struct(1, codes, items)


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="later Pythons never reuse a class's tag")
def test_classes_are_told_apart_after_pythons_cache_is_cleared():
    pairs = [(type("Leaf", (), {}), dataclasses.make_dataclass("Empty", [])) for _ in range(5)]
    for value in [kind() for pair in pairs for kind in pair]:
        sys._clear_type_cache()
        hasattr(value, "tagged")
        assert len(st.flatten(value)) == (not dataclasses.is_dataclass(value))


def test_names_are_compared_by_their_text():
    class Agreeable(str):
        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

    a, b = (Struct([(Agreeable(name), 1)]) for name in "ab")
    assert (st.is_same_structure(a, b), a.a, hasattr(b, "a")) == (False, 1, False)


def test_a_finalizer_may_build_and_drop_structs():
    finalized = []

    class Busy:
        def __del__(self):
            finalized.append(st.flatten(chain(30, in_struct)))

    chain(30, lambda inner: Struct.unnamed(Busy(), inner))
    assert finalized == [[1]] * 30


def test_threads_agree_on_layouts():
    def build(_):
        return [chain(depth, lambda x: Struct.named(t=x, u=MeddlingList)) for depth in range(1, 80)]

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(build, range(8))
    finally:
        sys.setswitchinterval(usual)
    assert all(all(map(st.is_same_structure, first, other)) for other in others)


def test_layouts_are_shared_and_freed():
    gc.collect()
    before = _core.live_layouts()
    structs = [Struct([(f"unique{i % 5000}", i)]) for i in range(20_000)]
    assert _core.live_layouts() == before + 5000
    del structs
    assert _core.live_layouts() == before


def test_classes_are_not_kept_alive():
    leaf, subclass = type("Leaf", (), {}), type("Sub", (Struct,), {})
    subclass.instance = subclass.named(a=leaf())
    st.flatten([subclass.instance, leaf()])
    watches = [weakref.ref(leaf), weakref.ref(subclass)]
    del leaf, subclass
    gc.collect()
    assert [watch() for watch in watches] == [None, None]


def test_a_cycle_through_a_container_filled_later_is_collected():
    holder, leaf = {}, type("Leaf", (), {})()
    holder["back"] = Struct.unnamed(in_struct(holder), leaf)
    watch = weakref.ref(leaf)
    del holder, leaf
    gc.collect()
    assert watch() is None


def assert_no_leak(work, watched, calls):
    def census(calls):
        for _ in range(calls):
            work()
        while gc.collect():
            pass
        return sys.getallocatedblocks(), [sys.getrefcount(value) for value in watched]

    blocks, references = census(50)
    later_blocks, later_references = census(calls)
    for value, before, after in zip(watched, references, later_references, strict=True):
        # A fault shows in every call, but earlier tests' instances may be freed meanwhile.
        assert abs(after - before) <= (calls // 10 if isinstance(value, type) else 0)
    assert later_blocks - blocks < calls / 4


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_no_leaks_on_success_or_failure(operation):
    leaf, name, loop = object(), "".join(["na", "me"]), []
    loop.append(loop)

    def build(last):
        records = Point(leaf, Span(leaf, Layer(leaf, collections.OrderedDict({name: leaf}))))
        return Struct.unnamed(Struct([(name, (leaf,))]), records, chain(10, in_list), {name: last})

    cases = [(build(leaf), build(leaf)), (build({1: leaf, name: 2}), build(())), (build(loop),) * 2]

    def work():
        for a, b in cases:
            with contextlib.suppress(TypeError, ValueError):
                operation(a, b)

    assert_no_leak(work, [leaf, loop, Point, Layer, Struct, *cases[0], cases[0][0][0]], 600)


@pytest.mark.slow
def test_no_leaks_over_a_million_calls():
    leaf, name = object(), "".join(["fi", "eld"])

    def work():
        struct = Struct([(name, leaf), (None, [leaf])])
        other = st.update_struct(struct, field=leaf)
        _ = struct.field, struct[1], struct[:1], hasattr(struct, "absent"), struct == other
        _ = st.is_same_structure(struct, other), st.flatten(struct), st.to_elements(struct)

    assert_no_leak(work, [leaf, name, Struct], 100_000)
