"""Keras 2 models train as under `fit`, and each client starts afresh."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from keras2 import recorded
from keras2.fitting import assert_close, fitted, pairs, sgd, trained
from keras2.recorded import dense, wave

layers, models = tf.keras.layers, tff.learning.models


def stack(*hidden):
    return tf.keras.Sequential([*hidden, dense(3, activation="softmax")])


def with_added_losses():
    inputs = tf.keras.Input((4,))
    hidden = dense(3, activity_regularizer="l1")(inputs)
    model = tf.keras.Model(inputs, dense(3, activation="softmax")(hidden))
    model.add_loss(0.3 * tf.reduce_mean(hidden))
    return model


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight("calls", (2,), initializer="ones", trainable=False)

    def call(self, inputs):
        self.calls.scatter_nd_add([[0]], [1.0])
        return inputs * self.calls[0]


class Traced(layers.Dense):
    @tf.function
    def call(self, inputs):
        return super().call(inputs)


class OwnLoss(tf.keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight)


def recurrent(kind, **options):
    return kind(2, kernel_initializer=wave, recurrent_initializer=wave, **options)


MODELS = {
    "added losses": with_added_losses,
    "batch statistics": recorded.normalised,
    "convolution": lambda: stack(
        layers.Reshape((2, 2, 1)),
        layers.Conv2D(2, 2, padding="same", kernel_initializer=wave),
        layers.GroupNormalization(1),
        layers.MaxPool2D(),
        layers.Flatten(),
    ),
    "both directions": lambda: stack(
        layers.Reshape((2, 2)),
        layers.Bidirectional(recurrent(layers.LSTM, return_sequences=True)),
        recurrent(layers.GRU, go_backwards=True),
    ),
    "simple cell": lambda: stack(layers.Reshape((2, 2)), recurrent(layers.SimpleRNN)),
    "fixed statistics": lambda: stack(layers.Normalization(mean=1.0, variance=4.0)),
    "scattering": lambda: stack(Counting()),
    "inner function": lambda: stack(Traced(3, kernel_initializer=wave)),
    "own loss": lambda: OwnLoss([dense(3, activation="softmax", bias_regularizer="l2")]),
}


@pytest.mark.parametrize("name", MODELS)
def test_like_fit(name):
    make, data = MODELS[name], pairs()
    found = trained(recorded.wrapped(tff, make, [data]), [data] * 3)
    assert_close(found, fitted(make, data, tf.keras.optimizers.SGD(0.2)))


def test_ordinary_models_need_no_variables_at_clients():
    for make in (recorded.classifier, recorded.normalised, lambda: stack(layers.Dropout(0.5))):
        assert recorded.wrapped(tff, make, [pairs()])().network.impurity is None


def test_mixed_precision():
    def make():
        tf.keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            return tf.keras.Sequential([dense(3), layers.Softmax(dtype="float32")])
        finally:
            tf.keras.mixed_precision.set_global_policy("float32")

    expected = fitted(make, pairs(), tf.keras.optimizers.SGD(0.2))
    for optimizer in (None, tf.keras.optimizers.SGD(0.2)):
        found = trained(recorded.wrapped(tff, make, [pairs()]), [pairs()], optimizer)
        assert_close(found, expected, 2e-3)


def test_a_cloned_stateful_model_starts_each_client_from_zeros():
    original, data = recorded.text_model("GRU", stateful=True), recorded.texts()[0]

    def clone():
        return tf.keras.models.clone_model(original)

    found = trained(recorded.wrapped(tff, clone, [data], from_logits=True), [data] * 3)
    assert_close(found, fitted(clone, data, tf.keras.optimizers.SGD(0.2), from_logits=True))


def test_a_masked_recurrent_layer():
    def make():
        embedding = layers.Embedding(6, 3, wave, mask_zero=True)
        return stack(embedding, layers.Bidirectional(recurrent(layers.GRU)))

    data = recorded.texts()[0].map(lambda x, y: (x, y[:, 0] % 3))
    found = trained(recorded.wrapped(tff, make, [data]), [data] * 2)
    assert_close(found, fitted(make, data, tf.keras.optimizers.SGD(0.2)))


def test_averaged_batch_statistics():
    reference = recorded.normalised()
    reference.compile(tf.keras.optimizers.SGD(0.2), "sparse_categorical_crossentropy")
    reference.fit(pairs(), verbose=0)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        recorded.wrapped(tff, recorded.normalised, [pairs()]),
        sgd(0.2),
    )
    state = process.next(process.initialize(), [pairs()] * 2).state
    found = list(process.get_model_weights(state).non_trainable)
    assert_close(found, reference.non_trainable_weights)


def test_weights_go_into_a_keras_model_and_back():
    source, target = recorded.normalised(), recorded.normalised()
    source.set_weights([weight + 1 for weight in source.get_weights()])
    models.ModelWeights.from_model(source).convert_variables_to_arrays().assign_weights_to(target)
    assert_close(target.get_weights(), source.get_weights())


def functional(make, data):
    loss, metric = tf.keras.losses.SparseCategoricalCrossentropy(), tf.keras.metrics.Poisson
    return models.functional_model_from_keras(make, loss, data.element_spec, {"poisson": metric})


def test_a_functional_model_is_called_eagerly():
    model, (x, y) = functional(recorded.classifier, pairs()), next(iter(pairs()))
    doubled = tf.nest.map_structure(lambda weight: 2 * weight, model.initial_weights)
    reference = recorded.classifier()
    reference.set_weights(doubled[0])
    predictions = model.predict_on_batch(doubled, x)
    assert_close(predictions, reference(x))
    output = models.BatchOutput(None, predictions, 2)
    state = model.update_metrics_state(model.initialize_metrics_state(), y, output)
    assert_close(model.finalize_metrics(state), tf.keras.metrics.Poisson()(y, predictions))


def test_saving_and_loading(tmp_path):
    data = pairs()
    expected = fitted(recorded.classifier, data, tf.keras.optimizers.SGD(0.2))
    models.save(recorded.wrapped(tff, recorded.classifier, [data])(), tmp_path / "a")
    assert_close(trained(lambda: models.load(tmp_path / "a"), [data] * 2), expected)
    models.save_functional_model(functional(recorded.classifier, data), tmp_path / "b")
    assert_close(trained(models.load_functional_model(tmp_path / "b"), [data] * 2), expected)


def test_a_functional_model_gets_variables_again():
    model, data = functional(recorded.classifier, pairs()), pairs()
    found = trained(lambda: models.model_from_functional(model), [data] * 2)
    assert_close(found, fitted(recorded.classifier, data, tf.keras.optimizers.SGD(0.2)))


def test_a_model_made_in_a_plain_graph_gives_its_finalizers_and_spoils_no_other():
    other = functional(recorded.classifier, pairs())
    with tf.Graph().as_default():
        model_fn = recorded.wrapped(
            tff,
            lambda: recorded.text_model("GRU"),
            recorded.texts(),
            recorded.flattened_accuracy,
            True,
        )
        finalizers = model_fn().metric_finalizers()
    found = trained(other, [pairs()])
    assert_close(found, fitted(recorded.classifier, pairs(), tf.keras.optimizers.SGD(0.2)))
    assert finalizers["accuracy"]([1.0, 4.0]) == 0.25


def test_keras_3_still_trains():
    def model_fn():
        first = recorded.classifier().get_weights()
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation="softmax")])
        model.set_weights(first)
        metrics = [keras.metrics.SparseCategoricalAccuracy()]
        loss = keras.losses.SparseCategoricalCrossentropy()
        return models.from_keras_model(model, loss, pairs().element_spec, metrics=metrics)

    found = trained(model_fn, [pairs()], keras.optimizers.SGD(0.2))
    assert_close(found, fitted(recorded.classifier, pairs(), tf.keras.optimizers.SGD(0.2)))


WITHOUT_THE_VARIABLE = """
import json, types, tensorflow, tf_keras
from keras2 import recorded
import fedcore
assert tensorflow.keras.Model is not tf_keras.Model
recorded.tf = types.SimpleNamespace(**{**vars(tensorflow), "keras": tf_keras})
recorded.wave = lambda shape, dtype=None: recorded.Wave()(shape)
print(json.dumps(recorded.PROGRAMS["classifier"](fedcore)[2][1]))
"""


def test_tf_keras_imported_by_name_needs_no_variable():
    paths = [str(Path(recorded.__file__).parents[1]), str(Path(tff.__file__).parents[1])]
    settings = {**os.environ, "TF_USE_LEGACY_KERAS": "0", "PYTHONPATH": os.pathsep.join(paths)}
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_VARIABLE], env=settings)
    expected = json.loads(recorded.RESULTS.read_text())["classifier"][2][1]
    assert np.array(json.loads(printed)) == pytest.approx(expected, abs=2e-5)
