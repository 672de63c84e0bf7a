"""A map's function runs once for each dataset, and gives what it gives in tf.data."""

import argparse
import collections
import functools
import gc
import random
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.tensorflow.data import parsing

Dataset = tf.data.Dataset
ClientData = tff.simulation.datasets.ClientData


def rows(count):
    numbers = np.arange(count, dtype=np.int64)
    return {"n": numbers, "v": np.stack([numbers, -numbers], 1)}


def of_one_client(count):
    return ClientData.from_arrays(rows(count), np.zeros(count, int)).create_tf_dataset_for_client(0)


def flat(dataset):
    return [tf.nest.flatten(element) for element in dataset.as_numpy_iterator()]


SCALE = 1
SETTINGS = {"scale": [1]}
Pair = collections.namedtuple("Pair", "x y")


class Options:
    scale = 1


def by_helper(element):
    return element["n"] * SCALE


def changes():
    """Functions, each with another that changes what it reads from Python."""
    module, options, weights = type(tf)("settings"), Options(), np.ones(1, np.int64)
    module.scale = scale = 1
    cell = tf.constant(1, tf.int64)

    def set_scale(value):
        nonlocal scale, cell
        scale, cell = value, tf.constant(value, tf.int64)

    def with_default(element, scale=1):
        return element["n"] * scale

    def set_global(value):
        globals()["SCALE"] = value

    yield (lambda e: e["n"] * scale), set_scale
    yield (lambda e: e["n"] * cell), set_scale
    yield (lambda e: sum([e["n"] * scale for _ in "a"])), set_scale
    yield (lambda e: by_helper(e)), set_global
    yield (lambda e: e["n"] * SETTINGS["scale"][0]), lambda v: SETTINGS["scale"].insert(0, v)
    yield (lambda e: e["n"] * options.scale), lambda v: setattr(options, "scale", v)
    yield (lambda e: e["n"] * Options.scale), lambda v: setattr(Options, "scale", v)
    yield (lambda e: e["n"] * module.scale), lambda v: setattr(module, "scale", v)
    yield (lambda e: e["n"] * weights[0]), weights.fill
    yield (lambda e: e["n"] * np.random.randint(9) // 9 + e["n"] * scale), set_scale
    yield with_default, lambda v: setattr(with_default, "__defaults__", (v,))


def test_operators_and_slices_follow_python_state():
    data = tff.simulation.datasets.ClientData.from_arrays(np.arange(1, 9).reshape(2, 4), [0, 0])
    state = {}

    def change(x):
        part = x[state["start"] :: state["step"]]
        flipped = tf.raw_ops.Neg(x=part) - part
        return state["base"] - part * 2, flipped < -part, (part > 3) & ~(part >= 5), part // 2

    for start, step, base in [(0, 1, 9), (0, 1, 9), (1, 1, 9), (1, 2, 9), (1, 2, 7), (0, 1, 9)]:
        state.update(start=start, step=step, base=base)
        found = next(data.create_tf_dataset_for_client(0).map(change).as_numpy_iterator())
        for ours, eager in zip(found, change(tf.range(1, 5, dtype=tf.int64)), strict=True):
            assert ours.tolist() == eager.numpy().tolist()


def test_a_trace_is_not_reused_once_anything_that_it_read_has_changed():
    for function, change in changes():
        made = []
        for value in (1, 2, 3):
            change(value)
            made.append(of_one_client(2).map(function))
        assert [flat(dataset)[1] for dataset in made] == [[1], [2], [3]]


def test_a_function_with_an_effect_is_traced_each_time():
    calls, counts = [], {"traces": 0}

    def counted(element):
        counts["traces"] += 1
        return element

    for _ in range(3):
        of_one_client(1).map(lambda element: calls.append(1) or element).map(counted)
    assert (len(calls), counts["traces"]) == (3, 3)


def test_an_unchanged_function_is_traced_once(monkeypatch):
    def prepare(data, shape):
        def to_inputs(batch):
            return collections.OrderedDict(x=tf.reshape(batch["v"], shape), y=tf.cast(1, tf.int8))

        pairs = data.shuffle(9, seed=1).batch(2).map(to_inputs)
        return pairs.map(lambda batch: Pair(tf.math.abs(batch["x"]) / np.int64(2), batch["y"]))

    data = ClientData.from_arrays(rows(4), [0, 0, 1, 1])
    prepare(data.create_tf_dataset_for_client(0), [-1, 1])
    monkeypatch.setattr(parsing, "link_of", lambda _: pytest.fail("asked TensorFlow again"))
    (batch,) = prepare(data.create_tf_dataset_for_client(1), [-1, 1])
    assert sorted(batch.x.numpy().flat) == [1, 1, 1.5, 1.5]


TABLE = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*np.int64([[1], [9]])), 2)
OFFSET = tf.Variable(np.int64(5))
LARGE = [tf.range(200, dtype=tf.int64) * factor for factor in (1, 2)]
HALVE = tf.function(lambda x: x // 2)


def slope(x, power):
    x = tf.cast(x, tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.pow(x, power + 1.0)
    return tf.cast(tape.gradient(y, x), tf.int64)


def checked(x, limit):
    with tf.control_dependencies(
        [tf.debugging.assert_less(x, tf.constant(10**9 + limit, tf.int64))]
    ):
        return tf.identity(x)


def narrowed(x, size):
    found = tf.boolean_mask(x, tf.range(tf.size(x)) < 1)
    if size:
        found.set_shape([1])
    return tf.pad(found, [[0, found.shape[0] or 2]])


def branching(x, limit):
    if x[0] > limit:
        x = x + 100
    return x


# Each takes a vector, and a number that comes from Python.
OPERATIONS = [
    lambda x, k: x * k,
    lambda x, k: x[:: 1 - 2 * (k % 2)],
    lambda x, k: tf.add(x, np.full(1, k)),
    lambda x, k: tf.pad(x, [[k, 0]]),
    lambda x, k: (tf.abs if k else tf.negative)(x),
    lambda x, k: x + tf.constant(k, tf.int64),
    lambda x, k: x + TABLE.lookup(x) if k else x + OFFSET,
    lambda x, k: x + LARGE[k % 2][7],
    lambda x, k: HALVE(x + k),
    lambda x, k: tf.concat(tf.split(tf.tile(x, [2]), 2)[: k + 1], 0),
    lambda x, k: tf.cond(x[0] > k, lambda: x, lambda: -x),
    lambda x, k: tf.ragged.range(tf.abs(x) % 2 + k + 1).flat_values,
    lambda x, k: tf.random.stateless_uniform(tf.shape(x), [k, 1], 0, 9, tf.int64),
    lambda x, k: tf.ensure_shape(tf.numpy_function(lambda a: a + k, [x], tf.int64), x.shape),
    slope,
    checked,
    narrowed,
    branching,
]


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
def test_functions_that_read_and_change_python_state(seed):
    def experiment(make):
        rng, state = random.Random(seed), argparse.Namespace(calls=0)
        chosen = [OPERATIONS[(seed * 2 + i) % len(OPERATIONS)] for i in range(2)]
        chosen += rng.sample(OPERATIONS, 1)

        def function(element):
            state.calls += 1
            x = element.pop("v")
            for operation in chosen:
                x = operation(x, rng.choice([0, 0, 0, 0, 0, 1, 2]))
            return {"x": x, "calls": state.calls // 4, **element}

        made = [make().map(function) for _ in range(9)]
        return [dataset.element_spec for dataset in made], list(map(flat, made)), state.calls

    expected = experiment(lambda: Dataset.from_tensor_slices(rows(3)))
    np.testing.assert_equal(experiment(lambda: of_one_client(3)), expected)


class Scaler:
    def __call__(self, element):
        return self.scaled(element)

    def scaled(self, element, by=3):
        return tf.cast(element["v"], tf.float32) / by


def test_any_kind_of_function_that_does_the_same_is_not_traced_again(monkeypatch):
    flags, layer = argparse.Namespace(size=2), keras.layers.Rescaling(0.5)
    functions = [
        lambda e: tf.reshape(e["v"], [-1, flags.size]),
        lambda e: tf.image.random_flip_left_right(
            tf.image.random_crop(e["v"][:, None, None], [1] * 3)
        ),
        lambda e: (TABLE.lookup(e["n"]) + OFFSET, layer(e["v"])),
        Scaler(),
        Scaler().scaled,
        functools.partial(Scaler().scaled, by=2),
        tf.function(lambda e: e["n"] + 1),
        eval("lambda e: e['n'] * 2"),
    ]
    data = ClientData.from_arrays(rows(4), [0, 0, 1, 1])
    for function in functions:
        first = data.create_tf_dataset_for_client(0).map(function)
        with monkeypatch.context() as patch:
            patch.setattr(parsing, "link_of", lambda _: pytest.fail("asked TensorFlow again"))
            assert data.create_tf_dataset_for_client(1).map(function).link is first.link


def test_an_error_in_a_later_run_is_the_function_s_own_and_spoils_nothing():
    sizes = iter([2, 3, 2])

    def reshaped(element):
        return tf.reshape(element["v"], [next(sizes)])

    dataset = of_one_client(2)
    dataset.map(reshaped)
    with pytest.raises(ValueError, match="Cannot reshape a tensor with 2 elements"):
        dataset.map(reshaped)
    np.testing.assert_equal(flat(dataset.map(reshaped)), [[[0, 0]], [[1, -1]]])


def test_what_earlier_runs_closed_over_is_freed():
    dataset, references = of_one_client(1), []
    for number in range(12):
        table = tf.fill([1000], np.int64(number))
        references.append(weakref.ref(table))
        assert flat(dataset.map(lambda e: e["n"] + table[0])) == [[number]]  # noqa: B023
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 4


def test_a_vectorized_map_inside_tells_its_own_ops_from_those_of_earlier_runs():
    dataset = of_one_client(3)
    for scale in (1, 2, 2, 3):
        found = dataset.map(lambda e: tf.vectorized_map(lambda x: x * scale, e["v"]))  # noqa: B023
        np.testing.assert_equal(list(found.as_numpy_iterator()), rows(3)["v"] * scale)


def test_a_shape_that_only_a_later_run_sets_reaches_the_ops_after_it():
    def size(element):
        values = tf.boolean_mask(element["v"], element["v"] < 9)
        if is_known:
            values.set_shape([2])
        return (values + 1).shape[0] or -1

    dataset = of_one_client(1)
    for is_known in (False, True, False):
        assert flat(dataset.map(size)) == [[2 if is_known else -1]]
