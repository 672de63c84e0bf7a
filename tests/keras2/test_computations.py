"""Keras 2's objects, made inside a computation, start afresh for each client."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.keras.legacy import recurrent as recurrent_2
from keras2 import recorded
from keras2.fitting import assert_close

ROWS = np.random.RandomState(0).randn(3, 2, 4).astype("float32")


def assert_like_eager(function, clients):
    local = tff.tensorflow.computation(function, tf.TensorSpec(clients[0].shape, clients[0].dtype))
    gc.collect()  # Keras's objects are in cycles, and a graph holds its variables weakly.
    mapped = tff.federated_computation(
        lambda values: tff.federated_map(local, values),
        tff.FederatedType(local.type_signature.parameter, tff.CLIENTS),
    )
    for _ in range(2):
        assert_close(mapped(list(clients)), [function(tf.constant(value)) for value in clients])


def test_batch_statistics_and_metrics():
    def twice(rows):
        model, metric = recorded.normalised(), tf.keras.metrics.MeanTensor()
        for _ in range(2):
            metric.update_state(model(rows, training=True))
        return model.non_trainable_variables, metric.result()

    assert_like_eager(twice, ROWS)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_stateful_layer_takes_the_fast_loop(kind, monkeypatch):
    def twice(tokens):
        model = recorded.text_model(kind, mask_zero=True, stateful=True)
        return model(tokens), model(tokens)

    calls, time_loop = [], recurrent_2.time_loop
    monkeypatch.setattr(recurrent_2, "time_loop", lambda call: calls.append(1) or time_loop(call))
    assert_like_eager(twice, np.random.RandomState(0).randint(0, 3, (2, 2, 3)))
    assert calls


@pytest.mark.parametrize("kind", [tf.keras.optimizers.Adam, tf.keras.optimizers.legacy.Adam])
def test_rates_from_tensors(kind):
    def two_steps(rate):
        weight, optimizer = tf.Variable(1.0), kind(rate)
        optimizer.minimize(lambda: weight**2, [weight])
        optimizer.learning_rate = rate / 2
        optimizer.minimize(lambda: weight**2, [weight])
        return weight

    assert_like_eager(two_steps, np.float32([0.1, 0.3]))
