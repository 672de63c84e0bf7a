"""The Struct class. Expected values are TFF 0.87's, except where the docs list a difference."""

import collections
import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from fedcore import _core
from fedcore import structure as st
from fedcore.structure import Struct
from structure.nests import Point, chain, in_dict, in_list, in_struct

MIXED = Struct([("lr", 0.5), (None, 7), ("tag", "a")])


class Tagged(Struct):
    __slots__ = ("__dict__", "slot")

    def __init__(self, tag, elements):
        super().__init__(elements)
        self.tag, self.slot = tag, [tag]


def test_importing_loads_no_heavy_module():
    code = (
        "import sys, fedcore.structure; print({'attr', 'numpy', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_access():
    assert (MIXED.lr, MIXED["tag"], MIXED[1], MIXED[True]) == (0.5, "a", 7, 7)
    assert (MIXED[np.int32(0)], MIXED[np.int64(-1)]) == (0.5, "a")
    assert (MIXED[1:], MIXED[::-2], MIXED[5:]) == ((7, "a"), ("a", 0.5), ())
    assert (len(MIXED), list(MIXED), dir(MIXED)) == (3, [0.5, 7, "a"], ["lr", "tag"])
    assert list(reversed(MIXED)) == ["a", 7, 0.5]
    assert (7 in MIXED, "lr" in MIXED, bool(Struct([]))) == (True, False, False)


@pytest.mark.parametrize("width", [8, 9, 100])
def test_every_name_is_found(width):
    struct = Struct((f"f{i}", i) for i in range(width))
    assert [getattr(struct, f"f{i}") for i in range(width)] == list(range(width))
    assert struct[np.str_("f3")] == 3
    assert not hasattr(struct, "f")


@pytest.mark.parametrize(
    ("key", "error"),
    [
        *[(index, IndexError) for index in (3, -1, 10**30, -(10**30), np.int64(-4))],
        ("nope", AttributeError),
        (1.0, TypeError),
        (None, TypeError),
    ],
)
def test_bad_keys(key, error):
    with pytest.raises(error):
        MIXED[key]


def test_a_missing_field_lists_the_others():
    with pytest.raises(AttributeError, match="no field 'rate'; it has 'lr', 'tag'"):
        _ = MIXED.rate


def test_methods_hide_fields_from_attribute_access_only():
    struct = Struct.named(named=1, _private=2, cls=3, index=4)
    assert callable(struct.named)
    assert (struct["named"], struct._private, struct.cls, struct.index) == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("elements", "error", "words"),
    [
        ([("a", 1), ("b", 2), ("a", 3)], ValueError, "'a' is duplicated"),
        ([("a", 1), (np.str_("a"), 2)], ValueError, "'a' is duplicated"),
        ([("_asdict", 1)], ValueError, "reserved"),
        ([("_hash", 1)], ValueError, "reserved"),
        ([(3, 1)], TypeError, "str or None, found int"),
        ([("a", 1), ("b", 2, 3)], TypeError, r"elements\[1\].*tuple of length 3"),
        ({"ab": 1}, TypeError, "pair, found str"),
        (3, TypeError, "not iterable"),
    ],
)
def test_bad_elements(elements, error, words):
    with pytest.raises(error, match=words):
        Struct(elements)


def test_elements_may_be_any_pairs():
    assert Struct(elements=iter([["a", 1], Point(None, 2)])) == Struct([("a", 1), (None, 2)])
    assert Struct[int]([("a", 1)]).a == 1


def test_immutable():
    with pytest.raises(AttributeError):
        MIXED.lr = 1
    with pytest.raises(TypeError):
        MIXED[0] = 1
    with pytest.raises(TypeError, match="immutable"):
        MIXED.__init__([])
    st.name_list_with_nones(MIXED).clear()
    st.name_to_index_map(MIXED).clear()
    assert str(MIXED) == "<lr=0.5,7,tag=a>"


def test_text():
    assert repr(MIXED) == "Struct([('lr', 0.5), (None, 7), ('tag', 'a')])"
    nested = Struct.named(a=Struct.unnamed("x"), b=["y", Struct.named(c="z")])
    assert str(nested) == "<a=<x>,b=['y', Struct([('c', 'z')])]>"


