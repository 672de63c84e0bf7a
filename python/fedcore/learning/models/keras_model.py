"""`from_keras_model`: a Keras 3 model, its losses and its metrics as a `VariableModel`."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcore.aggregators import checks
from fedcore.learning.metrics import keras_metrics
from fedcore.learning.metrics.keras_metrics import rows_of
from fedcore.learning.models import fitting, graphs
from fedcore.learning.models.network import Network, Output
from fedcore.learning.models.variable import BatchOutput, VariableModel, split_batch
from fedcore.types.nests import Where


def from_keras_model(
    keras_model: Any,
    loss: Any,
    input_spec: Any,
    loss_weights: Sequence[float] | Mapping[str, float] | None = None,
    metrics: Sequence[Any] | None = None,
) -> VariableModel:
    """A model for the algorithms, from a Keras model.

    `loss` is a `keras.losses.Loss`, or a list or mapping with one for each output, which
    `loss_weights` may weigh. `input_spec` describes a batch: a pair of inputs and labels, or a
    mapping with the keys `x` and `y`. `metrics` are Keras metrics, or functions that make them;
    `loss`, `num_examples` and `num_batches` are added. Regularisers are minimised but left out of
    the `loss` metric.
    """
    network = Network(keras_model, input_spec)
    if keras_model.compiled:
        # TFF refuses these, but in Keras 3 a clone of a compiled model is compiled too.
        warnings.warn(
            "keras_model is compiled. The optimizer, loss and metrics of compile() are ignored.",
            stacklevel=2,
        )
    network.warn_of_batch_statistics()
    return KerasModel(network, _weighted_losses(loss, loss_weights), _named_metrics(metrics))


def _weighted_losses(loss: Any, weights: Any) -> dict[Any, tuple[Any, float]]:
    """Each loss with its weight, by its output's name or position; by None if it is for all."""
    losses = _keyed(loss)
    for item in losses.values():
        checks.instance(item, keras.Loss, "loss", "For example: keras.losses.MeanSquaredError().")
    factors = dict.fromkeys(losses, 1.0) if weights is None else _keyed(weights)
    if factors.keys() != losses.keys() or (None in losses and weights is not None):
        raise ValueError(
            f"loss_weights: expected one for each of a list or mapping of losses, found {weights}."
        )
    return {key: (item, float(factors[key])) for key, item in losses.items()}


