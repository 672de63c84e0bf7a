"""Rates by round, each client's metrics, and averaged batch statistics."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from learning import linear

algorithms, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm
ROWS = linear.clients(4, 4)
DATA = linear.datasets(ROWS)


def halving(round_number):
    return 0.1 / 2 ** tf.cast(round_number, tf.float32)


@pytest.mark.parametrize(
    ("build", "strength"),
    [
        (
            lambda **k: algorithms.build_unweighted_fed_avg(
                linear.model_fn, keras.optimizers.SGD, **k
            ),
            0,
        ),
        (
            lambda **k: algorithms.build_unweighted_fed_prox(
                linear.functional(), 2.0, sgd(9.0), **k
            ),
            2,
        ),
        (lambda **k: algorithms.build_unweighted_mime_lite(linear.model_fn, sgd(9.0), **k), 0),
    ],
    ids=["keras optimizer", "functional FedProx", "Mime Lite"],
)
def test_the_clients_rate_follows_the_round(build, strength):
    process, expected = build(client_learning_rate_fn=halving), np.zeros((3, 1))
    state = process.initialize()
    for rate in (0.1, 0.05, 0.025):
        state = process.next(state, DATA).state
        ends = [
            linear.descend(expected, c, rate, lambda w, x=expected: strength * (w - x))
            for c in ROWS
        ]
        expected = np.mean([weights for weights, _ in ends], 0)
    np.testing.assert_allclose(linear.weights_of(process, state), expected, atol=1e-6)


def test_fed_recon_takes_a_rate_by_round():
    def model_fn():
        model = linear.network()
        return tff.learning.models.ReconstructionModel.from_keras_model_and_layers(
            model, global_layers=model.layers, local_layers=[], input_spec=linear.SPEC
        )

    process = algorithms.build_fed_recon(
        model_fn, loss_fn=keras.losses.MeanSquaredError, client_learning_rate_fn=lambda n: 0.03
    )
    state = process.next(process.initialize(), DATA[:1]).state
    expected, _ = linear.descend(np.zeros((3, 1)), [part[2:] for part in ROWS[0]], 0.03)
    np.testing.assert_allclose(linear.weights_of(process, state), expected, atol=1e-6)


def test_an_optimizer_without_a_rate_to_set_is_refused():
    by_step = tff.learning.optimizers.schedule_learning_rate(sgd(), halving)
    with pytest.raises(ValueError, match="client_optimizer_fn: expected one with a learning_rate"):
        algorithms.build_weighted_fed_avg(linear.model_fn, by_step, client_learning_rate_fn=halving)


def test_each_clients_metrics_are_columns():
    def model_fn():
        metrics = [keras.metrics.MeanAbsoluteError("mae"), keras.metrics.Precision([0.2, 0.7])]
        model = keras.Sequential([linear.network(), keras.layers.Activation("sigmoid")])
        return tff.learning.models.from_keras_model(model, "mse", linear.SPEC, metrics=metrics)

    evaluate, rows = algorithms.build_per_client_eval(model_fn), linear.clients(3, 6, 1)
    weights = tff.learning.models.ModelWeights([np.ones((3, 1), np.float32)], [])
    found = evaluate(weights, linear.datasets(rows))
    errors = [1 / (1 + np.exp(-x.sum(1, keepdims=True))) - y for x, y in rows]
    np.testing.assert_allclose(found["loss"], [np.mean(e**2) for e in errors], rtol=1e-5)
    np.testing.assert_allclose(found["mae"], [np.mean(abs(e)) for e in errors], rtol=1e-5)
    assert found["num_examples"].tolist() == [3, 6, 1]
    assert found["precision"].shape == (3, 2)
    assert evaluate(weights, [])["precision"].shape == (0, 2)
