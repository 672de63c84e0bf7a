"""Random layers draw anew for each client, step and round, and a run can be repeated exactly."""

import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import fedcore
from fedcore import learning
from learning.reference import MSE, clients, fed_avg, floats, ints, stack

WIDTH = 400
SPEC = (tf.TensorSpec([None, WIDTH], tf.float32), tf.TensorSpec([None, 1], tf.float32))


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight((WIDTH,), "ones")

    def call(self, x):
        return keras.ops.abs(x) * self.gain


class UntrackedDropout(layers.Layer):
    def call(self, x):
        return keras.random.dropout(x, 0.5)


class Total(keras.Loss):
    def call(self, y_true, y_pred):
        return keras.ops.sum(y_pred, axis=-1)


def ones(client, steps=1):
    batch = (np.full((1, WIDTH), (-1) ** client, np.float32), np.float32([[0]]))
    return tf.data.Dataset.from_tensors(batch).repeat(steps)


def masks_of(model):
    """A function that gives, for each unit, how often a round kept it: its gain falls by that."""
    process = learning.algorithms.build_weighted_fed_avg(model, learning.optimizers.build_sgdm(0.5))

    def kept(data, state=None):
        state = state or process.initialize()
        after = process.next(state, data).state
        return state.global_model_weights[0][0] - after.global_model_weights[0][0], after

    return kept


def keras_model(layer):
    net = stack(Gain(), layer, shape=(WIDTH,))
    return lambda: learning.models.from_keras_model(net, Total(), SPEC)


def functional_model(layer):
    net = stack(Gain(), layer, shape=(WIDTH,))
    return learning.models.functional_model_from_keras(net, Total(), SPEC)


@pytest.mark.parametrize(
    ("wrap", "layer"),
    [
        (keras_model, lambda: layers.Dropout(0.5, seed=1)),
        (keras_model, UntrackedDropout),
        (functional_model, lambda: layers.Dropout(0.5, seed=1)),
    ],
)
def test_masks_are_independent_across_clients_steps_and_rounds(wrap, layer):
    kept = masks_of(wrap(layer()))
    first, state = kept([ones(0)])
    assert set(first) == {0, 1}
    assert 0.4 < first.mean() < 0.6
    np.testing.assert_array_equal(kept([ones(0)])[0], first)
    other_client, next_round = kept([ones(1)])[0], kept([ones(0)], state)[0]
    next_step = kept([ones(0, steps=2)])[0] - first
    for mask in (other_client, next_round, next_step):
        assert set(mask) == {0, 1}
        assert 0.4 < np.mean(mask == first) < 0.6
    np.testing.assert_array_equal(kept([ones(0), ones(1)])[0], (first + other_client) / 2)


def test_the_layers_seed_matters():
    a, b = (masks_of(keras_model(layers.Dropout(0.5, seed=s)))([ones(0)])[0] for s in (1, 2))
    assert 0.4 < np.mean(a == b) < 0.6


def test_a_model_made_inside_a_computation_draws_anew_too():
    @fedcore.tensorflow.computation(SPEC)
    def predict_twice(batch):
        net = stack(layers.Dropout(0.5, seed=1), shape=(WIDTH,))
        model = learning.models.from_keras_model(net, MSE, SPEC)
        return [model.forward_pass(batch).predictions > 0 for _ in range(2)]

    (a, b), (c, _) = (predict_twice((np.full((1, WIDTH), x, "f"), [[0.0]])) for x in (1.0, 2.0))
    assert 0.4 < np.mean(a == b) < 0.6
    assert 0.4 < np.mean(a == c) < 0.6


def train(state, rounds):
    keras.utils.set_random_seed(3)
    net = stack(layers.SimpleRNN(4, recurrent_dropout=0.3), layers.Dropout(0.3), shape=(2, 3))
    data = clients(floats(2, 3), ints(4))
    process = fed_avg(net, data, server=keras.optimizers.Adam(0.1))
    states = [state or process.initialize()]
    for _ in range(rounds):
        states.append(process.next(states[-1], data).state)
    return states


@pytest.mark.slow
def test_a_run_resumed_in_another_process_is_the_same_bit_for_bit():
    states = train(None, 4)
    script = (
        "import pickle, sys; from keras3.models.test_randomness import train;"
        "pickle.dump(train(pickle.load(sys.stdin.buffer), 2)[-1], sys.stdout.buffer)"
    )
    resumed = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(states[2]),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        timeout=120,
        check=True,
    )
    np.testing.assert_equal(pickle.loads(resumed.stdout), states[4])
