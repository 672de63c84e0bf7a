"""Mistakes are refused early, with the argument, what was expected and what was found."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import fedcore
from fedcore.learning import algorithms, metrics, models, optimizers, templates
from learning.reference import MSE, XENT, clients, fed_avg, floats, ints, model_fn, stack

X, Y = tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)
DATA = clients(floats(4), ints(3))
NET = stack(layers.Dense(3))
MODEL = model_fn(NET, DATA)
SGD = optimizers.build_sgdm()


def two_way():
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    return keras.Model({"a": a, "b": b}, [layers.Dense(3)(a), layers.Dense(3)(b)])


def named_outputs():
    x = keras.Input((4,))
    return keras.Model(x, {"z": layers.Dense(3)(x), "a": layers.Dense(3)(x)})


class Untracked(keras.Metric):
    def __init__(self):
        super().__init__()
        self.total = tf.Variable(0.0)


def wrap(spec=(X, Y), net=NET, loss=XENT, **options):
    return models.from_keras_model(net, loss, spec, **options)


MISTAKES = {
    r"field x: the model expects the shape \(None, 4\), found \(None, 5\)": (
        lambda: wrap((tf.TensorSpec([None, 5]), Y))
    ),
    r"found \(4,\)\. Batch the dataset": lambda: wrap((tf.TensorSpec([4]), Y)),
    "expects the dtype float32, found string": (
        lambda: wrap((tf.TensorSpec([None, 4], tf.string), Y))
    ),
    r"expects one tensor, found <float32\[\?,4\],": lambda: wrap(((X, X), Y)),
    r"one value for each of \['a', 'b'\], found <a=.*,c=": (
        lambda: wrap(({"a": X, "c": X}, (Y, Y)), two_way(), [XENT, XENT])
    ),
    r"field y: the model expects one value for each of .* found int32\[\?\]": (
        lambda: wrap(({"a": X, "b": X}, Y), two_way(), [XENT, XENT])
    ),
    "one for each of the outputs .*, found a list of 2": lambda: wrap(loss=[XENT, XENT]),
    r"loss cannot compare the labels float32\[\?,4\] with the model's output float32\[\?,3\]": (
        lambda: wrap((X, X))
    ),
    "The metric mean_squared_error cannot compare": (
        lambda: wrap((X, X), loss=Constant(), metrics=[keras.metrics.MeanSquaredError()])
    ),
    r"expected a mapping with one for each of the outputs \['z', 'a'\]": (
        lambda: wrap((X, {"z": Y, "a": Y}), named_outputs(), [XENT, XENT])
    ),
    "those keys, found <pixels=": lambda: wrap({"pixels": X, "label": Y}),
    "input_spec: expected tf.TensorSpecs": lambda: wrap(DATA[0]),
    "loss: Keras has no loss named 'msq'": lambda: wrap(loss="msq"),
    r"loss, field \[0\]: expected a keras.losses.Loss, a function or a name, found 3": (
        lambda: wrap(loss=[3])
    ),
    "loss: found None, and the model has no loss of its own": lambda: wrap(loss=None),
    "metrics, field mean: .* found a Mean, whose update_state takes values": (
        lambda: wrap(metrics=[keras.metrics.Mean])
    ),
    "metrics_constructor: .* found a Sum.*MeanMetricWrapper": (
        lambda: metrics.create_functional_metric_fns(keras.metrics.Sum)
    ),
    "loss_weights: expected one for each": lambda: wrap(loss=MSE, loss_weights=[1.0]),
    r"metrics, field \[0\]: expected a keras": lambda: wrap(metrics=[3]),
    "the name 'loss' is taken": lambda: wrap(metrics=[keras.metrics.Mean("loss")]),
    "found the tf.Variable total.*add_variable": lambda: wrap(metrics=[Untracked]),
    "one for each of the outputs .*, found a list of 1": (
        lambda: wrap(({"a": X, "b": X}, (Y, Y)), two_way(), [XENT])
    ),
    r"batch: expected \(x, y\)": lambda: algorithms.build_fed_sgd(
        models.FunctionalModel(
            initial_weights=([np.float32(1)], []),
            predict_on_batch_fn=lambda weights, x, training: weights[0][0] * x,
            loss_fn=lambda output, label, sample_weight: tf.reduce_sum(output),
            input_spec=(X, Y, Y, Y),
        )
    ),
    "model_fn: expected a function": lambda: algorithms.build_fed_eval(NET),
    "Wrap it with from_keras_model": lambda: algorithms.build_fed_sgd(lambda: NET),
    "client_optimizer_fn: expected a fedcore or Keras optimizer": (
        lambda: algorithms.build_weighted_fed_avg(MODEL, "sgd")
    ),
    "goes with the unweighted algorithm": (
        lambda: algorithms.build_fed_sgd(MODEL, model_aggregator=fedcore.aggregators.SumFactory())
    ),
    "client_weighting: expected an instance of ClientWeighting": (
        lambda: algorithms.build_weighted_fed_avg(MODEL, SGD, client_weighting="uniform")
    ),
    "proximal_strength: expected a number of at least 0, found nan": (
        lambda: algorithms.build_weighted_fed_prox(MODEL, np.nan, SGD)
    ),
    "learning_rate: expected a number of at least 0": lambda: optimizers.build_sgdm(-1),
    "beta_2: expected a number from 0 to 1": lambda: optimizers.build_yogi(0.1, beta_2=2),
    "use schedule_learning_rate": lambda: optimizers.build_adam(lambda step: 0.1),
    r"gradients, tensor 0: expected float32 of shape \(2,\)": (
        lambda: SGD.next(SGD.initialize(()), [tf.ones(2)], [tf.ones(1)])
    ),
    "metric_finalizers: expected a function": lambda: metrics.sum_then_finalize({"loss": 1}),
    "model_weights_type: expected the type of unplaced ModelWeights": (
        lambda: templates.build_apply_optimizer_finalizer(SGD, np.float32)
    ),
}


class Constant(keras.Loss):
    def call(self, y_true, y_pred):
        return tf.reduce_sum(y_pred)


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_explained(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_a_client_whose_batches_do_not_fit_is_named():
    process = fed_avg(NET, DATA)
    with pytest.raises(TypeError, match=r"client 1.*float32\[\?,4\].*float32\[\?,5\]"):
        process.next(process.initialize(), [DATA[0], clients(floats(5), ints(3))[0]])


def test_parts_of_the_wrong_shape_are_refused():
    at_server = fedcore.FederatedType(np.float32, fedcore.SERVER)
    start = fedcore.federated_computation(lambda: fedcore.federated_value(0.0, fedcore.SERVER))

    @fedcore.federated_computation(at_server, at_server)
    def stay(state, value):
        return fedcore.templates.MeasuredProcessOutput(state, value, state)

    with pytest.raises(TypeError, match="field result: expected a value at CLIENTS"):
        templates.DistributionProcess(start, stay)
    with pytest.raises(TypeError, match="expected the parameters state, weights, update"):
        templates.FinalizerProcess(start, stay)
    with pytest.raises(TypeError, match="expected a LearningProcessOutput"):
        templates.LearningProcess(start, stay, None, None)
    with pytest.raises(TypeError, match="model_weights_distributor, given the model's weights"):
        algorithms.build_fed_eval(MODEL, templates.build_broadcast_process(np.float32))
