"""Small clients that take their steps together get what each would get alone."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime.sequences import tensors, turns
from fedcore.tensorflow.chunks import lockstep, looping
from shorthand import assert_same, mapped, server, using

local = tff.tensorflow.computation
ClientData = tff.simulation.datasets.ClientData
CLIENTS = 300


def population(values=None, most=9):
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.repeat(np.arange(CLIENTS), rng.integers(1, most + 1, CLIENTS)))
    rows = rng.integers(0, 8, len(owners), np.int32) if values is None else values(rng, len(owners))
    return ClientData.from_arrays(rows, owners)


def everyone(data, *batching, count=CLIENTS, **options):
    source = data.as_data_source(*batching, replace=False, seed=0, **options)
    return source.federated_type, source.iterator().select(count)


@pytest.fixture
def no_loop(monkeypatch):
    monkeypatch.setattr(looping.BlockLoop, "run", lambda *_: pytest.fail("went one by one"))


def digest(state, batch):
    batch = tf.reshape(batch, [-1])
    return (state * 31 + tf.reduce_sum(batch * tf.range(1, tf.size(batch) + 1))) % 10_007


def expected_digest(dataset):
    state = 0
    for batch in dataset.as_numpy_iterator():
        state = (state * 31 + np.ravel(batch) @ np.arange(1, np.size(batch) + 1)) % 10_007
    return state


@tf.function
def by_loop(data):
    state = 0
    for batch in data:
        state = digest(state, batch)
    return state


def by_a_variable(data):
    state = tf.Variable(0)

    @tf.function
    def run():
        for batch in iter(data.map(lambda b: b + 1)):
            state.assign(digest(state, batch - 1))

    run()
    return state


def by_a_variable_in_a_reduction(data):
    state = tf.Variable(0)

    @tf.function
    def run():
        for batch in data:
            state.assign(digest(state, batch))

    run()
    return state


def with_branches(data):
    def step(state, batch):
        return tf.cond(
            state % 2 == 0, lambda: digest(state, batch), lambda: digest(state + 10_007, batch)
        )

    return data.reduce(0, step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "batch_size", "options"),
    [
        (lambda data: by_loop(data), None, {"epochs": 2}),
        (lambda data: by_loop(data), 3, {"epochs": 3, "shuffle": True, "max_batches": 4}),
        (by_a_variable, 2, {"epochs": 2}),
        (by_a_variable_in_a_reduction, 4, {"epochs": 2}),
        (with_branches, 2, {"shuffle": True}),
    ],
)
def test_each_client_gets_its_own_result(function, batch_size, options, no_loop):
    kind, cohort = everyone(population(), batch_size, **options)
    comp = mapped(local(function, kind.member))
    assert "in lockstep" in tff.explain(comp, cohort)
    found = comp(cohort)
    assert found[::29] == list(map(expected_digest, cohort[::29]))


def test_every_kind_of_aggregation_in_one_pass(monkeypatch):
    monkeypatch.setattr(lockstep, "_MOST_CLIENTS", 128)
    monkeypatch.setattr(turns, "CALL_BYTES", 4000)
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(CLIENTS), rng.integers(1, 10, CLIENTS))
    values = rng.integers(0, 8, len(owners), np.int32)
    source = ClientData.from_arrays(values, owners).as_data_source(4)
    kind, cohort = source.federated_type, source.cohort(range(CLIENTS))

    @local(kind.member, np.int32, np.int32)
    def count(data, own, shared):
        first = tf.fill([8], own + shared)
        return data.reduce(first, lambda a, b: a + tf.math.bincount(b, minlength=8))

    fold = local(lambda state, x: (state * 3 + x) % 101)

    @tff.federated_computation(kind, tff.FederatedType(np.int32, tff.CLIENTS), server(np.int32))
    def program(data, own, shared):
        counts = tff.federated_map(count, (data, own, tff.federated_broadcast(shared)))
        in_order = tff.federated_aggregate(
            counts, np.zeros(8, np.int32), fold, fold, local(lambda x: x)
        )
        sums = tff.federated_sum(counts), tff.federated_secure_sum(counts, 999)
        return *sums, tff.federated_max(counts), in_order, tff.federated_sum(own)

    own = np.arange(CLIENTS, dtype=np.int32)
    rows = [values[owners == client] for client in range(CLIENTS)]
    counts = np.array([np.bincount(r, minlength=8) + i + 2 for i, r in enumerate(rows)])
    state = np.zeros(8, int)
    for row in counts:
        state = (state * 3 + row) % 101
    with using():
        assert "in lockstep" in tff.explain(program, cohort, own, 2)
        found = program(cohort, own, 2)
        np.testing.assert_equal(found, (*[counts.sum(0)] * 2, counts.max(0), state, own.sum()))
        own[[211, 250]] = 5000
        with pytest.raises(ValueError, match=r"^client 211, "):
            program(cohort, own, 2)


def test_a_chunk_that_is_too_large_is_halved_and_not_looped(no_loop, monkeypatch):
    data = population().preprocess(lambda d: d.shuffle(4, seed=1).batch(2).repeat(3))
    kind, cohort = everyone(data)
    expected = list(map(expected_digest, cohort[::29]))
    monkeypatch.setattr(tensors, "MAX_BYTES", 4000)
    comp = mapped(local(lambda d: d.reduce(0, digest), kind.member))
    assert "in lockstep" in tff.explain(comp, cohort)
    assert comp(cohort)[::29] == expected


def test_a_failure_names_the_first_client_at_fault():
    kind, cohort = everyone(population(), 4)
    comp = mapped(local(lambda d: d.reduce(0, lambda a, b: a + 8 // b[0]), kind.member))
    first = next(i for i, d in enumerate(cohort) if any(b[0] == 0 for b in d))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"^client {first}, "):
        comp(cohort)


def test_clients_leave_a_loop_at_different_steps(no_loop):
    @tf.function
    def until_seven(data):
        steps = 0
        for batch in data:
            if batch[0] == 7:
                break
            steps += 1
        return steps

    kind, cohort = everyone(population(), 1)
    found = mapped(local(lambda data: until_seven(data), kind.member))(cohort)
    rows = [[*(b[0] for b in d.as_numpy_iterator()), 7] for d in cohort[:15]]
    assert found[:15] == [row.index(7) for row in rows]


def test_explain_says_why_not():
    kind, cohort = everyone(population(), 4)
    comp = mapped(local(lambda data: data.reduce(0, digest), kind.member))
    assert "fewer than 16 clients" in tff.explain(comp, cohort[:9])
    uneven = everyone(population(most=999), 64)[1]
    assert "in lockstep" in tff.explain(comp, uneven)
    iterating = mapped(local(by_a_variable, kind.member))
    assert "equally many examples, and it reads its dataset through an" in tff.explain(
        iterating, uneven
    )
    large = local(
        lambda d: d.reduce(tf.zeros([9999], tf.int32), lambda a, b: a + b[0]), kind.member
    )
    assert "tensors are large" in tff.explain(mapped(large), cohort)


def forms_of(sizes):
    """The same clients, handed over in each way."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    values = np.random.default_rng(0).integers(0, 8, len(owners), np.int32)
    parts = np.split(values, np.cumsum(sizes)[:-1])
    arrays, ids = ClientData.from_arrays(values, owners), range(len(sizes))
    toy = tff.simulation.datasets.TestClientData({i: {"v": part} for i, part in enumerate(parts)})
    ready = [tf.data.Dataset.from_tensor_slices(part).batch(4) for part in parts]
    shifted = ClientData.from_arrays(values - 1, owners)
    yield arrays.as_data_source(4).cohort(ids)
    yield list(arrays.as_data_source(4).cohort(ids))
    yield shifted.preprocess(lambda d: d.batch(4).map(lambda x: x + 1)).as_data_source().cohort(ids)
    yield shifted.preprocess(lambda d: d.map(lambda x: x + 1)).as_data_source(4).cohort(ids)
    yield arrays.preprocess(lambda d: d.take(len(d)).batch(4)).as_data_source().cohort(ids)
    yield toy.preprocess(lambda d: d.map(lambda e: e["v"])).as_data_source(4).cohort(ids)
    yield ready
    yield [*ready[:9], *arrays.as_data_source(4).cohort(ids[9:]).copy()]
    yield [list(dataset.as_numpy_iterator()) for dataset in ready]


