import collections

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from shorthand import assert_same, clients, on_both_evaluators, server, using

OD = collections.OrderedDict
local = tff.tensorflow.computation
federated = tff.federated_computation
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, tf.bfloat16.as_numpy_dtype, np.float32, np.float64]
add = local(lambda a, b: a + b)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_sum_min_and_max_on_every_route(dtype):
    vectorised = local(lambda x: tf.identity(x))
    looped = local(lambda x: tf.cond(tf.reduce_all(tf.equal(x, x)), lambda: x, lambda: x[::-1]))

    @federated(clients((dtype, [3])))
    def summary(x):
        def of(v):
            return tff.federated_sum(v), tff.federated_min(v), tff.federated_max(v)

        return of(x), of(tff.federated_map(vectorised, x)), of(tff.federated_map(looped, x))

    rng = np.random.default_rng(0)
    if dtype in INTEGERS:
        values = rng.integers(np.iinfo(dtype).min // 41, np.iinfo(dtype).max // 41, (40, 3), dtype)
        total = values.sum(0, dtype)
    else:
        values = rng.integers(-3, 4, (40, 3)).astype(dtype)
        total = values.astype(np.float64).sum(0).astype(dtype)
    assert_same(on_both_evaluators(summary, values), ((total, values.min(0), values.max(0)),) * 3)


def test_no_clients_and_values_that_are_not_finite():
    @federated(clients(np.float32))
    def summary(x):
        x = tff.federated_map(local(lambda v: tf.cond(v > 0, lambda: v, lambda: v)), x)
        return [
            f(x)
            for f in (tff.federated_sum, tff.federated_mean, tff.federated_min, tff.federated_max)
        ]

    limit = np.finfo(np.float32).max
    for given, expected in (
        ([], [0, np.nan, limit, -limit]),
        ([np.inf] * 20, [np.inf] * 4),
        ([1.0] * 10 + [np.nan] + [2.0] * 10, [np.nan] * 4),
    ):
        np.testing.assert_array_equal(on_both_evaluators(summary, given), expected)


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64])
@pytest.mark.parametrize("weight_dtype", [np.int64, np.float32])
def test_weighted_mean(dtype, weight_dtype):
    mean = federated(tff.federated_mean, clients(OD(v=dtype)), clients(weight_dtype))
    result = on_both_evaluators(mean, [[100.0], [200.0]], [1000, 3000])
    assert_same(result, OD(v=dtype(175)))


def test_a_mean_over_many_clients_keeps_its_accuracy():
    mean = federated(lambda x: tff.federated_mean(x), clients(np.float32))
    assert mean(np.full(3_000_000, 0.1, np.float32)) == np.float32(0.1)


def test_aggregate_sees_the_clients_in_order_and_its_zero_once():
    vector = tff.TensorType(np.int32, [None])
    append = local(lambda seen, x: tf.concat([seen, [x]], 0), vector, np.int32)
    join = local(lambda a, b: tf.concat([a, b], 0), vector, vector)

    @federated(clients(np.int32))
    def gather(x):
        doubled = tff.federated_map(add, (x, x))
        return tff.federated_aggregate(doubled, [-1], append, join, local(lambda seen: seen))

    assert list(on_both_evaluators(gather, list(range(50)))) == [-1, *range(0, 100, 2)]
    assert list(on_both_evaluators(gather, [])) == [-1]


def test_aggregate_with_closures_over_datasets_and_a_narrower_report():
    numbers = tff.SequenceType(np.int32)

    @federated(clients(numbers), np.int32)
    def total(data, extra):
        inner = local(
            lambda s, d, e: tf.reshape(s + d.reduce(e, tf.add), [1]),
            (np.int32, [None]),
            numbers,
            np.int32,
        )
        accumulate = federated(lambda s, d: inner(s, d, extra), (np.int32, [None]), numbers)
        return tff.federated_aggregate(
            data, [0], accumulate, add, local(lambda s: s[0], (np.int32, [1]))
        )

    assert on_both_evaluators(total, [[1, 2], [], [4]], 10) == 37


def test_aggregate_type_errors():
    def aggregate(zero, accumulate):
        federated(
            lambda x: tff.federated_aggregate(x, zero, accumulate, add, local(lambda s: s)),
            clients(np.int32),
        )

    with pytest.raises(TypeError, match="argument zero: expected int32, found the float"):
        aggregate(0.5, local(lambda s, x: s + x, np.int32, np.int32))
    with pytest.raises(TypeError, match="accumulate, result: expected int32, found float32"):
        aggregate(0, local(lambda s, x: tf.cast(x, tf.float32)))


