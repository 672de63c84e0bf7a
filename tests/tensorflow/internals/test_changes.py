"""Imitates later libraries. A program gives the right result, or an error with the versions."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.optimizers.base_optimizer import BaseOptimizer
from tensorflow.python.data.ops import batch_op, shuffle_op
from tensorflow.python.eager import context

import fedcore as tff
from fedcore import _core
from fedcore.keras.networks import shortcuts
from fedcore.keras.recurrent import gradients, substitution
from fedcore.tensorflow.internals import datasets, graphs, running, tensors
from fedcore.tensorflow.internals.assumptions import Assumption
from fedcore.tensorflow.internals.graphs import has_custom_gradient
from fedcore.tracing.computation import node_of

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")


@pytest.fixture(scope="module")
def checks():
    import fedcore.keras.functions
    import fedcore.keras.recurrent.layers
    import fedcore.keras.stateless  # noqa: F401

    modules = [module for name, module in sys.modules.items() if name.startswith("fedcore.")]
    return {
        item for module in modules for item in vars(module).values() if type(item) is Assumption
    }


@pytest.fixture(autouse=True)
def untried(checks, monkeypatch):
    for check in checks:
        monkeypatch.setattr(check, "_verdicts", {})


def refused():
    versions = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
    return pytest.raises(RuntimeError, match=versions)


def for_clients(function, kind, clients):
    local = tff.tensorflow.computation(function, kind)
    placed = tff.FederatedType(kind, tff.CLIENTS)
    return tff.federated_computation(lambda x: tff.federated_map(local, x), placed)(clients)


def digits_of(*clients):
    """For each client, a number with a digit for each element."""

    def digits(dataset):
        return dataset.reduce(np.int64(0), lambda old, new: 10 * old + tf.reduce_max(new))

    return for_clients(digits, tff.SequenceType(clients[0].element_spec), list(clients))


def eagerly(dataset):
    return int("".join(str(np.max(item)) for item in dataset))


PLAIN_PROGRAM = """
import json, sys, keras, numpy as np, tensorflow as tf
for name in '''eager.cancellation eager.lift_to_graph eager.record framework.constant_op
framework.op_def_registry ops.handle_data_util ops.script_ops'''.split():
    sys.modules["tensorflow.python." + name] = None
for name in "backend.common.global_state optimizers.base_optimizer layers.rnn.rnn".split():
    sys.modules["keras.src." + name] = None