def test_clients_of_any_sizes_go_in_lockstep_however_they_are_handed_over(no_loop):
    sizes = np.random.default_rng(1).lognormal(2, 1, 24).astype(int) + 1
    comp = mapped(local(lambda data: data.reduce(0, digest), tff.SequenceType((np.int32, [None]))))
    cohorts = list(forms_of(sizes))
    expected = list(map(expected_digest, cohorts[0]))
    for cohort in cohorts:
        assert comp(cohort) == expected


def test_a_function_s_own_steps_and_uneven_rows(no_loop):
    rng = np.random.default_rng(0)
    data = population(
        lambda rng, count: [rng.integers(0, 8, rng.integers(1, 3), np.int32) for _ in range(count)]
    )
    kind, cohort = everyone(data, 2, shuffle=True)
    comp = mapped(local(lambda d: d.reduce(0, digest), kind.member))
    assert comp(cohort)[::29] == list(map(expected_digest, cohort[::29]))
    total = mapped(local(lambda d: d.reduce(0, lambda s, b: s + tf.reduce_sum(b)), kind.member))
    assert total(cohort)[::29] == [sum(np.sum(b) for b in d) for d in cohort[::29]]

    def prepared(dataset):
        return dataset.shuffle(4, seed=seed).repeat(2).batch(3).take(4)

    kind, cohort = everyone(population())
    seed = int(rng.integers(9))
    comp = mapped(local(lambda d: prepared(d).reduce(0, digest), kind.member))
    assert comp(cohort)[::29] == [expected_digest(prepared(d)) for d in cohort[::29]]


