import collections
import itertools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime.values import arguments
from shorthand import assert_same, clients, mapped, on_both_evaluators

OD = collections.OrderedDict
Swapped = collections.namedtuple("Swapped", "y x")
ROWS = np.arange(6, dtype=np.int32).reshape(3, 2)


def identity(kind):
    return tff.federated_computation(lambda data: data, kind)


@pytest.mark.parametrize(
    "given",
    [
        ROWS,
        np.asfortranarray(ROWS),
        ROWS.astype(">i4"),
        ROWS.astype(np.int16),
        np.ma.array(ROWS),
        ROWS.tolist(),
        list(ROWS),
        list(ROWS.astype(np.uint8)),
        tuple(map(tuple, ROWS)),
        tf.constant(ROWS),
        list(tf.constant(ROWS)),
        [[tf.constant(a), b] for a, b in ROWS],
        [ROWS[0], [2, 3], tf.Variable(ROWS[2])],
        pd.DataFrame(ROWS),
        pd.Series(list(ROWS), index=[7, 8, 9]),
    ],
)
def test_every_way_to_hold_clients_gives_the_same(given):
    assert_same(identity(clients((np.int32, [2])))(given), list(ROWS))


def test_structs_at_clients():
    comp = identity(clients(OD(x=np.int32, y=np.float32)))
    expected = [OD(x=np.int32(1), y=np.float32(2)), OD(x=np.int32(3), y=np.float32(4))]
    assert_same(comp([{"y": 2.0, "x": 1}, {"x": 3, "y": 4.0}]), expected)
    assert_same(comp([Swapped(2.0, 1), (3, 4)]), expected)
    assert_same(comp({"y": np.float32([2, 4]), "x": np.int32([1, 3])}), expected)
    assert comp([]) == []
    assert identity(clients(()))([(), ()]) == [(), ()]


@pytest.mark.parametrize(
    ("member", "given", "words"),
    [
        (np.int32, [1, 2.5], "client 1: expected int32, found the float 2.5"),
        (np.int32, [1, True], "client 1: expected int32, found the bool True"),
        (np.int32, [1, None], "client 1: expected int32, found None"),
        (np.int32, [1, "2"], "client 1: expected int32, found the str '2'"),
        (np.int32, [1, 2**31], "client 1: expected int32, found 2147483648, which is out of"),
        (np.uint8, [1, -1], "client 1: expected uint8, found -1"),
        (np.float32, [0.0, 1e300], "client 1: expected float32, found 1e\\+300"),
        (np.float32, np.zeros(2), r"client 0: expected float32, found float64. .*astype"),
        (np.int32, [np.int32(1), np.int64(1)], "client 1: expected int32, found int64"),
        (np.bool_, [True, 1], "client 1: expected bool"),
        (np.str_, ["a", 1], "client 1: expected str, found the int 1"),
        (np.int32, np.ma.array(np.int32([1, 2]), mask=[0, 1]), "client 1: .* masked"),
        (np.int32, 3, "expected a list with one int32 for each client"),
        (np.int32, {1, 2}, "found a value of type set"),
        (np.str_, "ab", "expected a list with one str for each client"),
        ((np.int32, [2]), [[1, 2], [3]], r"client 1: expected int32\[2\], found int32\[1\]"),
        ((np.int32, [None, None]), [[[1], [2, 3]]], "client 0: .* rows of unequal lengths"),
        (OD(x=np.int32), [{"x": 1}, {"z": 1}], "client 1: expected <x=int32>, found a dict with"),
        (OD(x=np.int32), [{"x": 1, "z": 1}], "client 0: .* the fields x, z"),
        (OD(x=[np.int32]), [{"x": [1]}, {"x": [0.5]}], r"client 1, field x\[0\]: expected int32"),
        (tff.SequenceType(np.int32), [[1], [2, 0.5]], r"client 1, field \[1\]: expected int32"),
        (tff.SequenceType(np.int32), [3], "client 0: expected a dataset or a list"),
        (
            tff.SequenceType(OD(x=np.int32)),
            [[], tf.data.Dataset.from_tensors(OD(x=1.0))],
            "client 1, field x: expected int32, found float32",
        ),
        (
            tff.SequenceType((np.int64, [None])),
            [tf.data.Dataset.range(3)],
            r"client 0: expected int64\[\?\], found int64",
        ),
    ],
)
def test_errors_name_the_argument_the_client_and_the_field(member, given, words):
    with pytest.raises(TypeError, match=words) as caught:
        identity(clients(member))(given)
    assert "argument data" in str(caught.value)


