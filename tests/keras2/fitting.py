"""One client's round beside Keras 2's own `fit`."""

import numpy as np
import tensorflow as tf

import fedcore as tff
from keras2 import recorded

sgd = tff.learning.optimizers.build_sgdm


def pairs():
    return recorded.points()[1].map(lambda batch: (batch["x"], batch["y"]))


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def fitted(make, data, optimizer, from_logits=False):
    model = make()
    model.compile(optimizer, tf.keras.losses.SparseCategoricalCrossentropy(from_logits))
    model.fit(data, verbose=0)
    # An average of weights may break a constraint, which the server then applies.
    return [(w.constraint or tf.identity)(w).numpy() for w in model.trainable_weights]


def trained(model, clients, optimizer=None, server_optimizer=None, rounds=1):
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, optimizer or sgd(0.2), server_optimizer or sgd(1.0)
    )
    state = process.initialize()
    for _ in range(rounds):
        state = process.next(state, clients).state
    return list(process.get_model_weights(state).trainable)
