"""A map's noise is new for each client and call, on every path, and repeats with the seeds."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from runtime.generated import seeded
from shorthand import mapped, using

Dataset = tf.data.Dataset
KIND = tff.SequenceType((np.float32, [None, 2]))
gathered = mapped(
    tff.tensorflow.computation(
        lambda d: d.reduce(tf.zeros([0, 2]), lambda a, b: tf.concat([a, b], 0)), KIND
    )
)


def by_layer():
    layer = keras.layers.GaussianNoise(1.0, seed=4)
    return lambda x: layer(x, training=True)


def by_generator():
    generator = tf.random.Generator.from_seed(4)
    return lambda x: x + generator.normal(tf.shape(x))


NOISES = {
    "op": lambda: lambda x: x + tf.random.normal(tf.shape(x)),
    "branch": lambda: (
        lambda x: tf.cond(tf.size(x) > 0, lambda: tf.random.normal(tf.shape(x)), lambda: x)
    ),
    "layer": by_layer,
    "generator": by_generator,
}
CHAINS = {
    "last": lambda d, noise: d.shuffle(4, seed=1).batch(2).map(noise).repeat(2),
    "first": lambda d, noise: d.map(noise).shuffle(4, seed=1).repeat(2).batch(2),
    "unknown": lambda d, noise: d.batch(2).map(noise).unbatch().shuffle(4, seed=1).batch(2),
}


def zeros():
    return Dataset.from_tensor_slices(np.zeros((4, 2), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "chain"),
    [
        ("op", "last"),
        ("op", "unknown"),
        ("branch", "first"),
        ("layer", "last"),
        ("layer", "unknown"),
        ("generator", "first"),
    ],
)
def test_each_element_client_and_call_has_its_own(noise, chain):
    def run(**options):
        with seeded(0), using(**options):
            function = NOISES[noise]()
            clients = [CHAINS[chain](zeros(), function) for _ in range(4)]
            assert ("tf.data" in tff.explain(gathered, clients)) == (chain == "unknown")
            return np.array([gathered(clients), gathered(clients)])

    one_thread = run(max_concurrent_computation_calls=1)
    for found in (one_thread, run(evaluator="plain")):
        assert len(np.unique(found)) == found.size and 0.7 < found.std() < 1.3
    if chain != "unknown" or noise == "layer":
        np.testing.assert_array_equal(run(), one_thread)


def test_a_client_s_noise_does_not_depend_on_its_company():
    def first_client(sizes):
        with seeded(0):
            noisy = [zeros().take(size).map(NOISES["op"]()).batch(2) for size in sizes]
            return gathered(noisy)[0]

    np.testing.assert_array_equal(first_client([4] * 4), first_client([4, 1, 0, 2, 3, 1]))


def test_ops_and_layers_with_one_seed_stay_alike():
    layers = [keras.layers.Dropout(0.5, seed=3) for _ in range(2)]

    def pair(_):
        ops = [tf.random.uniform([], seed=5) for _ in range(2)]
        return tf.stack(
            [
                x + layer(tf.ones([1]), training=True)[0]
                for x, layer in zip(ops, layers, strict=True)
            ]
        )

    found = np.concatenate(gathered([zeros().map(pair).batch(2) for _ in range(4)]))
    assert (found[:, 0] == found[:, 1]).all() and len(np.unique(found)) == len(found)


def test_a_variable_behind_a_seeded_shuffle_is_the_user_s_own():
    counter = tf.Variable(0.0)
    counted = zeros().shuffle(4, seed=1).map(lambda x: x + counter.assign_add(1.0)).batch(4)
    assert [gathered([counted])[0][-1, 0] for _ in range(2)] == [4, 8] and counter.numpy() == 8


def test_clients_whose_maps_write_one_variable_take_turns():
    counter = tf.Variable(0.0)
    clients = [
        zeros().repeat(50).map(lambda x: x + counter.assign(counter + 1)).batch(4) for _ in range(6)
    ]
    with using(max_concurrent_computation_calls=3):
        assert "on one thread" in tff.explain(gathered, clients)
        found = np.concatenate(gathered(clients))
    np.testing.assert_array_equal(found[:, 0], np.arange(1, 1201))


def test_a_seeded_filter_keeps_other_elements_each_time():
    rows = np.arange(80, dtype=np.float32).reshape(40, 2)
    for options in ({}, {"evaluator": "plain"}):
        with seeded(0), using(**options):
            halves = [
                Dataset.from_tensor_slices(rows)
                .filter(lambda _: tf.random.uniform([]) < 0.5)
                .batch(9)
                for _ in range(4)
            ]
            found = [*gathered(halves), *gathered(halves)]
        assert len({kept.tobytes() for kept in found}) == 8 and all(8 < len(x) < 32 for x in found)