def test_cohorts_must_be_of_one_size():
    both = tff.federated_computation(lambda x, w: (x, w), clients(np.int32), clients(np.int32))
    with pytest.raises(ValueError, match=r"argument w: expected 2 clients, as in .* x; found 1"):
        both([1, 2], [1])


def test_an_endless_iterable_is_refused(monkeypatch):
    monkeypatch.setattr(arguments, "MAX_LISTED_ELEMENTS", 50)
    total = tff.federated_computation(tff.sequence_sum, tff.SequenceType(np.int32))
    assert total([1] * 50) == 50
    with pytest.raises(ValueError, match="at most 50 elements"):
        total(itertools.count())


def test_results_share_no_memory_with_arguments_or_constants():
    given = ROWS.copy()
    for result in (identity(clients((np.int32, [2])))(form) for form in (given, list(given))):
        result[0][0] = 99
    np.testing.assert_array_equal(given, ROWS)
    constant = tff.federated_computation(lambda: given)
    given[0, 0] = constant()[0, 1] = 99
    np.testing.assert_array_equal(constant(), ROWS)


@pytest.mark.parametrize("declared", [OD(y=np.int32, x=np.int32), Swapped(np.int32, np.int32)])
def test_dataset_fields_are_matched_by_name_whatever_tf_data_sorts(declared):
    @tff.tensorflow.computation(tff.SequenceType(declared))
    def total_y(data):
        return data.reduce(0, lambda a, row: a + (row.y if isinstance(row, tuple) else row["y"]))

    datasets = [
        tf.data.Dataset.from_tensor_slices(rows)
        for rows in ({"x": [1], "y": [20]}, Swapped([20], [1]), ([20], [1]))
    ]
    assert on_both_evaluators(mapped(total_y), datasets) == [20, 20, 20]
    assert on_both_evaluators(mapped(total_y), [[{"x": 1, "y": 20}]]) == [20]
    unnamed = tff.federated_computation(
        lambda x: tff.federated_map(total_y, x), clients(tff.SequenceType((np.int32, np.int32)))
    )
    assert on_both_evaluators(unnamed, datasets[2:]) == [20]


def test_integers_that_float64_would_round_are_refused():
    same = tff.federated_computation(lambda x: x, tff.TensorType(np.float64, [None]))
    assert same(np.int64([2**60, -3])).tolist() == [2**60, -3]
    for given in (np.int64([-(2**53) - 1]), np.uint64([2**64 - 1]), [np.int64(2**53 + 1), 0.5]):
        with pytest.raises(TypeError, match="cannot hold exactly"):
            same(given)


def test_a_number_past_the_range_of_bfloat16_is_refused():
    same = tff.federated_computation(lambda x: x, tff.TensorType(tf.bfloat16, [2]))
    assert same([np.inf, 2]).tolist() == [np.inf, 2]
    with pytest.raises(TypeError, match="out of its range"):
        same([1.0, 1e39])


def test_mappings_for_a_type_without_names_must_agree_on_their_order():
    kind = tff.FederatedType((np.int32, np.int32), tff.CLIENTS)
    total = tff.federated_computation(lambda x: tff.federated_sum(x), kind)
    assert tuple(total([{"w": 1, "b": 20}] * 2)) == (2, 40)
    with pytest.raises(TypeError, match=r"client 1: expected the keys \['w', 'b'\]"):
        total([{"w": 1, "b": 20}, {"b": 20, "w": 1}])