def _keyed(given: Any) -> dict[Any, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    return dict(enumerate(given)) if isinstance(given, list | tuple) else {None: given}


def _named_metrics(given: Sequence[Any] | None) -> dict[str, Any]:
    if not isinstance(given, list | tuple | None):
        raise Where("metrics").mismatch("a list", repr(given))
    metrics = [
        keras_metrics.as_metric(m, Where("metrics", (i,))) for i, m in enumerate(given or ())
    ]
    names = keras_metrics.stable_names(metrics)
    for name, count in collections.Counter([*names, "loss"]).items():
        if count > 1:
            raise ValueError(f"metrics: the name {name!r} is taken. Give each its own name=.")
    return dict(zip(names, metrics, strict=True))


class KerasModel(VariableModel):
    """The algorithms use its `network` as a pure function if they can."""

    def __init__(
        self, network: Network, losses: Mapping[Any, Any], metrics: Mapping[str, Any]
    ) -> None:
        self.network = network
        self.losses = losses
        self.own_metrics = metrics
        self._loss_metric = keras.metrics.Mean("loss", "float32")
        counters = (keras_metrics.NumExamplesCounter(), keras_metrics.NumBatchesCounter())
        self._metrics = {**metrics, "loss": self._loss_metric}
        for counter in counters:
            self._metrics.setdefault(counter.name, counter)
        self.has_linear_gradients = graphs.has_linear_gradients(network.rehearse(self._check))

    def _check(self, output: Output, labels: Any) -> None:
        self._terms(labels, output.predictions)
        both = (
            f"the labels {fitting.describe(labels)} with the model's output "
            f"{fitting.describe(output.predictions)}"
        )
        with fitting.explained(f"The loss cannot compare {both}"):
            loss = self.loss(labels, output.predictions)
        if loss.shape.rank:
            raise ValueError(f"loss: expected a scalar, found the shape {loss.shape}. Reduce it.")
        for name, metric in self.own_metrics.items():
            with fitting.explained(f"The metric {name} cannot compare {both}"):
                metric.update_state(labels, output.predictions)

    def _terms(self, labels: Any, predictions: Any) -> list[tuple[Any, float, Any, Any]]:
        """Each loss, with its weight, its labels and its predictions."""
        is_for_one = list(self.losses) == [0] and len(tf.nest.flatten(predictions)) == 1
        if None in self.losses or is_for_one:
            if isinstance(predictions, list) and isinstance(labels, tuple):
                labels = list(labels)
            return [(*term, labels, predictions) for term in self.losses.values()]
        by_position = 0 in self.losses
        if isinstance(predictions, Mapping):
            names, outputs = list(predictions), list(predictions.values())
        else:
            outputs = tf.nest.flatten(predictions)
            names = list(getattr(self.network.model, "output_names", range(len(outputs))))
        keys = list(range(len(outputs))) if by_position else names
        # Keras and its users disagree on the order of a mapping, so there it must not matter.
        is_unordered = isinstance(predictions, Mapping)
        if set(keys) != set(self.losses) or (by_position and is_unordered):
            form = "a mapping" if is_unordered else "a list or a mapping"
            found = f"a list of {len(self.losses)}" if by_position else list(self.losses)
            raise ValueError(
                f"loss: expected {form} with one for each of the outputs {names}, found {found}."
            )
        where = Where("input_spec", ("y",))
        if is_unordered and len(names) > 1 and not isinstance(labels, Mapping):
            raise where.mismatch(f"a mapping with the keys {names}", fitting.describe(labels))
        labels = fitting.in_order(labels, names, where)
        return [(*self.losses[k], y, p) for k, y, p in zip(keys, labels, outputs, strict=True)]

    def loss(self, labels: Any, predictions: Any) -> Any:
        """The weighted sum of the losses, without penalties."""
        values = []
        for loss, weight, *pair in self._terms(labels, predictions):
            value = tf.cast(loss(*pair), tf.float32)
            values.append(value if weight == 1 else weight * value)
        return sum(values[1:], values[0])

    @property
    def trainable_variables(self) -> list[Any]:
        return [weight.value for weight in self.network.trainable]

    @property
    def non_trainable_variables(self) -> list[Any]:
        return [weight.value for weight in self.network.non_trainable]

    @property
    def local_variables(self) -> list[Any]:
        return [v.value for metric in self._metrics.values() for v in metric.variables]

    @property
    def input_spec(self) -> Any:
        return self.network.input_spec

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        return self.network.on_variables(tf.nest.map_structure(_as_tensor, x), training).predictions

    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        inputs, labels = split_batch(tf.nest.map_structure(_as_tensor, batch_input))
        predictions, _, penalties = self.network.on_variables(inputs, training)
        rows = tf.cast(rows_of(inputs), tf.int32)
        if labels is None:
            return BatchOutput(None, predictions, rows)
        loss = self.loss(labels, predictions)
        for metric in self._metrics.values():
            if metric is self._loss_metric:
                metric.update_state(loss, rows)
            else:
                metric.update_state(labels, predictions)
        return BatchOutput(sum(penalties, loss), predictions, rows)

    def report_local_unfinalized_metrics(self) -> Any:
        return collections.OrderedDict(
            (name, [tf.convert_to_tensor(variable) for variable in metric.variables])
            for name, metric in self._metrics.items()
        )

    def metric_finalizers(self) -> Any:
        return collections.OrderedDict(
            (name, keras_metrics.create_keras_metric_finalizer(metric))
            for name, metric in self._metrics.items()
        )

    def reset_metrics(self) -> None:
        for metric in self._metrics.values():
            metric.reset_state()


def _as_tensor(value: Any) -> Any:
    return value if value is None or tf.is_tensor(value) else tf.convert_to_tensor(value)
