"""Keras metrics give what they give in Keras, in the algorithms and as pure functions."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops

from fedcore import learning
from learning.fitting import ROUTES, Training, assert_like_fit, by_fedcore
from learning.reference import MSE, clients, floats, run, stack

DATA = clients(floats(4), floats(2))
LABELS = np.float32([[1, 0], [0, 1], [1, 0], [0, 1]])
SCORES = np.float32([[0.8, 0.2], [0.6, 0.4], [0.3, 0.7], [0.1, 0.9]])


def network():
    return stack(layers.Dense(2))


class Sums(keras.Metric):
    """Its result is `shape(variables)`. The second variable is a copy of the first."""

    def __init__(self, shape):
        super().__init__(name="sums")
        self.shape = shape
        self.parts = [self.add_variable((), "ones") for _ in range(2)]

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.parts[0].assign_add(ops.sum(y_true))
        self.parts[1].assign(self.parts[0])

    def result(self):
        return self.shape(self.parts)


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_result_that_holds_variables(route):
    def made():
        return [Sums(lambda parts: {"first": parts[0], "all": parts, "pair": (parts[1], 2.0)})]

    found = by_fedcore(Training(network, DATA, MSE, metrics=made), route)[2]
    total = pytest.approx(sum(float(np.sum(y)) for dataset in DATA for _, y in dataset), 1e-5)
    assert found == [{"first": total, "all": [total, total], "pair": (total, 2)}]


class Branching(metrics.Metric):
    def __init__(self):
        super().__init__(name="branching")
        self.total = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.add(tf.reduce_sum(y_true))

    def add(self, value):
        tf.cond(value > 0, lambda: self.total.assign_add(value), lambda: self.total.assign_add(1.0))

    def result(self):
        return self.total


class Traced(Branching):
    @tf.function
    def add(self, value):
        self.total.assign_add(value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Branching, Traced])
def test_a_metric_that_needs_real_variables_gets_them_or_is_refused(kind):
    assert_like_fit(Training(network, DATA, MSE, metrics=lambda: [kind()]))
    initialize, update, _ = learning.metrics.create_functional_metric_fns(kind)
    with pytest.raises(ValueError, match="The metric branching uses its variables inside"):
        tf.function(update)(initialize(), LABELS, learning.models.BatchOutput(None, SCORES))


def test_a_metric_that_the_model_feeds_is_reported_if_it_is_listed():
    class Watching(layers.Dense):
        def __init__(self):
            super().__init__(2)
            self.seen = metrics.Mean("seen")

        def call(self, x):
            self.seen.update_state(x)
            return super().call(x)

    def model_fn(listed=True):
        layer = Watching()
        chosen = [layer.seen] if listed else []
        return learning.models.from_keras_model(
            stack(layer), MSE, DATA[0].element_spec, metrics=chosen
        )

    found = run(learning.algorithms.build_fed_sgd(model_fn), DATA, rounds=1)[1]["seen"]
    assert found == pytest.approx(np.concatenate([x for d in DATA for x, _ in d]).mean(), 1e-4)
    with pytest.warns(UserWarning, match=r"own metrics \['seen'\] are reported only if"):
        model_fn(listed=False)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_pure_functions_of_metrics_that_size_themselves_take_sample_weights(wrap):
    makers = {"z": metrics.F1Score, "a": metrics.R2Score, "m": metrics.MeanAbsoluteError}
    initialize, update, finalize = learning.metrics.create_functional_metric_fns(makers)
    output, weights = learning.models.BatchOutput(None, SCORES), np.float32([1, 3, 0, 2])

    def compute():
        state = update(initialize(), LABELS, output, weights)
        return finalize(update(dict(reversed(state.items())), LABELS, output))

    found = wrap(compute)()
    for name, make in makers.items():
        metric = make()
        metric.update_state(LABELS, SCORES, weights)
        metric.update_state(LABELS, SCORES)
        np.testing.assert_allclose(found[name], metric.result(), 1e-5)


def test_a_functional_model_with_metrics_that_size_themselves():
    data = [tf.data.Dataset.from_tensor_slices((SCORES, LABELS)).batch(3)] * 2
    makers = {"f1": metrics.F1Score, "r2": metrics.R2Score}
    model = learning.models.FunctionalModel(
        initial_weights=([np.float32(1)], []),
        predict_on_batch_fn=lambda weights, x, training: weights[0][0] * x,
        loss_fn=lambda output, label, sample_weight: MSE(label, output),
        metrics_fns=learning.metrics.create_functional_metric_fns(makers),
        input_spec=data[0].element_spec,
    )
    found = run(learning.algorithms.build_fed_sgd(model), data, rounds=1)[1]
    for name, make in makers.items():
        np.testing.assert_allclose(found[name], make()(LABELS, SCORES), 1e-5, 1e-6)
