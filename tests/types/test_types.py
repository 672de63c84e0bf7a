import collections
import copy
import dataclasses
import pickle

import attrs
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore import types
from shorthand import clients, server

OD = collections.OrderedDict
Pair = collections.namedtuple("Pair", "total count")
INT = tff.TensorType(np.int32)
ANY_LENGTH = tff.TensorType(np.int32, [None])
THREE = tff.TensorType(np.int32, [3])


@dataclasses.dataclass
class Layer:
    w: object
    b: object


@attrs.define
class Checked:
    rate: object = attrs.field(validator=attrs.validators.instance_of((float, type)))


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (np.bool_, "bool"),
        (np.bytes_, "str"),
        (np.dtype("U5"), "str"),
        (np.dtype(">i4"), "int32"),
        (tf.string, "str"),
        (tf.bfloat16, "bfloat16"),
        ((np.int32, None), "'int32'(shape=None)"),
        ((tf.float32, tf.TensorShape([None, 8])), "float32[?,8]"),
        ((np.int32, ()), "int32"),
        ((np.int32, np.int32), "<int32,int32>"),
        ((), "<>"),
        ({"b": np.int32, "a": np.float32}, "<b=int32,a=float32>"),
        ([("a", np.int8), np.uint8], "<a=int8,uint8>"),
        (("a", np.int32), "<a=int32>"),
        (Pair(np.float32, np.int32), "<total=float32,count=int32>"),
        (Layer(np.float32, (np.float32, [2])), "<w=float32,b=float32[2]>"),
        (Checked(np.float32), "<rate=float32>"),
        (tf.data.DatasetSpec(tf.TensorSpec([None], tf.int64)), "int64[?]*"),
        (
            tf.RaggedTensorSpec([None, None], tf.int32),
            "<flat_values=int32[?],nested_row_splits=<int64[?]>>",
        ),
        (clients(tff.SequenceType(np.int64)), "{int64*}@CLIENTS"),
        (tff.FederatedType(np.bool_, tff.CLIENTS, all_equal=True), "bool@CLIENTS"),
        (tff.FunctionType(None, server(np.float64)), "( -> float64@SERVER)"),
        (types.PlacementType(), "placement"),
    ],
)
def test_printed_form_and_round_trips(spec, text):
    kind = tff.to_type(spec)
    assert str(kind) == text
    for other in (pickle.loads(pickle.dumps(kind)), copy.deepcopy(kind), tff.to_type(spec)):
        assert other == kind
        assert hash(other) == hash(kind)


def test_repr_and_formatted_forms_are_those_of_tff():
    kind = tff.to_type(OD(a=np.int32, b=[(np.str_, [None, 2]), clients(np.bool_)], c=()))
    assert repr(kind) == (
        "StructType([('a', TensorType(np.int32)), ('b', StructType([TensorType(np.str_, (None, 2)),"
        " FederatedType(TensorType(np.bool_), PlacementLiteral('clients'), False)]) as list), "
        "('c', StructType([]) as tuple)]) as OrderedDict"
    )
    assert kind.formatted_representation() == (
        "<\n  a=int32,\n  b=<\n    str[?,2],\n    {bool}@CLIENTS\n  >,\n  c=<>\n>"
    )


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (ANY_LENGTH, THREE),
        ((np.int32, None), ANY_LENGTH),
        (OD(a=INT), [INT]),
        (tff.SequenceType(ANY_LENGTH), tff.SequenceType(THREE)),
        (clients(INT), tff.FederatedType(INT, tff.CLIENTS, all_equal=True)),
        (tff.FunctionType(THREE, ANY_LENGTH), tff.FunctionType(ANY_LENGTH, THREE)),
    ],
)
def test_assignable_one_way_only(wide, narrow):
    wide, narrow = tff.to_type(wide), tff.to_type(narrow)
    assert wide.is_assignable_from(narrow)
    assert not wide.is_equivalent_to(narrow)
    with pytest.raises(types.TypeNotAssignableError) as caught:
        narrow.check_assignable_from(wide)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert caught.value.source_type == wide


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (INT, np.int64),
        (INT, ANY_LENGTH),
        (OD(a=INT), OD(b=INT)),
        ([INT], [INT, INT]),
        (clients(INT), server(INT)),
        (tff.FunctionType(None, INT), tff.FunctionType(INT, INT)),
    ],
)
def test_assignable_neither_way(a, b):
    a, b = tff.to_type(a), tff.to_type(b)
    assert not a.is_assignable_from(b)
    assert not b.is_assignable_from(a)


