"""Saved models, against NumPy and against the models that they were saved from."""

import collections
import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.program import saved_models

models = tff.learning.models
FIXTURES = pathlib.Path(__file__).with_name("fixtures")
SPEC = collections.OrderedDict(y=tf.TensorSpec([None, 1]), x=tf.TensorSpec([None, 2]))
KERNEL = np.float32([[1], [-2]])
X, Y = np.float32([[1, 2], [3, 1], [0, 1]]), np.float32([[1], [2], [0]])
ERRORS = X @ KERNEL - Y


def network():
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(KERNEL))
    return keras.Sequential([keras.Input((2,)), dense])


def variable_model():
    """What fixtures/variable_v1 holds."""
    return models.from_keras_model(network(), "mse", SPEC)


def functional_model():
    """What fixtures/functional_v1 holds."""
    return models.functional_model_from_keras(
        network(),
        keras.losses.MeanSquaredError(),
        SPEC,
        lambda: collections.OrderedDict(loss=keras.metrics.MeanSquaredError()),
    )


def check_training(model_fn):
    """Two clients take one step each from the same weights, and share no metric's state."""
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, tff.learning.optimizers.build_sgdm(0.1)
    )
    cohort = [[{"x": X[:2], "y": Y[:2]}], [{"x": X[2:], "y": Y[2:]}]]
    state, metrics = process.next(process.initialize(), cohort)
    kernel, _ = process.get_model_weights(state).trainable
    np.testing.assert_allclose(kernel, KERNEL - 0.1 * 2 * X.T @ ERRORS / 3, rtol=1e-5)
    assert metrics["client_work"]["train"]["loss"] == pytest.approx(np.mean(ERRORS**2))


def test_a_variable_model_keeps_its_variables_methods_and_order(tmp_path):
    model = variable_model()
    model.forward_pass({"x": X, "y": Y})
    model.trainable_variables[1].assign([5.0])
    (tmp_path / "notes.txt").touch()
    models.save(model, tmp_path)
    loaded = models.load(tmp_path)
    assert list(loaded.input_spec.items()) == list(SPEC.items())
    output = loaded.forward_pass({"x": X, "y": Y}, training=False)
    assert float(output.loss) == pytest.approx(np.mean((ERRORS + 5) ** 2))
    assert output.num_examples == 3
    metrics, finalizers = loaded.report_local_unfinalized_metrics(), loaded.metric_finalizers()
    assert list(metrics) == list(finalizers) == ["loss", "num_examples", "num_batches"]
    assert finalizers["num_examples"](metrics["num_examples"]) == 6
    loaded.reset_metrics()
    assert not any(variable.numpy() for variable in loaded.local_variables)
    loaded.trainable_variables[1].assign([1.0])
    np.testing.assert_allclose(loaded.predict_on_batch(X), X @ KERNEL + 1)
    served = tf.saved_model.load(str(tmp_path))
    predictions = served.signatures["serving_default"](args_0=X)["output_0"]
    np.testing.assert_allclose(predictions, X @ KERNEL + 5)
    assert (tmp_path / "notes.txt").exists()
    with pytest.raises(TypeError, match="batch_input: expected the fields y, x"):
        loaded.forward_pass({"x": X})
    with pytest.raises(TypeError, match="batch_input, field x: expected TensorSpec"):
        loaded.forward_pass({"x": Y, "y": Y})


def test_a_functional_model_keeps_its_weights_loss_and_metrics(tmp_path):
    models.save_functional_model(functional_model(), tmp_path)
    loaded = models.load_functional_model(tmp_path)
    (kernel, bias), fixed = loaded.initial_weights
    assert (kernel.tolist(), bias.tolist(), fixed) == (KERNEL.tolist(), [0], ())
    output = loaded.predict_on_batch(((kernel * 2, bias), ()), X, training=False)
    np.testing.assert_allclose(output, X @ KERNEL * 2)
    weighted = loaded.loss(X @ KERNEL, Y, sample_weight=[3.0, 0.0, 0.0])
    assert float(weighted) == pytest.approx(ERRORS[0, 0] ** 2)
    state = loaded.update_metrics_state(
        loaded.initialize_metrics_state(), Y, models.BatchOutput(0.0, X @ KERNEL, 3)
    )
    assert float(loaded.finalize_metrics(state)["loss"]) == pytest.approx(np.mean(ERRORS**2))


def test_models_of_the_first_format_train():
    check_training(lambda: models.load(FIXTURES / "variable_v1"))
    check_training(models.load_functional_model(FIXTURES / "functional_v1"))


def test_errors(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="model: expected an instance of VariableModel"):
        models.save(network(), tmp_path)
    with pytest.raises(TypeError, match="functional_model: expected an instance of Functional"):
        models.save_functional_model(network(), tmp_path)
    with pytest.raises(ValueError, match="path: expected"):
        models.load("")
    with pytest.raises(OSError, match=r"does not exist"):
        models.load(tmp_path)
    with pytest.raises(ValueError, match="found a fedcore-functional-model"):
        models.load(FIXTURES / "functional_v1")
    tf.saved_model.save(tf.Module(), str(tmp_path))
    with pytest.raises(ValueError, match=r"found a SavedModel that another program wrote"):
        models.load(tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(saved_models, "VERSION", 2)
        saved_models.write(tmp_path, tf.Module(), "fedcore-variable-model", {}, {})
    with pytest.raises(ValueError, match=r"found format version 2. A newer fedcore"):
        models.load(tmp_path)