DRAWS = {
    "uniform": lambda n, seed: tf.random.stateless_uniform([n, 3], seed),
    "normal": lambda n, seed: tf.random.stateless_normal([n, 3], seed),
    "integers": lambda n, seed: tf.random.stateless_uniform([n], seed, -5, 1 + seed[0], tf.int32),
    "wide": lambda n, seed: tf.random.stateless_uniform([n], seed, 0, 2**40, tf.int64) % 1000,
    "bits": lambda n, seed: tf.random.stateless_uniform([n], seed, None, None, tf.int32) % 1000,
    "doubles": lambda n, seed: tf.random.stateless_normal([n], seed, dtype=tf.float64),
    "truncated": lambda n, seed: tf.random.stateless_truncated_normal([n], seed),
    "categorical": lambda n, seed: tf.random.stateless_categorical([[0.0, 1.0, 2.0]], n, seed),
    "raw": lambda n, seed: tf.raw_ops.StatelessRandomUniform(shape=[n], seed=seed),
    "split": lambda n, seed: tf.random.stateless_uniform([n], tf.random.split(seed)[1]),
}


@pytest.mark.slow
def test_keyed_draws_are_those_of_eager_tensorflow(no_loop):
    def weighted_sum(drawn):
        drawn = tf.cast(tf.reshape(drawn, [-1]), tf.float32)
        return tf.reduce_sum(drawn * tf.cast(tf.range(tf.size(drawn)) + 1, tf.float32))

    def add(totals, batch):
        size, seed = tf.size(batch), tf.stack([tf.reduce_sum(batch), -batch[0]])
        return {name: totals[name] + weighted_sum(DRAWS[name](size, seed)) for name in DRAWS}

    def pairs(n):
        return {name: draw(2, tf.stack([n, n + 1])) for name, draw in DRAWS.items()}

    def assert_close(found, expected, tolerance):
        for ours, eager in zip(found, expected, strict=True):
            for name in DRAWS:
                np.testing.assert_allclose(
                    ours[name], eager[name], tolerance, tolerance, err_msg=name
                )

    kind, cohort = everyone(population(), 4)
    zeros = dict.fromkeys(DRAWS, 0.0)
    found = mapped(local(lambda data: data.reduce(zeros, add), kind.member))(cohort)
    assert_close(found[::29], [functools.reduce(add, data, zeros) for data in cohort[::29]], 1e-5)
    scalars = mapped(local(pairs, np.int32))
    assert ": vectorised" in tff.explain(scalars)
    assert_close(scalars(list(range(5))), map(pairs, range(5)), 1e-6)


def features(rng, count):
    x = rng.standard_normal((count, 3), np.float32)
    return x, (x.sum(1, keepdims=True) > 0).astype(np.int32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "loss", "optimizer"),
    [
        (
            lambda: [keras.layers.Dense(4, "relu"), keras.layers.Dense(2, "softmax")],
            "sparse_categorical_crossentropy",
            "adam",
        ),
        (
            lambda: [
                keras.layers.GaussianNoise(0.5),
                keras.layers.Dropout(0.3),
                keras.layers.Dense(1, "sigmoid"),
            ],
            "binary_crossentropy",
            "sgd",
        ),
    ],
)
def test_fed_avg_gives_what_one_client_after_another_gives(layers, loss, optimizer):
    kind, cohort = everyone(population(features), 4, count=16, shuffle=True)
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((3,)), *layers()])
    tf.random.set_seed(None)
    metric = (
        keras.metrics.BinaryAccuracy
        if optimizer == "sgd"
        else keras.metrics.SparseCategoricalAccuracy
    )
    build = getattr(tff.learning.optimizers, "build_sgdm" if optimizer == "sgd" else "build_adam")
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            network, loss, kind.member.element, None, [metric()]
        ),
        build(0.1),
    )
    state = process.initialize()
    assert "in lockstep" in tff.explain(process.next, state, cohort)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(looping.BlockLoop, "run", lambda *_: pytest.fail("went one by one"))
        found = process.next(state, cohort)
    with using(evaluator="plain"):
        assert_same(found, process.next(state, cohort), 1e-4)
    np.testing.assert_equal(process.next(state, cohort), found)
