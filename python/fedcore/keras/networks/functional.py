"""`functional_model_from_keras`: a Keras model as pure functions."""

import collections
import functools
from typing import Any

import tensorflow as tf

from fedcore import structure
from fedcore.keras import versions
from fedcore.keras.functions import traceable, unconverted
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.models.functional import FunctionalModel
from fedcore.keras.models.layered import Forward, LayeredModel
from fedcore.keras.models.variable import Batch, as_tensor
from fedcore.keras.networks import batches, objectives, overrides, pitfalls, seeds
from fedcore.keras.networks.losses import Losses
from fedcore.keras.networks.network import Output, OwnLoss, network_of
from fedcore.keras.optimizers.traits import Traits
from fedcore.keras.typing import Nest, Specs, Training
from fedcore.tensorflow.typing import Tensor


def functional_model_from_keras(
    keras_model: Any,
    loss_fn: object,
    input_spec: Specs,
    metrics_constructor: object = None,
) -> FunctionalModel:
    """A `FunctionalModel` from a Keras model, or a function that makes one, at its present weights.

    As in `fit`, its loss includes the model's regularisers, or is the model's own `compute_loss`.

    It keeps constraints and batch statistics. In a loop of your own, give its `loss` the very
    output of `predict_on_batch`, which brings the weights to the regularisers.

    Args:
        keras_model: The model, or a function that builds it.
        loss_fn: Any form of `from_keras_model`'s `loss`.
        input_spec: The specs of a batch, such as a dataset's `element_spec`.
        metrics_constructor: As for `metrics.create_functional_metric_fns`.

    Returns:
        A model that an algorithm takes in place of `model_fn`.

    Examples:
        >>> network = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
        >>> batch = tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])
        >>> model = tff.learning.models.functional_model_from_keras(network, "mse", batch)
        >>> print(model.predict_on_batch(model.initial_weights, np.float32([[3, 4]])).numpy())
        [[7.]]
    """
    with tf.init_scope(), pointing_to_keras_2():
        if callable(keras_model) and not versions.is_model(keras_model):
            keras_model = keras_model()
        network = network_of(keras_model, input_spec)
        overrides.refuse_uncalled_methods(keras_model)
        losses = Losses(keras_model, loss_fn, None, "loss_fn", takes_whole_functions=True)
        own_loss_of = functools.partial(objectives.own_loss_of, keras_model, losses)
        metrics: Nest = collections.OrderedDict()
        if metrics_constructor is not None:
            metrics = keras_metrics.construct(metrics_constructor)
        penalties = []

        def check(output: Output, batch: Batch) -> None:
            _, labels, weight = batch
            penalties.extend(output.penalties)
            with batches.explained(
                f"The loss or a metric cannot compare the labels {batches.describe(labels)} with "
                f"the model's output {batches.describe(output.predictions)}"
            ):
                if output.own_loss is None:
                    losses(labels, output.predictions, weight)
                for metric in structure.flatten(metrics):
                    keras_metrics.try_update(metric, labels, output.predictions, weight)

        network.trace_trial_batch(check, own_loss_of)
        has_own_terms = bool(penalties) or overrides.has_own(keras_model, "compute_loss")
        if losses.is_empty and not has_own_terms:
            raise ValueError("loss_fn: found None, and the model has no loss of its own.")
        if network.impurity:
            raise ValueError(
                f"keras_model: expected a pure function of its weights, found that it "
                f"{network.impurity}. Use from_keras_model."
            )
        trainable, fixed, seed_states = (
            tuple(versions.value_of(variable).numpy() for variable in group)
            for group in (network.trainable, network.non_trainable, network.seeds)
        )
    pitfalls.warn_of_dropped_masks(keras_model)

    def call(weights: Nest, x: Nest, training: Training, own_loss: OwnLoss = None) -> Output:
        key = seeds.key_of((tuple(weights[0]), x)) if network.is_random else None
        return network(weights[0], weights[1], seed_states, key, x, training, own_loss)

    @unconverted
    def predict(weights: Nest, x: Nest, training: bool = True) -> Nest:
        return call(weights, tf.nest.map_structure(as_tensor, x), training).predictions

    @unconverted
    def loss(output: Nest, label: Nest, sample_weight: Nest = None) -> Tensor:
        return losses(label, output, sample_weight)

    @unconverted
    def forward(weights: Nest, batch: Batch, training: Training) -> Forward:
        batch = tf.nest.map_structure(as_tensor, batch)
        output = call(weights, batch.x, training, own_loss_of(batch, training))
        value = output.own_loss
        if value is None:
            value = losses(batch.y, output.predictions, batch.sample_weight)
        total = objectives.minimised(value, output.penalties)
        return Forward(output.predictions, total, output.non_trainable, objectives.reported(value))

    return LayeredModel(
        traceable(forward, network.version.needs_graph),
        has_own_terms,
        list(map(Traits.of, network.trainable)),
        network.statistics,
        network.is_mixed_float16,
        initial_weights=(trainable, fixed),
        predict_on_batch_fn=traceable(predict, network.version.needs_graph),
        loss_fn=loss,
        metrics_fns=keras_metrics.functions_of(metrics),
        input_spec=network.input_spec,
    )
