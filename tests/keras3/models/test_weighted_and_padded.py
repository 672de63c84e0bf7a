"""Batches with sample weights, and with padding, against Keras's own `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from learning import fitting

RNG = np.random.default_rng(0)
X, Y, W = np.float32(RNG.normal(size=(7, 3))), RNG.integers(0, 3, 7), np.float32(RNG.random(7) * 3)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
Accuracy = keras.metrics.SparseCategoricalAccuracy


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight)


def network(kind=keras.Sequential):
    start = keras.initializers.RandomNormal(0, 1, seed=2)
    return kind([keras.Input((3,)), keras.layers.Dense(3, kernel_initializer=start)])


def one_round(model_fn, dataset):
    sgd = tff.learning.optimizers.build_sgdm(0.1)
    process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)
    state, metrics = process.next(process.initialize(), [dataset])
    return state.global_model_weights.trainable, metrics["client_work"]["train"]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["pure", "variables", "own loss", "functional"])
def test_sample_weights_count_as_in_fit(route):
    kind = OwnLoss if route == "own loss" else keras.Sequential
    dataset = tf.data.Dataset.from_tensor_slices((X, Y, W)).batch(3)
    oracle, metrics = (
        network(kind),
        {"metrics": [Accuracy("a")], "weighted_metrics": [Accuracy("a")]},
    )
    oracle.compile(keras.optimizers.SGD(0.1), LOSS, run_eagerly=True, **metrics)
    history = oracle.fit(dataset, shuffle=False, verbose=0).history
    assert history["a"] != history["weighted_a"]
    if route == "variables":
        dataset = dataset.map(lambda x, y, w: {"sample_weight": w, "x": x, "y": y})

    def model_fn():
        metrics = {"metrics": [Accuracy("a")], "weighted_metrics": [Accuracy("a")]}
        made = tff.learning.models.from_keras_model(network(kind), LOSS, spec, **metrics)
        return fitting.Wrapped(made) if route == "variables" else made

    spec, names = dataset.element_spec, ["a", "weighted_a", "loss"]
    if route == "functional":
        functional = tff.learning.models.functional_model_from_keras
        model_fn, names = (
            functional(network(), LOSS, spec, {"weighted_a": Accuracy}),
            ["weighted_a"],
        )
    weights, found = one_round(model_fn, dataset)
    for ours, theirs in zip(weights, oracle.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert [found[name] for name in names] == pytest.approx([history[name][0] for name in names])


def test_weights_that_do_not_fit_are_named():
    spec = tf.TensorSpec([4, 3]), tf.TensorSpec([4], tf.int32), tf.TensorSpec([5])
    with pytest.raises(ValueError, match=r"weighted by float32\[5\]"):
        tff.learning.models.from_keras_model(network(), LOSS, spec)
    with pytest.raises(ValueError, match=r"input_spec: expected \(x, y\), \(x, y, sample_weight"):
        tff.learning.models.from_keras_model(network(), LOSS, (*spec, spec[0]))


def tagger(passes_mask):
    keras.utils.set_random_seed(0)
    recurrent = keras.layers.GRU(3, return_sequences=True, name="reader")
    recurrent.supports_masking = passes_mask
    layers = [keras.layers.Embedding(5, 2, mask_zero=True), recurrent]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    tf.random.set_seed(None)
    spec = (tf.TensorSpec([None, None], tf.int32),) * 2
    return tff.learning.models.from_keras_model(model, LOSS, spec)


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
def test_a_dropped_padding_mask_is_warned_of_and_the_remedy_works():
    with pytest.warns(UserWarning, match=r"\['reader'\] do not pass a padding mask on"):
        dropping = tagger(False)
    passing = tagger(True)
    short, padded = (np.int32([row, row]) for row in ([[1, 2]], [[1, 2, 0, 0]]))

    def loss(model, batch):
        return float(model.forward_pass(tuple(batch), training=False).loss)

    assert loss(dropping, padded) != pytest.approx(loss(dropping, short))
    assert loss(passing, padded) == pytest.approx(loss(passing, short))
