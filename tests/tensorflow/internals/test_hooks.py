"""Every assumption holds for the installed libraries. A failure here means that one has changed."""

import pathlib
import random
import re
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore
from fedcore.keras import functions, stateless, tracing
from fedcore.keras.internals import keras_models, keras_optimizers
from fedcore.runtime.values import layouts
from fedcore.tensorflow.internals import (
    datasets,
    graphs,
    keras_masks,
    keras_seeds,
    patches,
    running,
    tensors,
)
from fedcore.tensorflow.internals.assumptions import Assumption
from fedcore.tensorflow.internals.datasets import untuned_options
from fedcore.tensorflow.internals.graphs import FunctionDef, is_stateless_op, op_definition
from fedcore.tensorflow.internals.running import (
    Cancellation,
    default_config,
    register_function,
    run_op,
    unregister_function,
)
from fedcore.tensorflow.internals.tensors import array_view, tensor_view

MODULES = [
    datasets,
    graphs,
    keras_masks,
    keras_models,
    keras_optimizers,
    keras_seeds,
    running,
    tensors,
]
ASSUMPTIONS = {
    name: value
    for module in (*MODULES, functions, tracing, stateless)
    for name, value in vars(module).items()
    if isinstance(value, Assumption)
}
# The arguments to try each with. Those of Keras 2 are tried by its own tests.
ARGUMENTS = {
    "readable_step": [(name,) for name in datasets._EXAMPLES],
    "attached_masks": [("keras",)],
    "optimizer_maps": [()] * hasattr(keras.optimizers, "MultiOptimizer"),
    "kernel_thread_limit": [()] * (sys.platform == "linux"),
}
CASES = [(name, given) for name in ASSUMPTIONS for given in ARGUMENTS.get(name, [()])]


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
def test_it_holds_inside_a_trace_and_leaves_no_mark(name, arguments, monkeypatch):
    monkeypatch.setattr(ASSUMPTIONS[name], "_verdicts", {})

    def following(use):
        keras.utils.set_random_seed(5)
        with keras.StatelessScope(), tf.GradientTape():
            traced = tf.function(use, autograph=False).get_concrete_function()
        return len(traced.graph.get_operations()), random.random(), float(tf.random.uniform([]))

    try:
        assert following(lambda: ASSUMPTIONS[name].require(*arguments)) == following(lambda: None)
    finally:
        tf.random.set_seed(None)


def test_only_internals_names_private_modules():
    pattern = re.compile(r"tensorflow\.(python|core)\.|keras\.src|(from|import) ray\._")
    root = pathlib.Path(fedcore.__file__).parent
    users = [p for p in root.rglob("*.py") if pattern.search(p.read_text(encoding="utf-8"))]
    others = {path.name for path in users if path.parent.name != "internals"}
    # These look among the loaded modules, and do without.
    assert others == {"_forking.py", "tracing.py"}


def test_a_probe_runs_once_and_a_failure_gives_the_versions():
    calls = []
    check = Assumption("a thing", lambda size: calls.append(size) or 1 / size)
    assert [check.holds(1), check.holds(0), check.holds(1), check.holds(0)] == [True, False] * 2
    assert calls == [1, 0]
    versions = re.escape(f"TensorFlow {tf.__version__}, Keras {keras.__version__}")
    with pytest.raises(RuntimeError, match=f"relies on a thing.*{versions}") as caught:
        check.require(0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_no_thread_takes_a_check_for_passed_while_another_tries_it():
    both = threading.Barrier(2, timeout=60)
    check, verdicts = Assumption("a thing", lambda: both.wait() > 5), []
    threads = [threading.Thread(target=lambda: verdicts.append(check.holds())) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verdicts == [False, False]


def test_a_passing_wrapper_lasts_until_its_last_user_is_done():
    kind = type("Number", (int,), {})
    first, second = (
        patches.wrapped(kind, "__neg__", lambda own: lambda x: 2 * own(x)) for _ in "ab"
    )
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert -kind(1) == -2
    assert "__neg__" not in vars(kind)


def test_cancelling_a_function():
    concrete = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([], tf.int32))
    definition = FunctionDef()
    definition.CopyFrom(concrete.function_def)
    definition.signature.name = "cancelled_function"
    register_function(definition)
    attrs = ("executor_type", "", "config_proto", default_config().SerializeToString())
    cancel = Cancellation()
    cancel.start_cancel()
    with pytest.raises(tf.errors.CancelledError):
        run_op("cancelled_function", 1, [tf.constant(1)], attrs, cancel)
    unregister_function("cancelled_function")


def test_the_op_registry():
    assert is_stateless_op("AddV2")
    assert not is_stateless_op("RandomUniform")
    assert op_definition("no_op_of_this_name") is None


def test_untuned_options():
    from tensorflow.core.framework import dataset_options_pb2

    options = dataset_options_pb2.Options.FromString(untuned_options())
    assert options.autotune_options.HasField("enabled") and not options.autotune_options.enabled


def test_a_view_of_an_array_is_not_written_to():
    array = layouts.aligned(np.zeros, (100_000,), np.dtype(np.float32))
    view = tensor_view(array, tf.float32)
    assert np.shares_memory(array_view(view), array)
    variable = tf.Variable(view)
    del view
    assert variable.assign_add(tf.ones(100_000))[0] == 1 and not array.any()