def test_containers_count_for_identity_but_not_for_equivalence():
    as_list, as_tuple = tff.to_type([INT]), tff.to_type((INT,))
    tff.test.assert_types_equivalent(as_list, as_tuple)
    with pytest.raises(AssertionError, match=r"as list .* as tuple"):
        tff.test.assert_types_identical(as_list, as_tuple)


def test_struct_fields():
    kind = tff.StructType([("a", INT), THREE])
    assert (kind.a, kind["a"], kind[1], len(kind), dir(kind)) == (INT, INT, THREE, 2, ["a"])
    with pytest.raises(AttributeError, match="no field 'b'"):
        _ = kind.b


def test_structure_functions_take_struct_types_as_in_tff():
    kind = tff.to_type(OD(a=INT, b=[THREE]))
    assert tff.structure.to_elements(kind) == [("a", INT), ("b", kind.b)]
    assert list(tff.structure.iter_elements(kind.b)) == [(None, THREE)]
    assert tff.structure.name_list(kind) == ["a", "b"]
    assert tff.structure.has_field(kind, "b")
    assert tff.structure.flatten(kind) == [INT, THREE]
    assert str(tff.structure.map_structure(lambda leaf: leaf.shape, kind)) == "<a=(),b=<(3,)>>"
    assert str(tff.structure.pack_sequence_as(kind, [1, 2])) == "<a=1,b=<2>>"
    assert tff.structure.is_same_structure(kind, tff.to_type({"a": THREE, "b": (INT,)}))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: tff.to_type({"a": [np.int32, int]}), TypeError, r"at a\[1\], found <class 'int'>"),
        (lambda: tff.TensorType(np.datetime64), TypeError, "dtype"),
        (lambda: tff.TensorType(tf.variant), TypeError, "dtype"),
        (lambda: tff.TensorType(np.int32, 3), TypeError, "shape"),
        (lambda: tff.TensorType(np.int32, [-1]), ValueError, "None if unknown"),
        (lambda: tff.StructType([("a", INT), ("a", INT)]), ValueError, "a"),
        (lambda: tff.FederatedType(INT, "clients"), TypeError, "placement"),
        (lambda: clients(clients(INT)), ValueError, "cannot hold a FederatedType"),
        (lambda: tff.SequenceType(tff.SequenceType(INT)), ValueError, "cannot hold"),
    ],
)
def test_bad_specs(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_depth_limit_at_its_edge():
    spec, value = np.int32, 7
    for _ in range(types.MAX_DEPTH):
        spec, value = [spec], [value]
    assert tff.federated_computation(lambda x: x, spec)(value) == value
    assert tff.tensorflow.computation(lambda x: x, spec)(value) == value
    with pytest.raises(ValueError, match="at most 100 levels"):
        tff.to_type([spec])
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="hold itself"):
        tff.to_type(cycle)


def test_predicates():
    mixed = tff.to_type(OD(a=np.float32, b=clients([np.float16])))
    assert types.is_structure_of_floats(mixed)
    assert not types.is_structure_of_integers(mixed)
    assert not types.is_structure_of_tensors(mixed)
    assert not types.is_tensorflow_compatible_type(mixed)
    assert types.is_tensorflow_compatible_type(tff.SequenceType(INT))
    assert not types.is_structure_of_integers(tff.SequenceType(INT))
    assert types.count(mixed, lambda kind: isinstance(kind, tff.TensorType)) == 2
    assert types.num_elements_in_shape((2, 3)) == 6
    assert types.num_elements_in_shape((2, None)) is None


def test_conversions_keep_containers():
    specs = OD(x=tf.TensorSpec([None, 2]), y=Pair(tf.TensorSpec([], tf.string), ()))
    kind = types.tensorflow_to_type(specs)
    assert types.type_to_tf_tensor_specs(kind) == specs
    ranks = types.structure_from_tensor_type_tree(lambda leaf: len(leaf.shape), kind)
    assert ranks == OD(x=2, y=Pair(0, ()))
    assert isinstance(types.type_to_py_container((1, (2, ())), kind)["y"], Pair)
