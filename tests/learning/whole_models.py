"""Tests of what `fit` trains, written for `tf.keras`, so that they run with either Keras."""

import functools
import importlib.metadata

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.learning import algorithms, models, templates

keras = tf.keras
layers, losses = keras.layers, keras.losses
IS_KERAS_2 = keras.Model.__module__.startswith("tf_keras")
IS_KERAS_3_12 = not IS_KERAS_2 and importlib.metadata.version("keras").startswith("3.12.")
sgd = tff.learning.optimizers.build_sgdm
RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(size=(6, 3))), np.float32(RNG.normal(size=(6, 2)))
CLASSES = np.int32([0, 1, 1, 0, 1, 0])


def batched(*columns):
    return tf.data.Dataset.from_tensor_slices(columns).batch(4)


DATA = batched(X, Y)


def dense(units=2, start=0.3, **options):
    first = keras.initializers.Constant(start * np.cos(np.arange(3 * units)).reshape(3, units))
    return layers.Dense(units, kernel_initializer=first, **options)


def network(*before, kind=keras.Model, **options):
    y = x = keras.Input((3,), dtype=options.get("dtype"))
    for layer in (*before, dense(**options)):
        y = layer(y)
    return kind(x, y)


def fitted(make, loss, data=DATA, metrics=None):
    """The trainable weights after an epoch, and its history."""
    model = make()
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=metrics, run_eagerly=not IS_KERAS_2)
    history = model.fit(data, shuffle=False, verbose=0).history
    return [weight.numpy() for weight in model.trainable_weights], history


def trained(process, data=DATA):
    state, metrics = process.next(process.initialize(), [data, data])
    return list(process.get_model_weights(state).trainable), metrics["client_work"]["train"]


def recon(make, loss, spec, **options):
    def model_fn():
        net = make()
        return models.ReconstructionModel.from_keras_model_and_layers(
            net, global_layers=net.layers, local_layers=[], input_spec=spec
        )

    split = models.ReconstructionModel.simple_dataset_split_fn
    return algorithms.build_fed_recon(
        model_fn, loss_fn=lambda: loss, dataset_split_fn=split, **options
    )


def process_of(route, make, loss, data=DATA, metrics=None):
    """Every route takes the steps of `fit` in its first round."""
    spec = data.element_spec
    if route == "FedRecon":
        return recon(make, loss, spec, metrics_fn=lambda: metrics or [])
    if route in ("functional", "variables"):
        named = {name: name for name in metrics or ()}
        model = models.functional_model_from_keras(make, loss, spec, named)
        again = route == "variables" and (lambda: models.model_from_functional(model, metrics))
        return algorithms.build_weighted_fed_avg(again or model, sgd(0.1))

    def model_fn():
        return models.from_keras_model(make(), loss, spec, metrics=metrics)

    if route == "Mime Lite":
        return algorithms.build_weighted_mime_lite(model_fn, sgd(0.1))
    return algorithms.build_weighted_fed_avg(model_fn, sgd(0.1))


def assert_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def assert_like_fit(route, make, loss, data=DATA, metrics=None):
    weights, history = fitted(make, loss, data, metrics)
    found, measured = trained(process_of(route, make, loss, data, metrics), data)
    assert_close(found, weights)
    for name in metrics or ():
        assert_close(measured[name], history[name])
    return measured, history


# The route "variables" wraps the model of "functional", so few tests need both.
ROUTES = ["keras", "functional", "FedRecon"]
MSE = losses.MeanSquaredError()


def restrained():
    limit = keras.constraints.MaxNorm(0.2)
    penalties = {"kernel_regularizer": keras.regularizers.L2(0.5), "activity_regularizer": "l1"}
    return network(kernel_constraint=limit, bias_constraint="non_neg", **penalties)


