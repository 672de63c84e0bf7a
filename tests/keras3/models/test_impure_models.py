"""Keras models that are no pure functions of their weights train as in Keras, on variables."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fedcore import learning
from learning.reference import (
    MSE,
    XENT,
    assert_agree,
    clients,
    eager_fed_avg,
    fed_avg,
    floats,
    ints,
    model_fn,
    run,
    stack,
)

# Keras 3.12 can trace a stateful RNN only for a known batch size.
DATA = [
    data.rebatch(4, drop_remainder=True) for data in clients(floats(2, 4), ints(3), sizes=(8, 4))
]


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


class Cell(layers.Layer):
    state_size = 4

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x, states, training=False):
        output = self.inner(x + states[0], training=training)
        return output, [tf.tanh(x)]


class Traced(layers.Dense):
    @tf.function
    def call(self, x):
        return super().call(x if tf.reduce_sum(x) > 0 else -x)


class Recomputed(layers.Dense):
    def call(self, x):
        return tf.recompute_grad(super().call)(x)


class Tracking(layers.Dense):
    def __init__(self, units):
        super().__init__(units)
        self.seen = keras.metrics.Mean()

    def call(self, x):
        self.seen.update_state(x)
        return super().call(x)


def flat(layer):
    return stack(layers.Flatten(), layer, shape=(2, 4))


def stateful():
    return keras.Sequential([keras.Input((2, 4), 4), layers.SimpleRNN(3, stateful=True)])


def traced_before():
    net = flat(Traced(3))
    net.layers[-1].call.get_concrete_function(tf.TensorSpec([None, 8]))
    return net


KINDS = {
    "stateful RNN": stateful,
    "statistics in a loop": (
        lambda: stack(layers.RNN(Cell(layers.BatchNormalization())), shape=(2, 4))
    ),
    "a layer that changes its kernel": lambda: flat(layers.SpectralNormalization(layers.Dense(3))),
    "tf.function": lambda: flat(Traced(3)),
    "tf.function with a trace": traced_before,
    "recomputed gradients": lambda: flat(Recomputed(3)),
    "a layer's own metric": lambda: flat(Tracking(3)),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model's own metrics")
@pytest.mark.parametrize("kind", KINDS)
def test_model_trains_as_in_keras(kind):
    made = []

    def new_model():
        made.append(KINDS[kind]())
        return model_fn(made[-1], DATA)()

    optimizer = learning.optimizers.build_sgdm(0.1)
    found = run(learning.algorithms.build_weighted_fed_avg(new_model, optimizer), DATA)
    assert_agree(found, eager_fed_avg(made[0], DATA))


def test_dropout_in_a_loop_draws_anew_at_each_step():
    net = stack(layers.RNN(Cell(layers.Dropout(0.5)), return_sequences=True), shape=(2, 4))
    model = model_fn(net, clients(floats(2, 4), floats(2, 4)), MSE)()
    kept = tf.function(model.predict_on_batch)(tf.ones([100, 2, 4])).numpy() > 0
    assert 0.4 < np.mean(kept[:, 0] == kept[:, 1]) < 0.6


def test_a_stateful_model_keeps_its_state_in_inference():
    net = stateful()
    model, x = model_fn(net, DATA)(), tf.ones([4, 2, 4])
    found = [model.predict_on_batch(x, training=False) for _ in range(2)]
    net.layers[0].reset_state()
    np.testing.assert_allclose(found, [net(x), net(x)], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:The model's own metrics")
def test_what_cannot_work_is_refused_with_the_reason():
    net = flat(Tracking(3))
    with pytest.raises(ValueError, match=r"the same one. The model changes mean.*clone_model"):
        fed_avg(net, DATA)
    with pytest.raises(ValueError, match=r"expected a pure function .* changes mean"):
        learning.models.functional_model_from_keras(net, XENT, DATA[0].element_spec)


def test_a_compiled_model_trains_with_the_given_loss():
    net = flat(layers.Dense(3))
    net.compile("adam", "mse")
    with pytest.warns(UserWarning, match="of compile.. are ignored"):
        process = fed_avg(net, DATA)
    assert_agree(run(process, DATA), eager_fed_avg(net, DATA))


def test_a_variable_that_keras_does_not_track_is_read_and_named():
    gain = tf.Variable(2.0, name="gain")
    net = stack(layers.Flatten(), layers.Lambda(lambda x: x * gain), layers.Dense(3), shape=(2, 4))
    with pytest.warns(UserWarning, match="gain:0.*will not be trained"):
        process = fed_avg(net, DATA)
    assert_agree(run(process, DATA), eager_fed_avg(net, DATA))


def test_weights_without_a_gradient_are_named():
    def cut(*rest):
        stop = layers.Lambda(tf.stop_gradient)
        return stack(layers.Flatten(), layers.Dense(3, name="lost"), stop, *rest, shape=(2, 4))

    with pytest.raises(ValueError, match=r"no gradient for .*lost/kernel"):
        fed_avg(cut(), DATA)
    with pytest.warns(UserWarning, match=r"no gradient for .*lost/bias'\]"):
        fed_avg(cut(layers.Dense(3)), DATA)
