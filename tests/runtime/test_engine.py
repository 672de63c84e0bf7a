"""Failures, interruption, retracing and the bounds on memory."""

import os
import threading

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime import workers
from fedcore.runtime.plan import lowering
from fedcore.tensorflow.graph import graphs
from fedcore.tensorflow.many_clients import stacked
from shorthand import clients, interrupted_after, mapped, on_both_evaluators, using

local = tff.tensorflow.computation
federated = tff.federated_computation


def invert(x):
    return 100 // x


def invert_in_a_branch(x):
    return tf.cond(x > 5, lambda: x, lambda: 100 // x)


def invert_in_python(x):
    return tf.reshape(tf.numpy_function(lambda v: np.int32(100 // int(v)), [x], tf.int32), [])


@pytest.mark.parametrize("evaluator", ["fused", "plain"])
@pytest.mark.parametrize("function", [invert, invert_in_a_branch, invert_in_python])
def test_a_failure_names_the_first_client_at_fault(function, evaluator):
    total = federated(
        lambda x: tff.federated_sum(tff.federated_map(local(function), x)), clients(np.int32)
    )
    values = np.ones(300, np.int32)
    values[[217, 290]] = 0
    words = rf"(?s)client 217, in {function.__name__}: .*by zero"
    with using(evaluator=evaluator):
        with pytest.raises(tf.errors.OpError, match=words):
            total(values)
        assert total(values[:3]) == 300


def test_a_failure_inside_a_dataset_loop_or_an_accumulate_names_the_client():
    inner = local(lambda d: d.reduce(0, lambda a, b: a + 100 // b), tff.SequenceType(np.int32))
    rows = [[1, 2]] * 40 + [[1, 0]]
    real = [tf.data.Dataset.from_tensor_slices(row).shuffle(2).ignore_errors() for row in rows]
    for data in (rows, real):
        with pytest.raises(tf.errors.InvalidArgumentError, match="client 40, "):
            mapped(inner)(data)
    step, keep = local(lambda a, b: a + 100 // b), local(lambda a: a)
    fold = federated(lambda x: tff.federated_aggregate(x, 0, step, step, keep), clients(np.int32))
    with pytest.raises(tf.errors.InvalidArgumentError, match="client 3, "):
        fold([1, 1, 1, 0, 1])


def test_sizes_of_cohorts_and_clients_cause_no_retracing(monkeypatch):
    @federated(
        clients(np.float32), clients((np.int64, [None])), clients(tff.SequenceType(np.int64))
    )
    def program(x, ragged, data):
        total = local(lambda r, d: d.reduce(tf.reduce_sum(r), tf.add))
        mean = tff.federated_broadcast(
            tff.federated_mean(tff.federated_map(local(lambda v: v * v), x))
        )
        return tff.federated_sum(tff.federated_map(total, (ragged, data))), mean

    def run(count):
        ragged = [np.arange(n) for n in range(count)]
        return program([1.0] * count, ragged, [tf.data.Dataset.range(n) for n in range(count)])[0]

    run(2)
    monkeypatch.setattr(graphs, "concrete_function", lambda *_: pytest.fail("traced again"))
    for count in (1, 9, 40):
        assert run(count) == 2 * sum(sum(range(n)) for n in range(count))


def test_rounds_repeat_bit_for_bit():
    wave = local(
        lambda x: tf.cond(x > 0, lambda: tf.sin(tf.range(2000.0) * x), lambda: tf.zeros([2000]))
    )
    total = federated(lambda x: tff.federated_sum(tff.federated_map(wave, x)), clients(np.float32))
    values = np.random.default_rng(0).random(400, np.float32)
    assert len({total(values).tobytes() for _ in range(10)}) == 1


def test_only_a_few_chunks_are_alive_at_once():
    started, release = [], threading.Event()

    def work(task, stopper):
        started.append(task)
        if task == 7:
            release.set()
        if task == 0:
            assert release.wait(60)
        return task

    for finished in workers.in_order(work, range(100), threads=2):
        assert len(started) <= finished + 8


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("kind", ["many slow clients", "an endless dataset"])
def test_ctrl_c_ends_a_round_that_would_take_hours(kind):
    if kind == "many slow clients":
        count = local(lambda n: tf.while_loop(lambda i: i < n, lambda i: [i + 1], [0])[0], np.int32)
        short, long = [1], np.full(100_000, 100_000, np.int32)
    else:
        count = local(lambda d: d.reduce(0, lambda n, _: n + 1), tff.SequenceType(np.int64))
        short, long = [tf.data.Dataset.range(1)], [tf.data.Dataset.range(1).repeat()] * 4
    comp = mapped(count)
    assert comp(short) == [1]
    with interrupted_after(1):
        comp(long)
    # This needs the threads that the interrupted round held.
    assert comp(short * 8) == [1] * 8


def test_explain_gives_the_path_and_the_reason():
    def explained(function, kind):
        return tff.explain(mapped(local(function, kind)))

    assert "map invert: vectorised" in explained(invert, np.int32)
    assert "because it has control flow" in explained(invert_in_a_branch, np.int32)
    assert "on one thread, because it calls Python" in explained(invert_in_python, np.int32)
    assert "int32[?] can differ in size" in explained(invert, (np.int32, [None]))
    assert "tensors are large" in explained(invert, (np.int32, [10_000]))
    numbering = explained(lambda d: d.unique().reduce(0, tf.add), tff.SequenceType(np.int32))
    assert "through tf.data, because it applies UniqueDataset" in numbering


def test_the_limit_on_calls_within_calls_at_its_edge():
    def wrapped(inner):
        return tff.federated_computation(lambda x: inner(x), inner.type_signature.parameter)

    # The deepest type too, since both take Python's stack.
    spec, value = np.int32, 7
    for _ in range(tff.types.MAX_DEPTH):
        spec, value = [spec], [value]
    comp = tff.tensorflow.computation(lambda x: x, spec)
    for _ in range(lowering.MAX_CALL_DEPTH):
        comp = wrapped(comp)
    assert comp(value) == value
    assert str(comp).count("def ") == lowering.MAX_CALL_DEPTH
    with pytest.raises(ValueError, match="at most 100 levels of federated computations"):
        wrapped(comp)(value)


def test_the_largest_vectorised_tensor():
    for extra in (0, 1):
        size = stacked.MAX_TENSOR_BYTES // 4 + extra
        comp = mapped(tff.tensorflow.computation(lambda x: x + 1, (np.int32, [size])))
        assert ("vectorised" in tff.explain(comp)) == (extra == 0)
        on_both_evaluators(comp, np.ones((3, size), np.int32))
