"""A round gives the mean of what Keras's `fit` gives at each client, or fedcore says why not."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

import fedcore
from fedcore import learning
from fedcore.keras import tracing
from learning import generated
from learning.fitting import (
    Training,
    assert_close,
    assert_like_fit,
    by_fedcore,
    by_fit,
    model_of,
)
from learning.reference import MSE, clients, floats, ints, stack

SGDM = learning.optimizers.build_sgdm
DATA = clients(floats(4), floats(2), sizes=(11,))
has_multi_optimizer = pytest.mark.skipif(
    not hasattr(optimizers, "MultiOptimizer"), reason="This Keras has no MultiOptimizer."
)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def line(*after, kind=keras.Model, dtype=None):
    """y = w * x, from w = 0."""
    y = x = keras.Input((1,))
    for layer in (layers.Dense(1, None, False, "zeros", dtype=dtype), *after):
        y = layer(y)
    return kind(x, y)


def ones(batches, label=1.0):
    rows = np.ones((batches, 1), np.float32)
    return tf.data.Dataset.from_tensor_slices((rows, label * rows)).batch(1)


def dense(**options):
    return stack(layers.Dense(2, bias_initializer="ones", name="head", **options))


def weights_after(process, data, rounds=1):
    state = process.initialize()
    for _ in range(rounds):
        state = process.next(state, data).state
    return process.get_model_weights(state).trainable


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 5))]
)
def test_generated_program(seed):
    if not generated.check(seed):
        pytest.skip("This Keras cannot run the program itself.")


# Loss scaling


def faint():
    return line(layers.Rescaling(1e-4, dtype="float32"), dtype="mixed_float16")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["pure", "variables"])
def test_a_scaled_loss_keeps_small_float16_gradients(route):
    training = Training(
        faint, [ones(1, 1e-4)], MSE, lambda: optimizers.LossScaleOptimizer(optimizers.SGD(1e6))
    )
    np.testing.assert_allclose(by_fedcore(training, route)[0], 0.02, 1e-3)
    process = learning.algorithms.build_fed_sgd(model_of(training, route), training.optimizer())
    np.testing.assert_allclose(weights_after(process, training.data), 0.02, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("ours", [None, SGDM(0.1)], ids=["Keras's", "fedcore's"])
def test_mixed_float16_scales_the_loss_and_skips_steps_that_overflow(ours):
    def network():
        model = line(dtype="mixed_float16")
        model.dtype_policy = "mixed_float16"
        return model

    # The gradient, -6, overflows at the scales 2**15 and 2**14, so only the third step is taken.
    training = Training(network, [ones(3, 3.0)], MSE, ours=ours)
    np.testing.assert_allclose(assert_like_fit(training)[0], 0.6, 1e-3)
    # FedSGD may skip no batch, so it does without the scale.
    process = learning.algorithms.build_fed_sgd(model_of(training))
    np.testing.assert_allclose(weights_after(process, training.data), 0.6, 1e-3)


def test_the_proximal_term_is_scaled_with_the_loss():
    process = learning.algorithms.build_weighted_fed_prox(
        model_of(Training(line, [ones(2)], MSE)),
        1.0,
        optimizers.SGD(0.25, loss_scale_factor=64.0),
        as_published=True,
    )
    np.testing.assert_allclose(weights_after(process, [ones(2)]), 0.625)


# Averages, and slots that start from the weights


def test_a_client_sends_its_average_unless_it_took_no_step():
    def network():
        model = line()
        model.set_weights([np.float32([[-1]])])
        return model

    process = learning.algorithms.build_unweighted_fed_avg(
        model_of(Training(network, [ones(2)], MSE)),
        optimizers.SGD(0.25, use_ema=True, ema_momentum=0.5),
    )
    # The steps give 0 and 0.5, whose average is 0.25. The empty client stays at -1.
    np.testing.assert_allclose(weights_after(process, [ones(2), ones(0)]), (0.25 - 1) / 2)


def test_the_server_takes_its_average_every_so_many_rounds():
    def build(**options):
        server = optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5, **options)
        model = model_of(Training(line, [ones(1)], MSE))
        return learning.algorithms.build_weighted_fed_avg(model, SGDM(0.25), server)

    found = weights_after(build(ema_overwrite_frequency=2), [ones(1)], rounds=2)
    np.testing.assert_allclose(found, (0.5 + 0.75) / 2)
    with pytest.raises(ValueError, match="server_optimizer_fn: use_ema would have no effect"):
        build()


class Anchored(optimizers.SGD):
    """Also pulls each weight back to where it was when the optimizer was built."""

    def __init__(self, learning_rate, strength=0.0, **options):
        super().__init__(learning_rate, **options)
        self.strength = strength

    def build(self, variables):
        super().build(variables)
        self.anchors = self.add_optimizer_variables(variables, "anchor")
        for anchor, variable in zip(self.anchors, variables, strict=True):
            anchor.assign(variable)

    def update_step(self, gradient, variable, learning_rate):
        anchor = self.anchors[self._get_variable_index(variable)]
        super().update_step(gradient + self.strength * (variable - anchor), variable, learning_rate)


def test_slots_that_start_from_the_weights_and_settings_outside_the_config():
    assert_like_fit(Training(dense, DATA, MSE, lambda: Anchored(0.1, 2.0), ours=Anchored(0.1, 2.0)))

    net = line()
    net.set_weights([np.float32([[-1]])])
    process = learning.algorithms.build_fed_sgd(
        lambda: learning.models.from_keras_model(net, MSE, ones(1).element_spec),
        Anchored(0.25, 1.0),
    )
    # The first step gives 0. The second's gradient is 2 * (0 - 1) + (0 - -1).
    np.testing.assert_allclose(weights_after(process, [ones(1)], rounds=2), 0.25)


# Weights that their gradients overwrite


def float8():
    model = stack(layers.Dense(2))
    model.layers[0].quantize("float8")
    return model


def overwritten():
    model = line()
    model.set_weights([np.float32([[1]])])
    model.weights[0].overwrite_with_gradient = True
    return model


def test_float8_scales_are_overwritten():
    assert_like_fit(Training(float8, DATA, MSE, ours=SGDM(0.1), is_eager=False))


def test_a_keras_optimizer_overwrites_the_weights_of_a_model_with_variables():
    # The gradients are 2 * (1 - 2), and then 2 * (-2 - 2).
    assert by_fedcore(Training(overwritten, [ones(2, 2.0)], MSE), "variables")[0] == [-8]


@pytest.mark.parametrize("server", [SGDM(0.1, 0.5), optimizers.SGD(0.1, weight_decay=0.5)])
def test_the_server_takes_the_mean_of_overwritten_weights(server):
    # The clients' gradients, and so their weights, are 2 * (1 - 2) and 2 * (1 - 4).
    data = [ones(1, 2.0), ones(1, 4.0)]
    model = model_of(Training(overwritten, data, MSE), "functional")
    for process in (
        learning.algorithms.build_weighted_fed_avg(model, SGDM(0.1), server),
        learning.algorithms.build_fed_sgd(model, server),
    ):
        np.testing.assert_allclose(weights_after(process, data), -4)


# Names, constraints and wrapped optimizers


def sparing_biases():
    optimizer = optimizers.SGD(0.1, weight_decay=2.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize("route", ["variables", "functional"])
def test_a_wrapped_optimizer_keeps_its_exclusions_and_sees_constraints(route):
    def make():
        return optimizers.LossScaleOptimizer(sparing_biases())

    def network():
        return dense(kernel_constraint=keras.constraints.NonNeg())

    assert_like_fit(Training(network, DATA, MSE, make, ours=make()), route)


@has_multi_optimizer
def test_a_multi_optimizer_on_clients_and_at_the_server():
    def make(kernels, others):
        return optimizers.MultiOptimizer(lambda v: kernels if "kernel" in v.path else others)

    def client():
        return make(optimizers.SGD(0.1, 0.5, use_ema=True), sparing_biases())

    training = Training(dense, DATA, MSE, client, ours=client())
    kernel, _ = by_fit(training)[0]
    found = by_fedcore(training, server=make(optimizers.SGD(1.0), optimizers.SGD(0.0)))[0]
    np.testing.assert_allclose(found[0], kernel, 1e-4)
    np.testing.assert_equal(found[1], 1)


def test_arrays_are_named_by_their_fields_or_said_to_have_no_names():
    def build(weights):
        model = learning.models.FunctionalModel(
            initial_weights=(weights, ()),
            predict_on_batch_fn=lambda weights, x, training: 0 * sum(tf.nest.flatten(weights)) * x,
            loss_fn=lambda output, label, sample_weight: tf.reduce_sum(output),
            input_spec=ones(1).element_spec,
        )
        return learning.algorithms.build_weighted_fed_avg(model, sparing_biases())

    found = weights_after(build({"the slope": np.float32(1), "bias": np.float32(1)}), [ones(1)])
    assert found == pytest.approx({"the slope": 0.8, "bias": 1})
    with pytest.raises(ValueError, match=r"client_optimizer_fn: .* have no names"):
        build([np.float32(1)])


def test_sparse_gradients_reach_a_keras_optimizer_as_they_do_in_fit():
    def network():
        return stack(layers.Embedding(3, 1, "ones"), layers.Flatten(), shape=(2,), dtype="int32")

    data = clients(ints(3, 2), floats(2), sizes=(7,))
    assert_like_fit(Training(network, data, MSE, lambda: optimizers.Adagrad(0.5, clipnorm=0.3)))
    training = Training(network, data, MSE, ours=optimizers.SGD(0.1, loss_scale_factor=8.0))
    assert_like_fit(training)


# Losses


class Weighing(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return super().compute_loss(x, y, y_pred, ops.abs(x[:, 0])) + ops.sum(self.weights[1] ** 2)


def rebuilt_as(kind, **options):
    x = keras.Input((4,))
    return kind(x, layers.Dense(2, bias_initializer="ones", **options)(x))


@pytest.mark.parametrize(("route", "method"), [("variables", "fit"), ("pure", "evaluate")])
def test_compute_loss_has_the_inputs_the_weights_the_penalties_and_the_given_loss(route, method):
    training = Training(lambda: rebuilt_as(Weighing, kernel_regularizer="l2"), DATA, "mae")
    assert_like_fit(training, route, method)


def test_a_model_with_its_own_loss_needs_no_other():
    class Tripled(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return (3 if training else 5) * tf.reduce_mean((y_pred - y) ** 2)

    training = Training(lambda: line(kind=Tripled), [ones(1)], None)
    process = learning.algorithms.build_fed_sgd(model_of(training), SGDM(0.25))
    np.testing.assert_allclose(weights_after(process, [ones(1)]), 1.5)
    assert model_of(training)().forward_pass(next(iter(ones(1))), training=False).loss == 5


def forked():
    x = keras.Input((4,))
    hidden = layers.Dense(2, name="z")(x)
    return keras.Model(x, [hidden, layers.Dense(2, name="a")(hidden)])


PAIRS = clients(floats(4), (floats(2), floats(2)), sizes=(7,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "route"),
    [
        ("mse", "pure"),
        ({"a": generated.cubic, "z": "mae"}, "functional"),
        ([None, keras.losses.huber], "pure"),
    ],
)
def test_names_and_functions_for_several_outputs(loss, route):
    assert_like_fit(Training(forked, PAIRS, loss), route)


def test_loss_weights_may_be_numpy_floats():
    training = Training(forked, PAIRS, ["mse", "mae"], loss_weights=[0.5, 2.0])
    expected = by_fit(training)
    training.loss_weights = np.float64([0.5, 2])
    assert_close(by_fedcore(training), expected, 1e-4, loss=True)


def test_a_model_may_give_its_variable_as_an_output_or_copy_it_to_another():
    class Constant(keras.Model):
        def build(self, shape):
            self.level = self.add_weight((1, 2), "ones")
            self.last = self.add_weight((1, 2), "zeros", trainable=False)

        def call(self, x):
            last = 1.0 * self.last
            self.last.assign(self.level)
            return [self.level, self.level * last]

    def network():
        model = Constant()
        model(keras.Input((4,)))
        return model

    assert_like_fit(Training(network, PAIRS, ["mse", "mse"]))


def test_another_backend_is_named(monkeypatch):
    def without_jax(name):
        raise ModuleNotFoundError("No module named 'jax'")

    net, metric = line(), keras.metrics.Sum()
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    for use in (
        lambda: learning.models.from_keras_model(net, MSE, ones(1).element_spec),
        lambda: learning.models.ModelWeights.from_model(net),
        lambda: learning.metrics.create_keras_metric_finalizer(metric),
        lambda: fedcore.tensorflow.computation(lambda: keras.activations.get("unknown")),
    ):
        with pytest.raises(RuntimeError, match=r"backend is 'jax'.*KERAS_BACKEND=tensorflow"):
            use()
    monkeypatch.setattr(importlib, "import_module", without_jax)
    with pytest.raises(ImportError, match="KERAS_BACKEND=tensorflow"):
        tracing.import_keras()
