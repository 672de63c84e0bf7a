"""`model_from_functional`, and the models' functions that are `tf.function`s."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.learning import metrics, models

SPEC = (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1]))
BATCH = (np.ones((3, 2), np.float32), np.ones((3, 1), np.float32))


def linear():
    return models.FunctionalModel(
        initial_weights=((np.ones((2, 1), np.float32),), (np.float32(1),)),
        predict_on_batch_fn=lambda w, x, training=True: x @ w[0][0] + w[1][0],
        loss_fn=lambda output, label, sample_weight=None: tf.reduce_mean((output - label) ** 2),
        input_spec=SPEC,
    )


def with_variables():
    constructors = [keras.metrics.MeanAbsoluteError, metrics.NumExamplesCounter]
    return models.model_from_functional(linear(), constructors)


def test_its_metrics_add_up_and_reset():
    model = with_variables()
    assert float(model.forward_pass(BATCH).loss) == 4
    assert int(model.forward_pass({"x": BATCH[0], "y": 4 * BATCH[1]}).num_examples) == 3
    report = tf.nest.map_structure(float, model.report_local_unfinalized_metrics())
    assert report == {"loss": [15, 6], "mean_absolute_error": [9, 6], "num_examples": [6]}
    model.reset_metrics()
    assert [float(variable) for variable in model.local_variables] == [0] * 5


def test_it_trains_as_in_tff():
    optimizer = tff.learning.optimizers.build_sgdm(0.1)
    process = tff.learning.algorithms.build_weighted_fed_avg(with_variables, optimizer)
    data = tf.data.Dataset.from_tensor_slices(BATCH).batch(2)
    state, measured = process.next(process.initialize(), [data])
    weights = process.get_model_weights(state)
    np.testing.assert_allclose(weights.trainable[0], [[0.36], [0.36]], rtol=1e-5)
    assert weights.non_trainable == (1,)
    expected = {"loss": 3.1466668, "mean_absolute_error": 1.7333332, "num_examples": 3}
    assert measured["client_work"]["train"] == pytest.approx(expected)


def test_bad_arguments():
    with pytest.raises(TypeError, match="functional_model: expected"):
        models.model_from_functional(keras.Sequential())
    with pytest.raises(TypeError, match="metric_constructors: expected a list"):
        models.model_from_functional(linear(), keras.metrics.Accuracy)


def test_predictions_and_metrics_can_be_traced():
    dense = keras.layers.Dense(1, kernel_initializer="ones", bias_initializer="ones")
    wrapped = models.from_keras_model(keras.Sequential([dense]), "mse", SPEC)
    for model in (wrapped, with_variables()):
        assert isinstance(model.predict_on_batch, tf.types.experimental.GenericFunction)
        traced = model.predict_on_batch.get_concrete_function(SPEC[0], training=False)
        assert traced(tf.ones([1, 2])).numpy() == 3
    model = linear()
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape), model.initial_weights)
    traced = model.predict_on_batch.get_concrete_function(specs, SPEC[0])
    assert traced(((tf.ones([2, 1]),), (tf.constant(5.0),)), tf.ones([1, 2]), True).numpy() == 7

    initialize, update, finalize = metrics.create_functional_metric_fns(
        keras.metrics.MeanAbsoluteError
    )
    arguments = (initialize.get_concrete_function()(), tf.ones([2, 1]))
    arguments += (models.BatchOutput(predictions=tf.fill([2, 1], 4.0)), None)
    state = update.get_concrete_function(*arguments)(*arguments)
    assert finalize.get_concrete_function(state)(state).numpy() == 3


def test_a_subclass_may_call_its_parents_method():
    class Doubled(models.FunctionalModel):
        def predict_on_batch(self, model_weights, x, training=True):
            return 2 * super().predict_on_batch(model_weights, x, training)

    model = Doubled(
        initial_weights=((), ()),
        predict_on_batch_fn=lambda w, x, training: x,
        loss_fn=None,
        input_spec=SPEC,
    )
    assert [model.predict_on_batch((), 3) for _ in range(2)] == [6, 6]


def test_weights_from_a_struct():
    struct = tff.structure.Struct
    result = struct.named(trainable=struct.unnamed(1, 2), non_trainable=struct.named(a=3))
    assert models.ModelWeights.from_tff_result(result) == ([1, 2], [3])
    with pytest.raises(TypeError, match="struct: expected an instance of Struct"):
        models.ModelWeights.from_tff_result({"trainable": [], "non_trainable": []})
