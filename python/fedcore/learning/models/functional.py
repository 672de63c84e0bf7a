"""Models made of pure functions."""

import collections
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from fedcore.learning.metrics import keras_metrics
from fedcore.learning.models import fitting, seeds
from fedcore.learning.models.network import Network, Output
from fedcore.types.nests import Where


def _no_metrics(*_: Any) -> Any:
    return collections.OrderedDict()


class FunctionalModel:
    """A model without variables: its weights are an argument.

    `initial_weights` is a pair of trainable and non-trainable NumPy arrays. The functions are
    `predict_on_batch_fn(weights, x, training)`, `loss_fn(output, label, sample_weight)` and, in
    `metrics_fns`, `initialize()`, `update(state, labels, batch_output, sample_weight)` and
    `finalize(state)`. The metrics' states are summed over clients.
    """

    def __init__(
        self,
        *,
        initial_weights: Any,
        predict_on_batch_fn: Callable[[Any, Any, bool], Any],
        loss_fn: Callable[[Any, Any, Any], Any],
        metrics_fns: tuple[Any, Any, Any] = (_no_metrics, _no_metrics, _no_metrics),
        input_spec: Any,
    ) -> None:
        where = Where("initial_weights")
        if not isinstance(initial_weights, tuple | list) or len(initial_weights) != 2:
            raise where.mismatch("a pair (trainable, non_trainable)", repr(initial_weights))
        for weight in filter(tf.is_tensor, tf.nest.flatten(initial_weights)):
            raise where.mismatch("NumPy arrays", type(weight).__name__)
        self._initial_weights = initial_weights
        self._predict = predict_on_batch_fn
        self._loss = loss_fn
        self._initialize_metrics, self._update_metrics, self._finalize_metrics = metrics_fns
        self._input_spec = input_spec

    @property
    def initial_weights(self) -> Any:
        """The trainable and non-trainable weights that training starts from."""
        return self._initial_weights

    @property
    def input_spec(self) -> Any:
        """The nest of `tf.TensorSpec`s that describes a batch."""
        return self._input_spec

    def predict_on_batch(self, model_weights: Any, x: Any, training: bool = True) -> Any:
        """The model's output for the inputs `x`."""
        return self._predict(model_weights, x, training)

    def loss(self, output: Any, label: Any, sample_weight: Any = None) -> Any:
        """The scalar to minimise."""
        return self._loss(output, label, sample_weight)

    def initialize_metrics_state(self) -> Any:
        """The metrics' state before any batch."""
        return tf.nest.map_structure(tf.convert_to_tensor, self._initialize_metrics())

    def update_metrics_state(
        self, state: Any, labels: Any, batch_output: Any, sample_weight: Any = None
    ) -> Any:
        """The metrics' state after one more batch."""
        return self._update_metrics(state, labels, batch_output, sample_weight)

    def finalize_metrics(self, state: Any) -> Any:
        """The metrics of a state."""
        return self._finalize_metrics(state)


def functional_model_from_keras(
    keras_model: Any, loss_fn: Any, input_spec: Any, metrics_constructor: Any = None
) -> FunctionalModel:
    """A `FunctionalModel` from a Keras model, or a function that makes one, at its present weights.

    `metrics_constructor` is as for `create_functional_metric_fns`. As in TFF, the loss is
    `loss_fn` alone, without the model's regularisers.
    """
    with tf.init_scope():
        if callable(keras_model) and not isinstance(keras_model, keras.Model):
            keras_model = keras_model()
        network = Network(keras_model, input_spec)
        metrics: Any = collections.OrderedDict()
        if metrics_constructor is not None:
            metrics = keras_metrics.construct(metrics_constructor)
        penalties = []

        def check(output: Output, labels: Any) -> None:
            penalties.extend(output.penalties)
            with fitting.explained(
                f"The loss or a metric cannot compare the labels {fitting.describe(labels)} with "
                f"the model's output {fitting.describe(output.predictions)}"
            ):
                loss_fn(labels, output.predictions)
                for metric in tf.nest.flatten(metrics):
                    metric.update_state(labels, output.predictions)

        network.rehearse(check)
        if network.obstacle:
            raise ValueError(
                f"keras_model: expected a pure function of its weights, found that it "
                f"{network.obstacle}. Use from_keras_model."
            )
        trainable, fixed, seed_states = (
            tuple(variable.value.numpy() for variable in group)
            for group in (network.trainable, network.non_trainable, network.seeds)
        )
    network.warn_of_batch_statistics()
    if penalties:
        warnings.warn(
            "A FunctionalModel ignores the Keras model's regularisers. from_keras_model uses them.",
            stacklevel=2,
        )

    @tf.autograph.experimental.do_not_convert
    def predict(weights: Any, x: Any, training: bool = True) -> Any:
        x = tf.nest.map_structure(lambda t: t if tf.is_tensor(t) else tf.constant(t), x)
        key = seeds.key_of((weights[0], x)) if network.is_random else None
        return network(weights[0], weights[1], seed_states, key, x, training).predictions

    @tf.autograph.experimental.do_not_convert
    def loss(output: Any, label: Any, sample_weight: Any = None) -> Any:
        return loss_fn(label, output, sample_weight=sample_weight)

    return FunctionalModel(
        initial_weights=(trainable, fixed),
        predict_on_batch_fn=predict,
        loss_fn=loss,
        metrics_fns=keras_metrics.functions_of(metrics),
        input_spec=network.input_spec,
    )