class Doubling(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        own = tf.reduce_mean(tf.cast(x[:, :1], y_pred.dtype) * y_pred)
        return 2 * super().compute_loss(x, y, y_pred, sample_weight) + own


@functools.cache
def fitted_weights(make):
    return fitted(make, MSE)[0]


@pytest.mark.parametrize("route", ["keras", "variables", "FedRecon", "Mime Lite"])
def test_constraints_and_regularisers(route):
    assert_close(trained(process_of(route, restrained, MSE))[0], fitted_weights(restrained))


def test_compute_loss():
    assert_like_fit("variables", lambda: network(kind=Doubling, kernel_regularizer="l2"), MSE)


@pytest.mark.slow
def test_saved_models_keep_constraints_and_regularisers(tmp_path):
    expected, spec = fitted_weights(restrained), DATA.element_spec
    models.save(models.from_keras_model(restrained(), MSE, spec), tmp_path / "a")
    model = models.functional_model_from_keras(restrained, MSE, spec)
    models.save_functional_model(model, tmp_path / "b")
    for loaded in (
        lambda: models.load(tmp_path / "a"),
        models.load_functional_model(tmp_path / "b"),
    ):
        assert_close(trained(algorithms.build_weighted_fed_avg(loaded, sgd(0.1)))[0], expected)


def test_a_functional_models_loss_in_a_loop_of_ones_own():
    net = network(kernel_regularizer=keras.regularizers.L2(0.5))
    model = models.functional_model_from_keras(net, MSE, DATA.element_spec)
    weights = tf.nest.map_structure(lambda x: tf.constant(2 * x), model.initial_weights)
    output, kernel = model.predict_on_batch(weights, X), weights[0][0].numpy()
    assert_close(model.loss(output, Y), np.mean((X @ kernel - Y) ** 2) + np.sum(kernel**2) / 2)
    with pytest.raises(ValueError, match="output: expected what predict_on_batch returned"):
        model.loss(output + 1, Y)


def test_constraints_hold_at_the_server():
    def model_fn():
        return models.from_keras_model(restrained(), MSE, DATA.element_spec)

    first = tff.tensorflow.computation(lambda: models.ModelWeights.from_model(model_fn()))
    kind, leap = first.type_signature.result, tff.learning.optimizers.build_adam(5.0)
    uniform = tff.learning.ClientWeighting.UNIFORM
    by_hand = templates.compose_learning_process(
        first,
        templates.build_broadcast_process(kind),
        templates.build_model_delta_client_work(model_fn, sgd(0.1), uniform),
        tff.aggregators.MeanFactory().create(kind.trainable, tff.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(leap, kind),
    )
    for process in (algorithms.build_fed_sgd(model_fn, leap), by_hand):
        kernel, bias = trained(process)[0]
        assert_close(np.linalg.norm(kernel, axis=0), np.float32([0.2, 0.2]))
        assert bias.min() >= 0


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_normalization_uses_the_states_statistics(route):
    def make(rows=X[:2]):
        scale = layers.Normalization()
        scale.adapt(rows)
        return network(scale)

    process, wanted = process_of(route, make, MSE), make(3 * X + 1)
    state = process.initialize()
    values = tf.nest.flatten(models.ModelWeights.from_model(wanted).convert_variables_to_arrays())
    weights = tf.nest.pack_sequence_as(process.get_model_weights(state), values)
    state = process.next(process.set_model_weights(state, weights), [DATA]).state
    assert_close(list(state.global_model_weights.trainable), fitted(lambda: wanted, MSE)[0])


def forked():
    x = keras.Input((3,))
    return keras.Model(x, [dense(name="a")(x), dense(start=-0.2, name="b")(x)])


class Cubic(losses.Loss):
    def call(self, labels, predictions):
        return tf.reduce_mean(tf.abs(tf.subtract(labels, predictions)) ** 3, -1)


class OfBoth(losses.Loss):
    def call(self, labels, predictions):
        return tf.reduce_mean(
            (labels[0] - predictions[0]) ** 2 + (labels[1] - predictions[1]) ** 2, -1
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "loss"), [("functional", MSE), ("FedRecon", MSE), ("keras", Cubic())]
)
def test_a_lone_loss_goes_to_each_output(route, loss):
    assert_like_fit(route, forked, loss, batched(X, (Y, -Y)))


def test_a_loss_that_takes_the_outputs_apart_gets_them_all():
    data = batched(X, (Y, -Y))
    found = trained(process_of("keras", forked, OfBoth(), data), data)[0]
    assert_close(found, fitted(forked, MSE, data)[0])


@pytest.mark.slow
@pytest.mark.parametrize("route", ["keras", "variables", "FedRecon"])
def test_a_loss_for_each_example(route):
    measured, history = assert_like_fit(route, network, losses.MeanSquaredError(reduction="none"))
    # Keras 2 weighs such a batch by the square of its size.
    if route != "FedRecon" and not IS_KERAS_2:
        assert_close(measured["loss"], history["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "units", "loss", "labels"),
    [
        ("functional", 2, losses.CategoricalCrossentropy(), np.eye(2, dtype=np.float32)[CLASSES]),
        ("keras", 2, losses.SparseCategoricalCrossentropy(), np.float32(CLASSES)),
        ("keras", 2, MSE, np.eye(2, dtype=np.int32)[CLASSES]),
        ("FedRecon", 1, losses.BinaryCrossentropy(), np.float32(CLASSES)),
    ],
)
def test_metrics_by_name_and_batches_of_unknown_rank(route, units, loss, labels):
    def make():
        return network(units=units, activation="softmax" if units > 1 else "sigmoid")

    def forget_shapes(*batch):
        return tuple(tf.numpy_function(np.copy, [part], part.dtype) for part in batch)

    data = batched(X, labels)
    are_classes = labels.ndim < units
    names = ["accuracy"] if are_classes else ["accuracy", "mae"]
    if are_classes and not IS_KERAS_2:
        names.append("sparse_categorical_accuracy")
    weights, history = fitted(make, loss, data, names)
    for given in (data, data.map(forget_shapes)):
        found, measured = trained(process_of(route, make, loss, given, names), given)
        assert_close(found, weights)
        for name in names:
            assert_close(measured[name], history[name])


def test_a_function_is_a_metric_and_an_unknown_name_is_refused():
    def gap(labels, predictions):
        return tf.reduce_max(predictions - labels, -1)

    found = trained(process_of("keras", network, MSE, metrics=[gap]))[1]
    assert_close(found["gap"], fitted(network, MSE, metrics=[gap])[1]["gap"])
    with pytest.raises(ValueError, match=r"metrics.*one of Keras's metrics, found 'acuracy'"):
        process_of("keras", network, MSE, metrics=["acuracy"])


class Shifting(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = dense()

    def call(self, inputs):
        return self.head(inputs["x"] if inputs["shift"] is None else inputs["x"] + inputs["shift"])


@pytest.mark.skipif(IS_KERAS_3_12, reason="it cannot call such a model")
@pytest.mark.parametrize("route", ["keras", "functional"])
def test_an_input_of_none(route):
    data = DATA.map(lambda x, y: ({"x": x, "shift": None}, y, None))
    found = trained(process_of(route, Shifting, MSE, data), data)[0]
    assert_close(found, fitted_weights(network))


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_compute_loss_in_float64(route):
    def make():
        return network(kind=Doubling, dtype="float64", kernel_regularizer="l2")

    keras.backend.set_floatx("float64")
    try:
        data = batched(np.float64(X), np.float64(Y))
        assert_like_fit(route, make, losses.MeanSquaredError(), data)
    finally:
        keras.backend.set_floatx("float32")


@pytest.mark.parametrize("route", ROUTES)
def test_a_saturated_sigmoid_with_flat_labels(route):
    def make():
        return network(units=1, start=200.0, activation="sigmoid")

    data = batched(X, np.float32(CLASSES))
    loss = losses.BinaryCrossentropy()
    expected = fitted(make, loss, data)[0]
    assert_close(trained(process_of(route, make, loss, data), data)[0], expected)
    assert not np.allclose(expected[0], make().get_weights()[0], 0, 1e-3)


@pytest.mark.parametrize("route", ["keras", "functional"])
def test_padding_counts_in_no_loss_and_no_metric(route):
    def make():
        table = layers.Embedding(4, 3, keras.initializers.Constant(X[:4]), mask_zero=True)
        return keras.Sequential(
            [keras.Input((3,), dtype="int32"), table, dense(activation="softmax")]
        )

    tokens = np.int32([[1, 2, 0], [3, 0, 0], [2, 2, 1]] * 2)
    loss = losses.SparseCategoricalCrossentropy()
    assert_like_fit(route, make, loss, batched(tokens, tokens % 2), ["accuracy"])


@pytest.mark.parametrize("method", ["train_step", "test_step", "compute_metrics"])
def test_methods_that_are_not_called_are_refused(method):
    kind = type("Custom", (keras.Model,), {method: lambda self, *data: {}})
    for route in ROUTES:
        with pytest.raises(ValueError, match=f"a Custom with its own {method}"):
            process_of(route, lambda: network(kind=kind), MSE)


@pytest.mark.skipif(IS_KERAS_2, reason="Keras 2 has no optional inputs")
@pytest.mark.parametrize("absent", [{"shift": None}, {}])
def test_an_optional_input(absent):
    class Shift(layers.Layer):
        def call(self, x, shift=None):
            return x if shift is None else x + shift

    def make():
        inputs = {key: keras.Input((3,), name=key, optional=key != "x") for key in ("x", "shift")}
        return keras.Model(inputs, dense()(Shift(name="sum")(inputs["x"], inputs["shift"])))

    data = DATA.map(lambda x, y: ({"x": x, **absent}, y))
    assert_close(trained(process_of("keras", make, MSE, data), data)[0], fitted_weights(network))
