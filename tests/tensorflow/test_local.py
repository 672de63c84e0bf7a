import collections
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import fedcore as tff
from shorthand import assert_same, mapped, on_both_evaluators

OD = collections.OrderedDict
local = tff.tensorflow.computation


def test_variables_are_fresh_at_every_client():
    @local(np.int32)
    def bump(x):
        counter = tf.Variable(x * 10)
        counter.assign_add(1)
        return counter

    assert on_both_evaluators(mapped(bump), list(range(200))) == [10 * n + 1 for n in range(200)]


def test_variables_made_late_inside_a_tf_function_are_fresh_too():
    @local(np.int32)
    def bump(x):
        made = []

        @tf.function
        def add():
            if not made:
                made.append(tf.Variable(10))
            return made[0].assign_add(x)

        return add() + add()

    assert on_both_evaluators(mapped(bump), [1, 1, 2]) == [23, 23, 26]
    assert local(lambda x: bump(x) + bump(x), np.int32)(1) == 46


def test_a_keras_model_and_optimizer_start_anew():
    @local(np.float32)
    def train(target):
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
        )
        optimizer = keras.optimizers.SGD(0.25, momentum=0.5)

        @tf.function
        def run():
            for _ in tf.range(2):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum((model(tf.ones([1, 1])) - target) ** 2)
                optimizer.apply(
                    tape.gradient(loss, model.trainable_weights), model.trainable_weights
                )

        run()
        return model.trainable_weights[0][0, 0]

    assert on_both_evaluators(mapped(train), [1.0, 1.0, 2.0]) == [1.0, 1.0, 2.0]


def test_outside_variables_can_be_read_but_not_written():
    outside = tf.Variable(2, name="outside")
    scale = local(lambda x: x * outside, np.int32)
    assert on_both_evaluators(mapped(scale), [1, 2]) == [2, 4]
    outside.assign(3)
    assert scale(2) == 6
    with pytest.raises(ValueError, match=r"writes to a variable 'outside"):
        local(lambda x: outside.assign_add(x), np.int32)


def in_a_loop(use, data):
    total = 0.0
    for x in data:
        if x > 0:
            total += use() * x
    return total


def under_a_gradient(use, data):
    x = data.reduce(0.0, tf.add)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(lambda: use() * x * x / 2)()
    return tape.gradient(y, x)


PLACES = {
    "reduce": lambda use, data: data.reduce(0.0, lambda total, x: total + use() * x),
    "map": lambda use, data: data.map(lambda x: use() * x, 2).reduce(0.0, tf.add),
    "for": lambda use, data: tf.function(lambda: in_a_loop(use, data))(),
    "iter": lambda use, data: tf.function(lambda: in_a_loop(use, iter(data)))(),
    "gradient": under_a_gradient,
}


@pytest.mark.parametrize("place", PLACES)
def test_uses_of_an_outside_variable_are_followed_into_functions(place):
    outside, numbers = tf.Variable(2.0), tff.SequenceType(np.float32)

    def read(data):
        own = tf.Variable(0.0)
        return PLACES[place](lambda: outside + 0 * own.assign_add(1.0), data)

    assert on_both_evaluators(mapped(local(read, numbers)), [[1.0, 2.0], []]) == [6, 0]
    with pytest.raises(ValueError, match="writes to a variable"):
        local(lambda data: PLACES[place](lambda: outside.assign_add(1.0), data), numbers)


def test_tables():
    def table(keys, values):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1)

    words = tff.TensorType(np.str_, [None])
    fixed = local(lambda w: table(["é", "b"], [1, 2]).lookup(w), words)
    own = local(lambda w: table(w, tf.range(tf.size(w))).lookup(tf.constant("b")), words)

    @local(words)
    def count(w):
        seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        seen.insert(w, tf.ones_like(w, tf.int32))
        return seen.size()

    data = [["b", "é", "c"], ["a", "b"], []]
    assert [list(found) for found in on_both_evaluators(mapped(fixed), data)] == [
        [2, 1, -1],
        [-1, 2],
        [],
    ]
    assert on_both_evaluators(mapped(own), [*data[:2], ["c"]]) == [0, 1, -1]
    assert on_both_evaluators(mapped(count), data) == [3, 2, 0]


