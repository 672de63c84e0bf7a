"""The functions on Structs and plain nests, case by case."""

import collections
import dataclasses
import types

import attrs
import numpy as np
import pytest

from fedcore import structure as st
from fedcore.structure import Struct
from structure.nests import Layer, Point, Row, Size, Span, Stack, in_struct

OrderedDict = collections.OrderedDict


class Proxy:
    """Passes for the object that it wraps, as TensorFlow's tracked containers do."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    __class__ = property(lambda self: type(self.wrapped))

    def __len__(self):
        return len(self.wrapped)

    def __iter__(self):
        return iter(self.wrapped)

    def __getitem__(self, key):
        return self.wrapped[key]


XY = {"y": 1, "x": 2}

# The members of a group match each other, and nothing else.
GROUPS = [
    [1, None, "ab", b"ab", bytearray(2), {1, 2}, np.zeros(2), Layer, collections.UserString("a")],
    [[1, 2], Stack([1, 2]), Proxy([1, 2])],
    [(1, 2)],
    [Row([1, 2])],
    [Point(1, 2), collections.namedtuple("Point", "x y")(1, 2), Proxy(Point(1, 2))],
    [collections.namedtuple("Point", "x z")(1, 2)],
    [Size(1, 2)],
    [XY, OrderedDict(x=1, y=2), collections.Counter(XY), types.MappingProxyType(XY), Proxy(XY)],
    [{1: 0, "a": 0}, {"a": 0, 1.0: 0}],
    [Span(1, 2)],
    [Layer(1, 2)],
    [dataclasses.make_dataclass("Layer", ["w", "b"])(1, 2)],
    [collections.deque([1, 2])],
    [range(2)],
    [XY.keys()],
    [XY.values()],
    [Struct.unnamed(1, 2)],
    [Struct.named(y=1, x=2)],
    [Struct.named(x=1, y=2)],
]


def test_which_containers_match():
    members = [(index, member) for index, group in enumerate(GROUPS) for member in group]
    for group, a in members:
        for other_group, b in members:
            assert st.is_same_structure(in_struct(a), in_struct(b)) == (group == other_group)


def test_a_class_that_becomes_a_container_is_noticed():
    class Late:
        x: int = 5

    value = Late()
    assert st.flatten([value]) == [value]
    dataclasses.dataclass(Late)
    assert st.flatten([value]) == [5]


def test_a_class_registered_late_is_noticed():
    class Late:
        def __len__(self):
            return 1

        def __iter__(self):
            yield 5

    value = Late()
    assert st.flatten([value]) == [value]
    collections.abc.Sequence.register(Late)
    assert st.flatten([value]) == [5]


def test_a_class_is_not_taken_for_a_freed_one():
    for index in range(3000):
        value = type("Passing", (list if index % 2 else object,), {})()
        assert len(st.flatten(value)) == (0 if index % 2 else 1)


@pytest.mark.parametrize(
    "call",
    [
        st.to_elements,
        st.iter_elements,
        st.name_list,
        st.name_list_with_nones,
        st.name_to_index_map,
        st.to_odict,
        st.to_odict_or_tuple,
        lambda value: st.has_field(value, "a"),
        lambda value: st.is_same_structure(value, Struct([])),
        lambda value: st.is_same_structure(Struct([]), value),
    ],
)
def test_a_struct_is_required(call):
    with pytest.raises(TypeError, match=r"\w+: expected a Struct, found list"):
        call([1])


def test_names_and_elements():
    elements = [("a", 1), (None, 2), ("c", 3)]
    struct = Struct(elements)
    assert st.to_elements(struct=struct) == list(st.iter_elements(struct=struct)) == elements
    assert st.name_list(struct=struct) == ["a", "c"]
    assert st.name_list_with_nones(struct=struct) == ["a", None, "c"]
    assert st.name_list_with_nones(Struct.unnamed(1)) == [None]
    assert st.name_to_index_map(structure=struct) == {"a": 0, "c": 2}
    found = [st.has_field(structure=struct, field=name) for name in ("c", "b", None, 0)]
    assert found == [True, False, True, False]


def test_from_container():
    inner = [1]
    assert st.from_container(value={"z": inner, "a": 2}) == Struct.named(z=inner, a=2)
    struct = in_struct(inner)
    assert st.from_container(struct) is struct
    assert str(st.from_container([struct, range(2)], recursive=1)) == "<<v=<1>>,range(0, 2)>"
    moved = OrderedDict(a=1, b=2)
    moved.move_to_end("a")
    assert str(st.from_container(moved)) == "<b=2,a=1>"
    for value in (1, "ab", {1}, collections.deque()):
        with pytest.raises(TypeError, match=f"found {type(value).__name__}"):
            st.from_container(value)
    with pytest.raises(TypeError, match=r"At \['a'\]\[1\]: .*name.*found int"):
        st.from_container({"a": [0, {5: 0}]}, recursive=True)


def test_to_odict():
    untouched = [1]
    struct = Struct.named(a=in_struct(1), b=[in_struct(2)], c=untouched)
    assert st.to_odict(struct) == struct._asdict() == OrderedDict(st.to_elements(struct))
    deep = struct._asdict(recursive=True)
    assert deep == OrderedDict(a=OrderedDict(v=1), b=[OrderedDict(v=2)], c=[1])
    assert deep["c"] is untouched
    assert (st.to_odict(Struct([])), st.to_odict_or_tuple(Struct([]))) == (OrderedDict(), ())
    assert st.to_odict_or_tuple(Struct.unnamed(struct), recursive=False) == (struct,)
    with pytest.raises(ValueError, match=r"At \['v'\]: .*field 0 is unnamed"):
        st.to_odict(in_struct(Struct.unnamed(1)), recursive=True)


def test_mapping_leaves_go_in_key_order():
    assert st.flatten(struct=OrderedDict(b=1, a={10: 2, 9: 3})) == [3, 2, 1]
    for keys in ([1, "a"], [frozenset("a"), frozenset("b")]):
        with pytest.raises(TypeError, match=r"At \[0\]: .*key order"):
            st.flatten([dict.fromkeys(keys)])


def test_pack_sequence_as():
    struct = Struct.named(a=1, b=Struct.unnamed(2))
    assert str(st.pack_sequence_as(structure=struct, flat_sequence=np.arange(2))) == "<a=0,b=<1>>"
    assert st.pack_sequence_as(None, [5]) == 5
    with pytest.raises(IndexError, match=r"At \['b'\]\[0\]: .*after 1 values"):
        st.pack_sequence_as(struct, [1])
    for nest, values in [(struct, [1, 2, 3]), (None, [1, 2]), ({}, [1])]:
        with pytest.raises(ValueError, match=f"flat_sequence: .* leaves .* found {len(values)}"):
            st.pack_sequence_as(nest, values)


def test_map_structure():
    assert st.map_structure(max, 1, 2) == 2
    assert st.map_structure(max, {"a": 1, "b": 5}, OrderedDict(b=2, a=3)) == {"a": 3, "b": 5}
    assert st.map_structure(str, XY.values()) == ["1", "2"]
    assert st.map_structure(str, Proxy(XY)) == {"y": "1", "x": "2"}
    assert st.map_structure(abs, collections.Counter(a=-2)) == collections.Counter(a=2)
    assert st.map_structure(abs, collections.defaultdict(set)).default_factory is set
    with pytest.raises(ValueError, match="at least one"):
        st.map_structure(abs)
    with pytest.raises(TypeError, match="fn: expected a function, found 3"):
        st.map_structure(3, [])
    with pytest.raises(st.StructureError, match=r"(?s)structures\[2\].*\['v'\]: length"):
        st.map_structure(pytest.fail, in_struct([1]), in_struct([2]), in_struct([]))


def test_fields_that_a_constructor_renames_or_does_not_take():
    @attrs.frozen(kw_only=True)
    class Private:
        _x: int
        y: int = attrs.field(init=False, default=2)

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Derived:
        x: int
        y: int = dataclasses.field(init=False, default=2)

    for make in (Private, Derived):
        mapped = st.map_structure(lambda leaf: -leaf, make(x=1))
        assert (type(mapped), st.flatten(mapped)) == (make, [-1, -2])


@pytest.mark.parametrize(
    ("before", "after", "error"),
    [
        (Struct([(None, 1), ("y", 2)]), Struct([(None, 1), ("y", 9)]), KeyError),
        ({"y": 1, 3: 2}, {"y": 9, 3: 2}, KeyError),
        (OrderedDict(y=1, x=2), OrderedDict(y=9, x=2), KeyError),
        (Point(1, 2), Point(1, 9), TypeError),
        (attrs.make_class("Y", ["y"])(1), None, TypeError),
        (dataclasses.make_dataclass("Y", ["y"])(1), None, TypeError),
    ],
)
def test_update_struct(before, after, error):
    text, updated = repr(before), st.update_struct(before, y=9)
    assert (type(updated), updated) == (type(before), after or type(before)(9))
    assert repr(before) == text
    with pytest.raises(error, match="no field"):
        st.update_struct(before, y=9, z=1)


def test_update_struct_needs_names():
    with pytest.raises(TypeError, match="found list"):
        st.update_struct([1], y=1)


def test_a_range_is_rebuilt_as_a_list():
    assert st.map_structure(str, {"r": range(2)}) == {"r": ["0", "1"]}
