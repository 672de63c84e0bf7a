"""Every kind of Keras model trains as it does in plain, eager Keras."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import fedcore
from fedcore import learning
from learning.reference import (
    MSE,
    XENT,
    assert_agree,
    clients,
    eager_fed_avg,
    fed_avg,
    floats,
    ints,
    model_fn,
    run,
    stack,
)

Xent = keras.losses.SparseCategoricalCrossentropy
Accuracy = keras.metrics.SparseCategoricalAccuracy


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def two_inputs(container):
    a, b = keras.Input((2,), name="a"), keras.Input((2,), name="b")
    return keras.Model(container(b=b, a=a), layers.Dense(3)(layers.Concatenate()([a, 2 * b])))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.shared, self.last = layers.Dense(4, "tanh"), layers.Dense(3)

    def call(self, x):
        hidden = self.shared(self.shared(x))
        self.add_loss(0.1 * keras.ops.mean(hidden**2))
        return self.last(hidden)


class ClipsItsGradient(layers.Layer):
    def call(self, x):
        return tf.custom_gradient(lambda x: (x, lambda g: tf.clip_by_value(g, -0.01, 0.01)))(x)


def words(*rest, **options):
    return stack(layers.Embedding(6, 4, **options), *rest, shape=(5,), dtype="int32")


def dense(*rest, **options):
    return stack(layers.Dense(5, "tanh", **options), *rest, layers.Dense(3))


def convolutional():
    features = (layers.Conv2D(2, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten())
    return stack(*features, layers.Dense(3), shape=(6, 6, 1))


PAIR = {"a": floats(2), "b": floats(2)}
# A function that makes the model, then its inputs, labels and loss where they are not the usual.
KINDS = {
    "softmax": (lambda: stack(layers.Dense(3, "softmax")), floats(4), ints(3, 1), Xent()),
    "ignored class": (dense, floats(4), ints(3), Xent(from_logits=True, ignore_class=1)),
    "summed loss": (dense, floats(4), ints(3), Xent(from_logits=True, reduction="sum")),
    "float64": (lambda: stack(layers.Dense(3, dtype="float64")),),
    "frozen layer, float labels": (lambda: dense(trainable=False), floats(4), ints(3, dtype="f")),
    "custom gradient": (lambda: dense(ClipsItsGradient()),),
    "subclassed and unbuilt": (Subclassed,),
    "convolution, byte labels": (convolutional, floats(6, 6, 1), ints(3, dtype=np.uint8)),
    "masked labels": (lambda: words(layers.Dense(3), mask_zero=True), ints(6, 5), ints(3, 5)),
    "inputs by name": (lambda: two_inputs(dict), PAIR),
    "inputs by position": (lambda: two_inputs(lambda b, a: [b, a]), (floats(2), floats(2))),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_model_trains_as_in_keras_and_is_left_unchanged(kind):
    make, x, y, loss = KINDS[kind] + (None, floats(4), ints(3), XENT)[len(KINDS[kind]) :]
    net, data, accuracy = make(), clients(x, y), Accuracy()
    process = fed_avg(net, data, loss, metrics=[accuracy])
    before = net.get_weights()
    found = run(process, data)
    np.testing.assert_equal(net.get_weights(), before)
    assert accuracy.count.numpy() == 0
    assert_agree(found, eager_fed_avg(net, data, loss, metrics=[accuracy]))


def test_named_inputs_are_never_paired_by_position():
    net = two_inputs(lambda b, a: [b, a])
    data = clients(collections.OrderedDict(PAIR), ints(3))
    in_order = [d.map(lambda x, y: ((x["b"], x["a"]), y)) for d in data]
    assert_agree(run(fed_avg(net, data), data), eager_fed_avg(net, in_order))


@pytest.mark.parametrize("by_name", [False, True])
def test_several_outputs_with_loss_weights(by_name):
    x = keras.Input((4,))
    hidden = layers.Dense(5, "tanh")(x)
    net = keras.Model(x, [layers.Dense(3, name="z")(hidden), layers.Dense(1, name="a")(hidden)])
    data = clients(floats(4), (ints(3), floats(1)))
    given = [d.map(lambda x, y: (x, {"a": y[1], "z": y[0]})) for d in data] if by_name else data
    losses = {"a": MSE, "z": XENT} if by_name else [XENT, MSE]
    weights = {"z": 0.3, "a": 2.0} if by_name else [0.3, 2.0]
    found = run(fed_avg(net, given, losses, loss_weights=weights), given)

    def loss(y, p):
        return 0.3 * XENT(y[0], p[0]) + 2.0 * MSE(y[1], p[1])

    assert_agree(found, eager_fed_avg(net, data, loss))


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x * self.calls


def test_statistics_and_other_non_trainable_weights_last_through_a_client_and_are_averaged():
    net, data = dense(layers.BatchNormalization(), Counting()), clients(floats(4), ints(3))
    assert_agree(run(fed_avg(net, data), data), eager_fed_avg(net, data))


def test_metrics_that_are_built_late_and_keep_their_names():
    net = stack(layers.Dense(3, "sigmoid"))
    data = clients(floats(4), ints(2, 3, dtype=np.float32))
    makers = [keras.metrics.Precision, keras.metrics.Precision, keras.metrics.F1Score]
    metrics = [make() for make in makers]
    found = run(fed_avg(net, data, MSE, metrics=makers), data)
    assert list(found[1])[:3] == ["precision", "precision_1", "f1_score"]
    assert_agree(found, eager_fed_avg(net, data, MSE, metrics=metrics))


def test_metrics_keep_the_numbers_that_their_user_gave_them():
    def names(*given):
        metrics = [keras.metrics.Recall(name=name) for name in given]
        model = model_fn(
            stack(layers.Dense(4)), clients(floats(4), floats(4)), MSE, metrics=metrics
        )
        return list(model().metric_finalizers())[: len(given)]

    assert names("recall_8", "recall_9") == ["recall_8", "recall_9"]
    assert names(None) == names(None) == ["recall"]
    assert names("recall_5") == ["recall_5"]


def test_text_through_a_lookup_table():
    lookup = layers.StringLookup(vocabulary=["0", "1", "2"])
    net = stack(lookup, layers.Embedding(4, 3), layers.Flatten(), shape=(1,), dtype="string")
    data = [d.map(lambda x, y: (tf.as_string(x), y)) for d in clients(ints(4, 1), ints(3))]
    assert_agree(run(fed_avg(net, data), data), eager_fed_avg(net, data))


def test_a_named_tuple_gives_inputs_and_labels_by_name():
    batch = collections.namedtuple("Batch", "y x")
    net, data = stack(layers.Dense(4)), clients(floats(4), floats(4))
    named = [dataset.map(lambda x, y: batch(y, x)) for dataset in data]
    assert_agree(run(fed_avg(net, named, MSE), named), eager_fed_avg(net, data, MSE))


def test_an_unbuilt_model_takes_ragged_inputs():
    class Bag(keras.Model):
        def build(self, shape):
            self.table = self.add_weight((4, 3))

        def call(self, x):
            return tf.reduce_sum(tf.gather(self.table, x), axis=1)

    rows = (tf.ragged.constant([[1, 2], [3], [0, 1, 2]]), [0, 1, 2])
    net, data = Bag(), [tf.data.Dataset.from_tensor_slices(rows).batch(2)]
    assert_agree(run(fed_avg(net, data), data), eager_fed_avg(net, data))


def test_normalization_computes_with_the_weights_that_it_is_assigned():
    source, target = (stack(layers.Normalization()) for _ in range(2))
    source.layers[0].adapt(np.float32([[1] * 4, [5] * 4]))
    learning.models.ModelWeights.from_model(source).assign_weights_to(target)
    np.testing.assert_allclose(target(np.float32([[7] * 4])), 2)


def test_batch_normalisation_is_found_inside_any_layer():
    net = stack(layers.TimeDistributed(layers.BatchNormalization()), shape=(2, 4))
    assert model_fn(net, clients(floats(2, 4), floats(2, 4)), MSE)().network.statistics == [0, 1]


def test_evaluation_is_in_inference_mode():
    net, data = dense(layers.Dropout(0.5)), clients(floats(4), ints(3))
    process = learning.algorithms.build_fed_eval(model_fn(net, data))
    found = process.next(process.initialize(), data).metrics["client_work"]["eval"]
    losses = [float(XENT(y, net(x))) * len(y) for dataset in data for x, y in dataset]
    assert found["current_round_metrics"]["loss"] == pytest.approx(sum(losses) / 10, 1e-5)


def test_fed_prox_minimises_the_proximal_objective():
    net, data = dense(), clients(floats(4), ints(3))
    process = learning.algorithms.build_weighted_fed_prox(
        model_fn(net, data), 2.0, learning.optimizers.build_sgdm(0.1)
    )
    assert_agree(run(process, data), eager_fed_avg(net, data, proximal_strength=2.0))


def test_a_round_is_one_streamed_pass_after_one_call_of_model_fn():
    data, calls = clients(floats(4), ints(3)), []

    def counted():
        calls.append(None)
        return model_fn(dense(layers.Dropout(0.1)), data, metrics=[Accuracy()])()

    process = learning.algorithms.build_weighted_fed_avg(counted, learning.optimizers.build_sgdm())
    run(process, data)
    plan = str(fedcore.explain(process.next))
    assert len(calls) == 1
    assert plan.count("a pass over the clients") == 1
    assert "as packed arrays" in plan
    assert "keep" not in plan and "kept" not in plan


def test_an_update_whose_sum_overflows_is_still_finite():
    net = stack(layers.Dense(1, use_bias=False, kernel_initializer="ones"))
    data = [tf.data.Dataset.from_tensors((np.float32([[1] * 4]), np.float32([[0]])))]
    huge = learning.optimizers.build_sgdm(2e38)
    weights, _ = run(fed_avg(net, data, keras.losses.MeanAbsoluteError(), huge), data, rounds=1)
    np.testing.assert_allclose(weights.trainable[0], -2e38, rtol=1e-6)


def test_weights_go_back_into_a_keras_model_whole_or_not_at_all():
    source, target = dense(layers.Dropout(0.1), trainable=False), dense(trainable=False)
    weights = learning.models.ModelWeights.from_model(source).convert_variables_to_arrays()
    before = target.get_weights()
    with pytest.raises(TypeError, match=r"non_trainable\[1\]: expected float32\[5\].*\[2\]"):
        broken = [weights.non_trainable[0], np.zeros(2, np.float32)]
        weights._replace(non_trainable=broken).assign_weights_to(target)
    np.testing.assert_equal(target.get_weights(), before)
    weights.assign_weights_to(target)
    np.testing.assert_equal(target.get_weights(), source.get_weights())


def test_empty_batches_empty_cohorts_and_edited_states_leave_no_trace():
    net, data = dense(), clients(floats(4), ints(3))
    process = fed_avg(net, data)
    empty = tf.data.Dataset.from_tensors((np.zeros((0, 4), np.float32), np.zeros(0, np.int32)))
    padded = [dataset.concatenate(empty) for dataset in data]
    process.initialize().global_model_weights.trainable[0][:] = 7
    state = process.next(process.initialize(), []).state
    np.testing.assert_equal(state.global_model_weights.trainable, net.get_weights())
    assert_agree(run(process, padded), eager_fed_avg(net, data))
