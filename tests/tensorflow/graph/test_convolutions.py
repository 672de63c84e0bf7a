"""Convolutions and their gradients in a loop over clients, against eager TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.tensorflow import private
from fedcore.tensorflow.internals import running


@pytest.mark.parametrize(
    "settings",
    [
        {"strides": 1, "padding": "VALID"},
        {"strides": (2, 3), "padding": "SAME"},
    ],
)
def test_clients_of_any_batch_size(settings):
    def slopes(images, kernel):
        with tf.GradientTape() as tape:
            tape.watch([images, kernel])
            total = tf.reduce_sum(tf.nn.conv2d(images, kernel, **settings) ** 2)
        return tape.gradient(total, [images, kernel])

    rng = np.random.default_rng(0)
    shapes = [[(rows, 9, 8, 3), (3, 2, 3, 5)] for rows in (2, 0, 1, 7)]
    clients = [tuple(rng.standard_normal(s, np.float32) for s in pair) for pair in shapes]
    kind = (tff.TensorType(np.float32, [None, 9, 8, 3]), tff.TensorType(np.float32, [3, 2, 3, 5]))
    mapped = tff.federated_computation(
        lambda x: tff.federated_map(tff.tensorflow.computation(slopes, *kind), x),
        tff.FederatedType(kind, tff.CLIENTS),
    )
    for found, client in zip(mapped(clients), clients, strict=True):
        for ours, eager in zip(found, slopes(*map(tf.constant, client)), strict=True):
            np.testing.assert_allclose(ours, eager, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_it_follows_the_setting_of_tensorflow(is_enabled, monkeypatch):
    monkeypatch.setattr(running._port, "IsMklEnabled", lambda: is_enabled)
    monkeypatch.setattr(running.onednn_convolutions, "_verdicts", {})
    private.use_onednn_kernel(node := tf.compat.v1.NodeDef(op="Conv2D"))
    assert (node.op != "Conv2D") == is_enabled
