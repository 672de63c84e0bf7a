"""Work that compiled graphs leave out: by their values, against eager code, and by their ops."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.tensorflow.executable import Executable
from fedcore.tracing.computation import node_of

X = np.array([1.0, 2.0, 3.0], np.float32)


def compiled(function, shape=(3,), *, is_sequential=True):
    computation = tff.tensorflow.computation(function, tff.TensorType(np.float32, shape))
    return Executable(node_of(computation).traced().graph, prefer_sequential=is_sequential)


def ops_of(function):
    """The ops that remain, once both executors have given the eager values."""
    for is_sequential in (False, True):
        executable = compiled(function, is_sequential=is_sequential)
        expected = tf.nest.flatten(function(tf.constant(X)))
        for found, wanted in zip(executable([tf.constant(X)]), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-6)
    return collections.Counter(node.op for node in executable.graph.nodes())


def test_a_models_initialisers_do_not_run():
    @tf.function
    def predict(model, x):
        for variable in model.trainable_variables:
            variable.assign(tf.fill(variable.shape, x[0] / 4))
        return model(x[None])

    def function(x):
        layers = [keras.layers.Dense(2), keras.layers.Dense(2, kernel_initializer="orthogonal")]
        return predict(keras.Sequential([keras.Input((3,)), *layers]), x)

    ops = ops_of(function)
    assert ops["AssignVariableOp"] == 4
    assert not [op for op in ops if "Random" in op or op == "Qr"]


@pytest.mark.parametrize("seed", [None, 1])
def test_stateful_initialisers_go_too(seed):
    def function(x):
        return tf.Variable(tf.random.normal([3], seed=seed)).assign(x) + 0

    assert "RandomStandardNormal" not in ops_of(function)


def read_first(x):
    variable = tf.Variable(tf.exp(x))
    old = variable.read_value()
    return old, variable.assign(x) + 0


def in_a_branch(x):
    variable = tf.Variable(tf.exp(x))
    tf.cond(x[0] < 0, lambda: variable.assign(x) + 0, lambda: x)
    return variable + 0


def in_part(x):
    return tf.Variable(tf.exp(x)).scatter_nd_update([[0]], x[:1]) + 0


def read_by_a_dataset(x):
    variable = tf.Variable(x)
    data = tf.data.Dataset.range(1).map(
        tf.autograph.experimental.do_not_convert(lambda _: variable + 0)
    )
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.exp(x))
    seen = data.get_single_element()
    return seen, variable.assign(x) + 0


def value_used_elsewhere(x):
    first = tf.exp(x)
    return first, tf.Variable(first).assign(x) + 0


@pytest.mark.parametrize(
    "function", [read_first, in_a_branch, in_part, read_by_a_dataset, value_used_elsewhere]
)
def test_a_value_that_can_be_seen_stays(function):
    assert ops_of(function)["Exp"] == 1


def test_an_initialisers_effects_stay_in_order():
    def function(x):
        counter = tf.Variable(x)
        variable = tf.Variable(tf.exp(counter.assign_add(x)))
        variable.assign(counter * 2)
        return variable + 0, counter.assign_add(x) + 0

    assert "Exp" not in ops_of(function)


def test_what_waited_for_a_dropped_assignment_waits_for_what_that_did():
    def function(x):
        check = tf.raw_ops.Assert(condition=x[0] > 0, data=[x])
        with tf.control_dependencies([check]):
            first = tf.exp(x)
        return tf.Variable(first).assign(x) + 0

    nodes = {node.name: node for node in compiled(function).graph.main.node_def}
    pending, before = [n for n in nodes.values() if n.op == "AssignVariableOp"], set()
    assert len(pending) == 1
    while pending:
        before.add((node := pending.pop()).op)
        names = (name.lstrip("^").partition(":")[0] for name in node.input)
        pending += [nodes[name] for name in names if name in nodes]
    assert "Assert" in before
    assert "Exp" not in before


def test_a_wrong_shape_is_still_refused():
    executable = compiled(lambda x: tf.Variable(tf.random.normal([3])).assign(x) + 0, [None])
    np.testing.assert_array_equal(executable([tf.constant(X)])[0], X)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[2\].*\[3\]"):
        executable([tf.constant(X[:2])])


def test_reads_between_two_writes_are_one_and_results_are_not_copied():
    def function(x):
        variable = tf.Variable(x)
        before = variable * 2 + variable * 3
        variable.assign_add(x)
        return before, variable * 2 + variable * 3

    ops = ops_of(function)
    assert (ops["ReadVariableOp"], ops["Identity"]) == (2, 0)