kinds = [*keras.layers.LSTM.__mro__, *keras.optimizers.SGD.__mro__, *keras.Variable.__mro__]
before = [dict(vars(kind)) for kind in kinds]
import fedcore as tff
kind = tff.TensorType(np.float32, [1])
square = tff.tensorflow.computation(lambda x: x[0] * x[0], kind)
total = tff.federated_computation(
    lambda x: tff.federated_sum(tff.federated_map(square, x)), tff.FederatedType(kind, tff.CLIENTS)
)
print(json.dumps([float(total([[2.0], [3.0]])), before == [dict(vars(kind)) for kind in kinds]]))
"""


@pytest.mark.slow
def test_plain_tensorflow_needs_few_private_modules_and_leaves_keras_alone():
    done = subprocess.run([sys.executable, "-c", PLAIN_PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [13, True]


@pytest.mark.parametrize(
    "check",
    [
        tensors.direct_access,
        tensors.shared_memory,
        tensors.numbered_tensors,
        running.cancellable_ops,
        running.kernel_thread_limit,
        graphs.op_callbacks,
        datasets.listed_inputs,
        datasets.readable_step,
    ],
    ids=lambda check: check._probe.__name__,
)
def test_a_round_does_without_an_optimisation(check, monkeypatch):
    tf.random.set_seed(None)  # With an earlier test's seed, the callbacks are no mere optimisation.
    monkeypatch.setattr(check, "_probe", lambda *_: False)
    dataset = tf.data.Dataset.from_tensor_slices(np.arange(1, 7)).shuffle(6, seed=1).batch(2)
    found = digits_of(dataset, dataset)
    assert found == [eagerly(dataset)] * 2


@pytest.mark.parametrize(
    ("kind", "name"),
    [(batch_op._BatchDataset, "_batch_size"), (shuffle_op._ShuffleDataset, "_seed2")],
)
def test_a_renamed_setting_of_a_dataset(kind, name, monkeypatch):
    make = kind.__init__

    def renamed(self, *args, **options):
        make(self, *args, **options)
        self._renamed = vars(self).pop(name)

    monkeypatch.setattr(kind, "__init__", renamed)
    dataset = tf.data.Dataset.range(1, 9).shuffle(8, seed=1).batch(2)
    found = [digits_of(dataset)[0] for _ in range(2)]
    assert found == [eagerly(dataset)] * 2


def test_a_setting_that_means_something_else(monkeypatch):
    make = batch_op._BatchDataset.__init__

    def changed(self, *args, **options):
        make(self, *args, **options)
        self._batch_size -= 1

    monkeypatch.setattr(batch_op._BatchDataset, "__init__", changed)
    assert digits_of(tf.data.Dataset.range(1, 7).batch(3)) == [36]


def test_another_order_of_shuffling(monkeypatch):
    monkeypatch.setattr(_core, "shuffle_each", lambda items, _: items.sort())
    dataset = tf.data.Dataset.range(1, 9).shuffle(8, seed=1, reshuffle_each_iteration=False)
    assert digits_of(dataset) == [eagerly(dataset)]


def test_datasets_with_another_attribute(monkeypatch):
    make = tf.data.Dataset.__init__

    def changed(self, variant):
        self._depth = 1 + sum(source._depth for source in self._inputs())
        make(self, variant)

    monkeypatch.setattr(tf.data.Dataset, "__init__", changed)
    # Of a form that no dataset from before the change has had.
    clients = tff.simulation.datasets.TestClientData({"a": {"with_depth": [1, 2, 3, 4]}})
    dataset = clients.create_tf_dataset_for_client("a").batch(2).unbatch()
    assert [x["with_depth"] for x in dataset.as_numpy_iterator()] == [1, 2, 3, 4]


def test_variables_that_are_no_longer_anonymous(monkeypatch):
    monkeypatch.setattr(running, "ANONYMOUS", "shared")
    with refused():
        tff.tensorflow.computation(lambda x: tf.Variable(1.0).assign_add(x), np.float32)(1.0)


def test_a_moved_way_to_run_functions(monkeypatch):
    square = tff.tensorflow.computation(lambda x: x * x, np.float32)
    monkeypatch.delattr(context.Context, "add_function_def")
    with refused():
        square(2.0)


def test_an_unmarked_custom_gradient_is_assumed(monkeypatch):
    monkeypatch.setattr(tf, "custom_gradient", lambda function: lambda x: function(x)[0])
    assert has_custom_gradient(tf.compat.v1.NodeDef(op="IdentityN"))


def rename_seed_variables(monkeypatch):
    make = keras.Variable.__init__

    def renamed(self, *args, **options):
        is_seed = options.get("name") == "seed_generator_state"
        make(self, *args, **{**options, **({"name": "rng"} if is_seed else {})})

    monkeypatch.setattr(keras.Variable, "__init__", renamed)


def seed_from_python(monkeypatch):
    monkeypatch.setattr(keras.random.SeedGenerator, "next", lambda *_, **__: tf.constant([1, 2]))


@pytest.mark.parametrize("change", [rename_seed_variables, seed_from_python])
def test_changed_seeds_stop_only_programs_that_draw(change, monkeypatch):
    change(monkeypatch)
    with refused():
        for_clients(lambda x: layers.Dropout(0.5)(tf.fill([9], x), training=True), np.float32, [1])
    dense = tff.tensorflow.computation(lambda x: layers.Dense(1)(tf.fill([1, 1], x)), np.float32)
    assert dense(0.0) == 0


def test_a_renamed_generator_that_the_user_draws_from(monkeypatch):
    rename_seed_variables(monkeypatch)
    with refused():
        tff.tensorflow.computation(lambda: keras.random.SeedGenerator().next())


def test_a_renamed_state_of_tensorflows_generator(monkeypatch):
    monkeypatch.setattr(
        tf.random.Generator,
        "_create_variable",
        lambda _, *args, **options: tf.Variable(*args, **options),
    )
    with refused():
        tff.tensorflow.computation(lambda: tf.random.Generator.from_seed(1).normal([]))


def test_a_rate_that_keras_makes_a_float(monkeypatch):
    make = BaseOptimizer.__init__
    monkeypatch.setattr(
        BaseOptimizer,
        "__init__",
        lambda self, learning_rate, **options: make(self, float(learning_rate), **options),
    )
    with refused():
        tff.tensorflow.computation(lambda x: keras.optimizers.SGD(x).learning_rate, np.float32)


def one_round(optimizer, *more):
    data = tf.data.Dataset.from_tensors((np.ones((2, 1), "f4"), np.ones((2, 1), "f4")))

    def model_fn():
        network = keras.Sequential([keras.Input((1,)), layers.Dense(1), *(m() for m in more)])
        return tff.learning.models.from_keras_model(network, "mse", data.element_spec)

    process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
    return process.next(process.initialize(), [data])


def test_training_with_renamed_seeds(monkeypatch):
    rename_seed_variables(monkeypatch)
    with refused():
        one_round(tff.learning.optimizers.build_sgdm(0.1), lambda: layers.Dropout(0.5))


def test_renamed_exclusions_from_weight_decay(monkeypatch):
    monkeypatch.setattr(
        keras.optimizers.AdamW,
        "exclude_from_weight_decay",
        lambda self, *given, **named: vars(self).update(_exempt=(given, named)),
    )
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    with refused():
        one_round(optimizer)


def test_variables_that_no_longer_ask_the_scope(monkeypatch):
    monkeypatch.setattr(keras.Variable, "assign", lambda self, value: self._direct_assign(value))
    with refused():
        one_round(tff.learning.optimizers.build_sgdm(0.1))


def test_no_shortcut_is_taken_if_masks_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(layers.Masking, "call", lambda self, inputs: inputs + 0)
    monkeypatch.setattr(layers.Masking, "compute_mask", lambda *_, **__: None)
    assert shortcuts.class_labels(tf.constant([0]), tf.ones([1, 2])) is None


def takes_shortcuts():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    with tf.Graph().as_default():
        logits = shortcuts.crossentropy_logits(loss, tf.ones([1, 2]))
    return logits is not None, shortcuts.is_accuracy(keras.metrics.SparseCategoricalAccuracy())


def test_shortcuts_are_taken_today():
    assert takes_shortcuts() == (True, True)


def test_no_shortcut_is_taken_past_a_changed_loss_or_metric(monkeypatch):
    loss, metric = (
        keras.losses.SparseCategoricalCrossentropy,
        keras.metrics.SparseCategoricalAccuracy,
    )
    call, variables = loss.call, metric.variables
    monkeypatch.setattr(loss, "call", lambda *given: 2 * call(*given))
    monkeypatch.setattr(metric, "variables", property(lambda self: variables.fget(self)[::-1]))
    assert takes_shortcuts() == (False, False)


def doubled(call):
    return lambda self, inputs, states, training=False: call(self, 2 * inputs, states, training)


def clipped(call):
    def changed(self, inputs, states, training=False):
        return call(self, inputs, [tf.clip_by_value(x, -10, 10) for x in states], training)

    return changed


def truncated(call):
    def changed(self, inputs, states, training=False):
        return call(self, inputs, [tf.stop_gradient(x) for x in states], training)

    return changed


def is_fast_and_right(layer):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = layer(x)
        return result, tape.gradient(result, x)

    x = np.random.default_rng(0).normal(size=(2, 3, 2)).astype("f4")
    wanted = both(tf.constant(x))
    computation = tff.tensorflow.computation(both, tff.TensorType(np.float32, x.shape))
    for found, expected in zip(computation(x), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    return any(map(gradients.is_exact, node_of(computation).traced().graph.nodes()))


@pytest.mark.parametrize(
    ("kind", "cell", "change"),
    [
        (layers.LSTM, layers.LSTMCell, doubled),
        (layers.LSTM, layers.LSTMCell, clipped),
        (layers.GRU, layers.GRUCell, truncated),
    ],
)
def test_a_changed_cell_is_run_as_it_is(kind, cell, change, monkeypatch):
    monkeypatch.setattr(cell, "call", change(cell.call))
    assert not is_fast_and_right(kind(2))


def test_a_cell_with_a_new_option(monkeypatch):
    cell = layers.GRUCell
    make, call, config = cell.__init__, cell.call, cell.get_config

    def with_gain(self, *args, gain=1.0, **options):
        make(self, *args, **options)
        self.gain = gain

    def scaled(self, inputs, states, training=False):
        return call(self, self.gain * inputs, states, training)

    monkeypatch.setattr(cell, "__init__", with_gain)
    monkeypatch.setattr(cell, "call", scaled)
    monkeypatch.setattr(cell, "get_config", lambda self: {**config(self), "gain": self.gain})
    assert is_fast_and_right(layers.RNN(cell(2)))
    assert not is_fast_and_right(layers.RNN(cell(2, gain=3.0)))


def test_a_loop_with_a_new_argument():
    loop = substitution._with_fast_form(lambda layer, *_, constants: constants)
    with substitution.active():
        assert loop(layers.LSTM(2), None, None, None, constants=7) == 7


def test_tapes_that_record_in_another_way(monkeypatch):
    monkeypatch.setattr(graphs._record, "record_operation", lambda *_: None)
    assert not is_fast_and_right(layers.LSTM(2))
