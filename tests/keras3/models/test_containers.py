"""Weights, gradients and metrics may be in any container, and a rate may be NumPy's."""

import collections
import dataclasses

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore
from fedcore import learning, structure
from fedcore.learning import optimizers


@dataclasses.dataclass
class Data:
    w: object
    b: object


@attrs.frozen
class Attrs:
    w: object
    b: object


CONTAINERS = [structure.Struct.named, Data, Attrs, collections.namedtuple("Named", "w b"), dict]
DATA = [tf.data.Dataset.from_tensors((np.float32([2]), np.float32([1])))] * 2


def field(container, name):
    return container[name] if isinstance(container, dict) else getattr(container, name)


@pytest.mark.parametrize("container", CONTAINERS)
def test_an_optimizer_keeps_the_container(container):
    momentum = optimizers.schedule_learning_rate(optimizers.build_sgdm(9, 0.5), lambda step: 0.5)
    state = momentum.initialize(container(w=tf.TensorSpec([]), b=tf.TensorSpec([2])))
    weights = container(w=tf.constant(1.0), b=tf.zeros(2))
    gradients = container(b=tf.IndexedSlices(tf.ones(1), [1], [2]), w=tf.constant(2.0))
    for _ in range(2):
        state, weights = momentum.next(state, weights, gradients)
    assert type(weights) is type(gradients)
    np.testing.assert_equal(np.array(field(weights, "w")), 1 - 1 - 1.5)
    np.testing.assert_equal(np.array(field(weights, "b")), [0, -0.5 - 0.75])


def test_gradients_are_matched_by_name_or_refused():
    sgd, one, two = optimizers.build_sgdm(1.0), tf.constant(1.0), tf.constant(2.0)
    weights = structure.Struct.named(w=one, b=one)
    _, stepped = sgd.next(sgd.initialize(()), weights, {"b": two, "w": one})
    assert (stepped.w, stepped.b) == (0, -1)
    with pytest.raises(ValueError, match="gradients: expected the weights' structure"):
        sgd.next(sgd.initialize(()), weights, {"c": two, "w": one})


def functional(container):
    def update(state, labels, output, sample_weight):
        return container(w=field(state, "w") + output.loss, b=field(state, "b") + 1)

    return learning.models.FunctionalModel(
        initial_weights=(container(w=np.float32(0), b=np.float32(0)), ()),
        predict_on_batch_fn=lambda both, x, training: field(both[0], "w") * x + field(both[0], "b"),
        loss_fn=lambda output, label, sample_weight: tf.reduce_sum((output - label) ** 2),
        metrics_fns=(lambda: container(w=0.0, b=0), update, lambda state: state),
        input_spec=DATA[0].element_spec,
    )


def with_variables(container):
    class Line(learning.models.VariableModel):
        non_trainable_variables, input_spec = (), DATA[0].element_spec
        trainable_variables = property(lambda self: container(w=self.w, b=self.b))
        local_variables = property(lambda self: [self.loss, self.batches])

        def __init__(self):
            self.w, self.b, self.loss, self.batches = (tf.Variable(0.0) for _ in range(4))

        def predict_on_batch(self, x, training=True):
            return self.w * x + self.b

        def forward_pass(self, batch, training=True):
            loss = tf.reduce_sum((self.predict_on_batch(batch[0]) - batch[1]) ** 2)
            self.loss.assign_add(loss)
            self.batches.assign_add(1)
            return learning.models.BatchOutput(loss, None, 1)

        def report_local_unfinalized_metrics(self):
            return container(w=self.loss, b=self.batches)

        def metric_finalizers(self):
            return container(b=tf.identity, w=tf.identity)

        def reset_metrics(self):
            raise NotImplementedError

    return Line


class Halving(optimizers.Optimizer):
    def initialize(self, specs):
        return Data(0.5, ())

    def next(self, state, weights, gradients):
        return state, structure.map_structure(lambda w, g: w - state.w * g, weights, gradients)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "container", "server"),
    [
        (functional, CONTAINERS[0], optimizers.build_sgdm(0.5, 0.9)),
        (functional, Data, keras.optimizers.SGD(0.5, 0.9)),
        (functional, CONTAINERS[3], Halving()),
        (with_variables, Attrs, optimizers.build_sgdm(0.5, 0.9)),
    ],
)
def test_training_and_evaluation(model, container, server):
    process = learning.algorithms.build_weighted_fed_avg(model(container), Halving(), server)
    state, metrics = process.next(process.initialize(), DATA)
    weights = process.get_model_weights(state)
    if type(weights.trainable) is tuple:
        assert weights.trainable == (1, 0.5)
    else:
        assert [field(weights.trainable, name) for name in "wb"] == [1, 0.5]
    assert [field(metrics["client_work"]["train"], name) for name in "wb"] == [2, 2]

    evaluation = learning.algorithms.build_fed_eval(model(container))
    output = evaluation.next(evaluation.set_model_weights(evaluation.initialize(), weights), DATA)
    assert field(output.metrics["client_work"]["eval"]["total_rounds_metrics"], "w") == 2 * 1.5**2


@pytest.mark.parametrize("container", CONTAINERS)
def test_model_weights(container):
    model = with_variables(container)()
    learning.models.ModelWeights(container(b=1.0, w=2.0), ()).assign_weights_to(model)
    arrays = learning.models.ModelWeights.from_model(model).convert_variables_to_arrays()
    assert isinstance(field(arrays.trainable, "w"), np.ndarray)
    assert [field(arrays.trainable, name) for name in "wb"] == [2, 1]


def test_a_batch_may_be_a_struct():
    net = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(3.0)])
    model = learning.models.from_keras_model(net, "mse", (tf.TensorSpec([None, 1]),) * 2)
    batch = structure.Struct.named(y=tf.ones([1, 1]), x=tf.constant([[2.0]]))
    assert model.forward_pass(batch).loss == 25


def test_a_keras_optimizer_applies_the_constraint_of_a_tensorflow_variable():
    def model_fn():
        model = with_variables(dict)()
        model.w = tf.Variable(0.0, constraint=lambda w: tf.minimum(w, 0.25))
        return model

    process = learning.algorithms.build_weighted_fed_avg(model_fn, keras.optimizers.SGD(0.5))
    state = process.next(process.initialize(), DATA).state
    assert process.get_model_weights(state).trainable == {"w": 0.25, "b": 1}


def test_numpy_float64_scalars_go_where_floats_go():
    half = np.float64(0.5)
    scheduled = optimizers.schedule_learning_rate(optimizers.build_sgdm(), lambda step: half)
    for client, server in [
        (optimizers.build_sgdm(half), scheduled),
        (
            keras.optimizers.SGD(half, half, use_ema=True, ema_momentum=half),
            optimizers.build_sgdm(half, half),
        ),
    ]:
        process = learning.algorithms.build_weighted_fed_avg(with_variables(dict), client, server)
        state = process.next(process.initialize(), DATA).state
        assert process.get_model_weights(state).trainable == {"w": 1, "b": 0.5}

    sgd = optimizers.build_sgdm(0.1)
    kind = fedcore.tensorflow.computation(lambda: sgd.initialize(())).type_signature.result
    halve = fedcore.tensorflow.computation(
        lambda s: sgd.set_hparams(s, {"learning_rate": half}), kind
    )
    assert halve.type_signature.result == kind