def test_a_value_needed_after_an_aggregation_is_computed_once():
    @federated(clients(np.float32))
    def centred(x):
        noisy = tff.federated_map(local(lambda v: v + tf.random.normal([])), x)
        mean = tff.federated_broadcast(tff.federated_mean(noisy))
        return tff.federated_sum(tff.federated_map(local(lambda v, m: v - m), (noisy, mean)))

    assert abs(centred([0.0] * 500)) < 1e-3
    assert "keep float32" in tff.explain(centred)


def test_several_aggregates_evaluate_a_map_once():
    calls = []

    def note(value):
        calls.append(value)
        return value

    @federated(clients(np.int32))
    def summary(x):
        y = tff.federated_map(
            local(lambda v: tf.reshape(tf.numpy_function(note, [v], tf.int32), [])), x
        )
        return tff.federated_sum(y), tff.federated_max(y), tff.federated_secure_sum(y, 9), y

    with using():
        assert summary([1, 2, 3]) == (6, 3, 6, [1, 2, 3])
    assert calls == [1, 2, 3]


def test_large_values_are_not_kept_for_a_small_early_aggregate():
    expand = local(lambda x: (tf.fill([10_000], x), x))

    @federated(clients(np.float32))
    def normalised(x):
        big, small = tff.federated_map(expand, x)
        scale = tff.federated_broadcast(tff.federated_sum(x))
        scaled = tff.federated_map(local(lambda v, s: v / s), (big, scale))
        return tff.federated_sum(scaled), tff.federated_max(small)

    total, largest = on_both_evaluators(normalised, [1.0, 3.0])
    assert (total[0], largest) == (1.0, 3.0)
    assert "keep" not in tff.explain(normalised)


def test_values_that_are_the_same_at_all_clients():
    @federated(server(np.int32), clients(np.int32))
    def spread(s, x):
        same = tff.federated_broadcast(s)
        twice = tff.federated_map(add, (same, same))
        noise = tff.federated_eval(
            local(lambda: tf.random.uniform([], dtype=tf.float64)), tff.CLIENTS
        )
        return same, twice, tff.federated_sum(twice), noise

    same, twice, total, noise = spread(2, [0, 0, 0])
    assert (same, twice, total, len(set(noise))) == (2, [4, 4, 4], 12, 3)


def test_sequence_intrinsics_placed_and_unplaced():
    rows = tff.SequenceType(OD(z=np.int32, a=(np.float32, [2])))

    @federated(clients(rows), server(rows), rows, np.int32)
    def program(at_clients, at_server, unplaced, offset):
        shifted = federated(lambda row: add(row.z, offset), rows.element)
        placed_zero = tff.federated_value(100, tff.CLIENTS)
        return (
            tff.sequence_sum(at_clients),
            tff.sequence_sum(at_server).z,
            tff.sequence_reduce(tff.sequence_map(shifted, unplaced), 0, add),
            tff.sequence_reduce(tff.sequence_map(shifted, at_clients), placed_zero, add),
        )

    data = [(1, [1.0, 2.0]), (2, [3.0, 4.0])]
    sums, at_server, unplaced, placed = on_both_evaluators(program, [data, []], data, data, 10)
    assert [(row["z"], list(row["a"])) for row in sums] == [(3, [4.0, 6.0]), (0, [0.0, 0.0])]
    assert (at_server, unplaced, placed) == (3, 23, [123, 100])


@pytest.mark.parametrize("select", [tff.federated_select, tff.federated_secure_select])
def test_select(select):
    table = OD(z=(np.int32, [3]), a=(np.str_, [3]))
    row = local(lambda t, key: OD(z=t["z"][key], a=t["a"][key]))

    @federated(server(table), clients((np.int32, [None])))
    def lookup(values, keys):
        return select(keys, tff.federated_value(3, tff.SERVER), values, row)

    with using():
        found = lookup(([5, 6, 7], ["a", "b", "c"]), [[2, 0], []])
    assert [list(rows.as_numpy_iterator()) for rows in found] == [
        [OD(z=7, a=b"c"), OD(z=5, a=b"a")],
        [],
    ]


def test_comparisons_with_nan_are_not_rewritten():
    @federated(clients(np.float32))
    def is_not_small(x):
        small = tff.federated_map(local(lambda v: v <= 1), x)
        return tff.federated_map(local(lambda v: ~v), small), tff.federated_map(
            local(lambda v: ~(v <= 1)), x
        )

    assert on_both_evaluators(is_not_small, [np.nan, 0.0]) == ([True, False],) * 2


def test_a_switch_whose_branches_pass_one_value_through():
    switch = local(lambda a, b: tf.switch_case(a[0] % 3, [lambda: a, lambda: b, lambda: a + b]))

    @federated(clients((np.int32, [2])))
    def total(x):
        return tff.federated_sum(tff.federated_map(add, (tff.federated_map(switch, (x, x)), x)))

    assert list(on_both_evaluators(total, [[0, 1], [1, 1], [2, 1]])) == [8, 7]
