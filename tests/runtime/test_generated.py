"""The fused evaluator against the plain one, on seeded random programs."""

import random

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.tensorflow.chunks import fused
from shorthand import clients, mapped, on_both_evaluators, server

local = tff.tensorflow.computation
VECTOR = tff.TensorType(np.int32, [3])


@tf.function
def collatz_steps(a, b):
    n, steps = tf.abs(a[0]) % 20 + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return b + steps


def with_variable(a, b):
    total = tf.Variable(a)
    total.assign_add(b)
    return total.read_value()


def through_strings(a, b):
    return tf.strings.length(tf.strings.as_string(a) + "é") + b


def through_ragged(a, b):
    return b + tf.reduce_sum(tf.boolean_mask(a, a > 3))


# Each takes two vectors and gives one.
STEPS = [
    local(function, VECTOR, VECTOR)
    for function in (
        lambda a, b: (a * 3 + b) % 17,
        lambda a, b: tf.where(a > b, a - b, tf.reduce_max(b)),
        lambda a, b: tf.cumsum(tf.concat([a[1:], b[:1]], 0)) % 11,
        lambda a, b: tf.gather(a, b % 3),
        lambda a, b: tf.cond(
            a[0] > b[0], lambda: a, lambda: tf.cond(a[1] > 2, lambda: b, lambda: -b)
        ),
        lambda a, b: tf.switch_case(a[0] % 3, [lambda: a, lambda: b, lambda: a + b]),
        lambda a, b: collatz_steps(a, b),
        with_variable,
        through_strings,
        through_ragged,
    )
]
add = local(lambda a, b: a + b, VECTOR, VECTOR)
fold = local(lambda state, x: (state * 5 + x) % 101, VECTOR, VECTOR)
keep = local(lambda x: x, VECTOR)
shrink = local(lambda x: x % 8, VECTOR)
AGGREGATES = [
    tff.federated_sum,
    tff.federated_max,
    tff.federated_min,
    lambda x: tff.federated_secure_sum(tff.federated_map(shrink, x), 7),
    lambda x: tff.backends.mapreduce.federated_secure_modular_sum(x, 13),
    lambda x: tff.federated_aggregate(x, [0, 1, 2], fold, add, keep),
]
SOURCES = [
    local(lambda ragged: tf.stack([tf.size(ragged), tf.reduce_sum(ragged), 1]), (np.int32, [None])),
    local(lambda data: data.reduce(tf.zeros([3], tf.int32), fold), tff.SequenceType(VECTOR)),
]


def random_program(rng):
    def program(start, vectors, ragged, sequences):
        at_server = [start]
        at_clients = [vectors, *map(tff.federated_map, SOURCES, (ragged, sequences))]
        for _ in range(rng.randint(4, 9)):
            move = rng.random()
            if move < 0.55:
                pair = rng.choice(at_clients[-3:]), rng.choice(at_clients)
                at_clients.append(tff.federated_map(rng.choice(STEPS), pair))
            elif move < 0.85:
                at_server.append(rng.choice(AGGREGATES)(rng.choice(at_clients[-2:])))
                at_clients.append(tff.federated_broadcast(at_server[-1]))
            else:
                pair = at_server[-1], rng.choice(at_server)
                at_server.append(tff.federated_map(rng.choice(STEPS), pair))
        last = tff.federated_map(add, (at_clients[-1], rng.choice(at_clients)))
        return at_server, rng.choice(AGGREGATES)(last), last if rng.random() < 0.5 else ()

    kinds = (VECTOR, (np.int32, [None]), tff.SequenceType(VECTOR))
    return tff.federated_computation(program, server(VECTOR), *map(clients, kinds))


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 24))]
)
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(fused, "_MIN_VECTORISED_CLIENTS", 4)
    program = random_program(random.Random(seed))
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return rng.integers(0, 9, shape, np.int32)

    for count in (0, 1, 13):
        ragged = [draw(rng.integers(0, 4)) for _ in range(count)]
        sequences = [draw(rng.integers(0, 4), 3) for _ in range(count)]
        if seed % 2:
            sequences = [tf.data.Dataset.from_tensor_slices(rows) for rows in sequences]
        on_both_evaluators(program, draw(3), draw(count, 3), ragged, sequences)


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("is_looped", [False, True])
def test_every_client_call_and_round_has_its_own_random_numbers(seed, is_looped):
    def draw(x):
        noise = tf.random.uniform([], dtype=tf.float64, seed=seed)
        return tf.cond(x > 0, lambda: noise, lambda: -noise) if is_looped else noise

    noisy = local(draw, np.int32)
    twice = tff.federated_computation(
        lambda x: [tff.federated_map(noisy, x), tff.federated_map(noisy, x)], clients(np.int32)
    )
    assert ("looped" in tff.explain(twice)) == is_looped
    ones = [1] * 5000
    drawn = np.ravel([*twice(ones), *twice(ones), mapped(noisy)(ones)])
    assert len(set(drawn)) == len(drawn)
    assert abs(drawn.mean() - 0.5) < 0.02
