"""The fused evaluator against the plain one, on seeded random programs."""

import inspect
import random

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime import fused
from fedcore.tensorflow import vectorising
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


@pytest.mark.parametrize("seed", range(24))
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


def elementwise(name):
    """The op on two tensors of different ranks, which is where vectorising can go wrong."""
    op = getattr(tf.raw_ops, name)
    if name == "AddN":
        return lambda a, b: op(inputs=[a, a + b])
    if name == "Cast":
        return lambda a, b: op(x=a, DstT=tf.int64)
    if name == "SelectV2":
        return lambda a, b: op(condition=b > 1, t=a, e=b)
    parameters = inspect.signature(op).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty]

    def apply(a, b):
        if name.startswith("Logical"):
            a, b = a > 1, b > 1
        elif name.startswith(("Bitwise", "Invert")) or name.endswith("Shift"):
            a, b = tf.cast(a * 3, tf.int32), tf.cast(b * 3, tf.int32)
        return op(**dict(zip(names, (a, b), strict=False)))

    return apply


def shaped(a, b):
    return [
        *(
            f(a, axis=-1)
            for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_mean, tf.argmax, tf.argmin)
        ),
        *(
            f(a)
            for f in (tf.reduce_max, tf.reduce_min, tf.nn.softmax, tf.nn.log_softmax, tf.transpose)
        ),
        *(f(a > 1, axis=0) for f in (tf.reduce_all, tf.reduce_any)),
        *(tf.broadcast_to(b, [4, 2, 3]), tf.cumsum(a, -1, reverse=True), tf.expand_dims(a, -2)),
        *(tf.one_hot(tf.cast(b * 2, tf.int32), 3, axis=0), tf.pad(a, [[1, 0], [0, 2]])),
        *(tf.reshape(a, [-1, 2]), tf.slice(a, [1, 1], [1, -1]), tf.squeeze(a[:1, None], [0, -2])),
        *(a[::-1, ..., -2:], tf.tile(b, [2]), tf.unstack(a, axis=1), tf.stack([b, b], -1)),
        *(tf.concat([a, b[None]], -2), tf.nn.bias_add(a, b), tf.matmul(a, a, transpose_b=True)),
        *(tf.matmul(b[None], a, transpose_b=True), tf.ensure_shape(a, [2, 3]), tf.stop_gradient(b)),
    ]


@pytest.mark.parametrize("shared", [None, 0, 1])
def test_every_vectorised_op_gives_what_one_client_gets(shared):
    ops = list(map(elementwise, vectorising._ELEMENTWISE.split()))
    kinds = (np.float32, [2, 3]), (np.float32, [3])
    everything = local(lambda a, b: ([op(a, b) for op in ops], shaped(a, b)), *kinds)

    def program(*pair):
        placed = [tff.federated_broadcast(v) if i == shared else v for i, v in enumerate(pair)]
        return tff.federated_map(everything, placed)

    placements = [server if index == shared else clients for index in range(2)]
    comp = tff.federated_computation(
        program, *(p(k) for p, k in zip(placements, kinds, strict=True))
    )
    assert ": vectorised" in tff.explain(comp)
    rng = np.random.default_rng(0)
    # As many clients as an axis is long, so that a wrong broadcast would not just fail.
    for count in (1, 2, 3):
        sizes = [shape if i == shared else [count, *shape] for i, (_, shape) in enumerate(kinds)]
        on_both_evaluators(comp, *(rng.uniform(0.1, 2, size).astype(np.float32) for size in sizes))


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
