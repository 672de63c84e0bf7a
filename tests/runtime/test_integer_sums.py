"""On every path an integer sum is Python's own, or an OverflowError."""

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.tensorflow.chunks import fused
from shorthand import clients, needs_jax, server, using

local, federated = tff.tensorflow.computation, tff.federated_computation
DTYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
COUNT = 300


def cohorts(dtype):
    """Two columns for each client, of which the second is at or past a limit in total."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    swings = [high] * 140 + [-high] * 140 if low else []
    columns = [[*swings, high], [*swings, high, 1], [high] * 256, [high // 2 + 1] * 4]
    if low:
        columns += [[*swings[::-1], low], [*swings[::-1], low, -1], [low, low]]
    for column in columns:
        rows = [[0, value] for value in column + [0] * (COUNT - len(column))]
        rows[-1][0] = 7
        yield np.array(rows, dtype), [7, sum(column)]


def check(total, dtype, field="value.count"):
    for values, expected in cohorts(dtype):
        if np.iinfo(dtype).min <= expected[1] <= np.iinfo(dtype).max:
            found = total(values)
            assert (found.dtype, found.tolist()) == (dtype, expected)
        else:
            with pytest.raises(OverflowError, match=f"{field}.* fit in {np.dtype(dtype).name}"):
                total(values)


def summing(kind, function=None):
    def body(values):
        values = tff.federated_map(function, values) if function else values
        return tff.federated_sum(tff.federated_zip({"count": values}))["count"]

    return federated(body, clients(kind))


def in_a_loop(x):
    return tf.ensure_shape(
        tf.gather(x, tf.unique([0, 1]).idx + tf.random.poisson([], 0, tf.int32)), [2]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_and_lists_on_the_host(dtype):
    total = summing(tff.TensorType(dtype, [2]))
    check(total, dtype)
    check(lambda values: total(list(values)), dtype)
    with using(evaluator="plain"):
        check(total, dtype)
    scalar = summing(dtype)
    for evaluator in ("fused", "plain"):
        with using(evaluator=evaluator):
            check(lambda values: np.stack([scalar(column) for column in values.T]), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("function", "path"), [(lambda x: x, "vectorised"), (in_a_loop, "looped")])
def test_after_a_map_in_any_chunks(dtype, function, path, monkeypatch):
    total = summing(tff.TensorType(dtype, [2]), local(function))
    assert path in tff.explain(total)
    check(total, dtype)
    monkeypatch.setattr(fused, "_MAX_LOOPED_CLIENTS", 7)
    monkeypatch.setattr(fused, "_MAX_VECTORISED_CLIENTS", 7)
    check(total, dtype)


@needs_jax
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int32, np.int64, np.uint64])
def test_in_jax(dtype):
    kind = tff.TensorType(dtype, [2])
    check(summing(kind, tff.jax.computation(lambda x: x, kind)), dtype)


@pytest.mark.parametrize("dtype", [np.int16, np.int64])
def test_in_lockstep(dtype):
    def cohort(values):
        data = tff.simulation.datasets.ClientData.from_arrays(values, np.arange(COUNT))
        return data.as_data_source(replace=False, seed=0).iterator().select(COUNT)

    kind = tff.SequenceType(tff.TensorType(dtype, [2]))
    total = summing(kind, federated(tff.sequence_sum, kind))
    assert "in lockstep" in tff.explain(total, cohort(np.zeros((COUNT, 2), dtype)))
    check(lambda values: total(cohort(values)), dtype)
    rows = np.zeros((2 * COUNT, 2), dtype)
    rows[:2] = np.iinfo(dtype).max
    data = tff.simulation.datasets.ClientData.from_arrays(rows, np.arange(2 * COUNT) // 2)
    with pytest.raises(OverflowError, match="sequence_sum"):
        total(data.as_data_source(replace=False, seed=0).iterator().select(COUNT))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sequence(dtype):
    total = federated(tff.sequence_sum, tff.SequenceType({"count": tff.TensorType(dtype, [2])}))
    check(lambda x: total(tf.data.Dataset.from_tensor_slices({"count": x}))["count"], dtype)


def test_a_sequence_names_its_client():
    total = federated(tff.sequence_sum, clients(tff.SequenceType(np.int8)))
    with pytest.raises(OverflowError, match=r"client 1, sequence_sum: .* int8"):
        total([[1], [100, 100]])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_value_that_all_clients_share(dtype, shape):
    kind = server(tff.TensorType(dtype, shape))
    total = federated(lambda x: tff.federated_sum(tff.federated_broadcast(x)), kind)
    most = np.iinfo(dtype).max // 10**6
    with using(default_num_clients=10**6):
        assert (total(np.full(shape, most, dtype)) == dtype(most * 10**6)).all()
        with pytest.raises(OverflowError, match=f"{(most + 1) * 10**6:,}"):
            total(np.full(shape, most + 1, dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("use_kernels", [True, False])
def test_a_secure_sum(dtype, use_kernels):
    high = np.iinfo(dtype).max
    total = federated(lambda x: tff.federated_secure_sum(x, dtype(high)), clients(dtype))
    with using(use_kernels=use_kernels):
        assert total(np.array([high - 1, 1], dtype)) == high
        for values in ([high, 1], [high] * 3 + [0]):
            with pytest.raises(OverflowError, match=np.dtype(dtype).name):
                total(np.array(values, dtype))


def test_a_sequence_of_halves_does_not_stall():
    total = federated(tff.sequence_sum, tff.SequenceType(np.float16))
    assert total(tf.data.Dataset.from_tensor_slices(np.ones(4096, np.float16))) == 4096