def test_text_of_a_nest_inside_itself():
    items = []
    items.append(in_struct(items))
    assert repr(items[0]) == "Struct([('v', [Struct([('v', [...])])])])"


def test_equality_is_pythons():
    nan = float("nan")
    assert in_struct([nan]) == in_struct([nan])
    assert in_struct(nan) != in_struct(float("nan"))
    assert Struct.unnamed(1, 2) != (1, 2)
    assert {in_struct((1, 2)): "found"}[in_struct(Point(1.0, 2))] == "found"
    ordered = collections.OrderedDict
    assert in_struct(ordered(a=1, b=2)) != in_struct(ordered(b=2, a=1))
    assert in_struct(ordered(a=1, b=2)) == in_struct({"b": 2, "a": 1})
    # The arrays, whose `==` has no truth value, are never reached.
    assert Struct.unnamed([1], np.zeros(2)) != Struct.unnamed([2], np.zeros(2))
    with pytest.raises(TypeError, match="unhashable type: 'list'"):
        hash(in_struct(([],)))


def test_a_subclass_may_choose_its_arguments():
    tagged = Tagged("t", [("tag", 1), ("x", 2)])
    assert (tagged.tag, tagged["tag"], tagged.x) == ("t", 1, 2)
    assert tagged == Struct.named(tag=1, x=2)
    assert st.is_same_structure(in_struct(tagged), in_struct(Struct.named(tag=0, x=0)))
    for copied in (copy.copy(tagged), copy.deepcopy(tagged), pickle.loads(pickle.dumps(tagged))):
        assert (type(copied), copied, copied.tag, copied.slot) == (Tagged, tagged, "t", ["t"])
    assert copy.copy(tagged).slot is tagged.slot
    assert copy.deepcopy(tagged).slot is not tagged.slot


def test_a_subclass_keeps_its_methods_inside_a_nest():
    class Lenient(Struct):
        def __eq__(self, other):
            return super().__eq__(other) or len(self) == len(other)

        def __hash__(self):
            return len(self)

        def __repr__(self):
            return f"Lenient:{super().__repr__()}"

    a, b = in_struct(Lenient.named(a=1)), in_struct(Lenient.unnamed(2))
    assert (a == b, a.v != b.v, hash(a) == hash(b)) == (True, False, True)
    assert repr(b) == "Struct([('v', Lenient:Struct([(None, 2)]))])"


@pytest.mark.parametrize("use", [len, repr, hash, in_struct, st.flatten, pickle.dumps])
def test_a_struct_is_unusable_before_init(use):
    with pytest.raises(TypeError, match="__init__"):
        use(Struct.__new__(Struct))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_sharing(clone):
    short, tall = [1], chain(50, in_list, in_dict, in_struct)
    outside, struct = clone([short, Struct.unnamed(short, tall, tall)])
    assert struct[0] is outside is not short
    assert struct[1] is struct[2] is not tall

    owner = collections.UserList()
    owner.append(in_struct(owner))
    copied = clone(owner[0])
    assert copied.v[0] is copied is not owner[0]


def test_format_1_stays_readable():
    stored = (
        b"cfedcore._core\nrestore_struct\n(I1\n(I1\nI0\nI2\nI1\nI0\nl"
        b"(c__builtin__\nlist\nI5\ncfedcore.structure\nStruct\nVa\nNI6\nltR."
    )
    assert pickle.loads(stored) == Struct([("a", [5]), (None, 6)])


@pytest.mark.parametrize(
    ("version", "codes", "items"),
    [
        (2, [0], [Struct]),
        (1, [], []),
        (1, [0], [list]),
        (1, [0], [Struct, "left over"]),
        (1, [0, 0], [set, Struct]),
        (1, [1, 5], [Struct, "a"]),
        (1, [2**62], [Struct]),
        (1, [2**62], [list]),
    ],
)
def test_a_damaged_or_newer_pickle_is_refused(version, codes, items):
    with pytest.raises(ValueError, match="pickled"):
        _core.restore_struct(version, codes, items)