def test_strings_keep_every_byte():
    length = local(lambda s: (s, tf.strings.length(s, unit="UTF8_CHAR")), np.str_)
    data = ["naïve 日本", b"a\0\0", "", np.str_("x"), tf.constant(b"\0")]
    expected = [("naïve 日本".encode(), 8), (b"a\0\0", 3), (b"", 0), (b"x", 1), (b"\0", 1)]
    assert mapped(length)(data) == [length(item) for item in data] == expected


def test_numpy_function_survives_garbage_collection_and_may_call_computations():
    inner = mapped(local(lambda x: x + 1, np.int32))

    def make():
        return local(
            lambda x: tf.ensure_shape(
                tf.numpy_function(lambda v: inner([v])[0], [x], tf.int32), []
            ),
            np.int32,
        )

    outer = mapped(make())
    gc.collect()
    assert on_both_evaluators(outer, list(range(20))) == list(range(1, 21))


def test_gradients_flow_through_a_nested_computation():
    cube = local(lambda x: x**3, np.float32)

    @local(np.float32)
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = cube(x)
        return tape.gradient(y, x)

    assert on_both_evaluators(mapped(slope), [1.0, 2.0]) == [3.0, 12.0]


def test_functions_with_unusual_names():
    inner = tf.function(lambda x: x + 1, autograph=False)

    def größe(x):
        return inner(x)

    assert on_both_evaluators(mapped(local(größe, np.int32)), [1]) == [2]


def test_a_compiled_function_inside():
    double = tf.function(lambda x: x * 2, jit_compile=True)
    assert on_both_evaluators(mapped(local(lambda x: double(x), np.int32)), [1, 2, 3]) == [2, 4, 6]


def test_datasets_as_results():
    def generate():
        yield from (1, 2)

    tenfold = local(lambda d: d.map(lambda x: OD(z=x * 10, a=x)), tff.SequenceType(np.int32))
    (result,) = mapped(tenfold)(
        [tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([], tf.int32))]
    )
    gc.collect()
    assert list(result.as_numpy_iterator()) == [OD(z=10, a=1), OD(z=20, a=2)]
    assert [item["z"] for item in tenfold([3]).as_numpy_iterator()] == [30]


def test_ragged_and_sparse_tensors():
    ragged = tf.ragged.constant([[1], [2, 3]])
    assert local(lambda r: r * 2)(ragged).to_list() == [[2], [4, 6]]
    sparse = tf.sparse.from_dense([[0, 5]])
    assert_same(local(lambda s: tf.sparse.to_dense(s))(sparse), np.array([[0, 5]], np.int32))
    data = tf.data.Dataset.from_tensors(ragged).repeat(2)
    total = local(
        lambda d: d.reduce(0, lambda a, b: a + tf.reduce_sum(b)),
        tff.SequenceType(data.element_spec),
    )
    assert on_both_evaluators(mapped(total), [data, data.take(1)]) == [12, 6]


def test_a_federated_computation_is_refused_inside():
    with pytest.raises(ValueError, match="only other local computations"):
        local(lambda x: tff.federated_computation(lambda y: y, np.int32)(x), np.int32)


def test_compiled_functions_are_released_with_their_computation():
    def registered_after_a_run():
        data = [tf.data.Dataset.range(3)]
        mapped(local(lambda d: d.reduce(np.int64(0), tf.add), tff.SequenceType(np.int64)))(data)
        for _ in range(3):
            gc.collect()
        return sum("__fedcore" in name for name in context.context().list_function_names())

    first = registered_after_a_run()
    assert registered_after_a_run() <= first
