"""`from_keras_model`: a Keras model, its losses and its metrics as a `VariableModel`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcore import structure
from fedcore.keras import versions
from fedcore.keras.functions import inlined_method, unconverted
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.metrics.keras_metrics import rows_of
from fedcore.keras.models.variable import Batch, BatchOutput, VariableModel, as_tensor, split_batch
from fedcore.keras.networks import batches, graphs, objectives, overrides, pitfalls
from fedcore.keras.networks.losses import Losses
from fedcore.keras.networks.network import Network, Output, OwnLoss, network_of
from fedcore.types.nests import Where


def from_keras_model(
    keras_model: Any,
    loss: Any,
    input_spec: Any,
    loss_weights: Sequence[float] | Mapping[str, float] | None = None,
    metrics: Sequence[Any] | None = None,
    *,
    weighted_metrics: Sequence[Any] | None = None,
) -> VariableModel:
    """A model for the algorithms, from a Keras model.

    Args:
        keras_model: A sequential, functional or subclassed model, not compiled.
        loss: A `keras.losses.Loss`, a function or a name, or a list or mapping with one for each
            output. It may be None if the model adds losses or has its own `compute_loss`.
        input_spec: The specs of a batch, such as a dataset's `element_spec`: `(x, y)`,
            `(x, y, sample_weight)`, or a mapping with those keys.
        loss_weights: A factor for each of several losses.
        metrics: Keras metrics, their names, or functions that make them. `loss`, `num_examples`
            and `num_batches` are added. Regularisers are minimised but are no part of `loss`.
        weighted_metrics: More metrics. As in Keras's `compile`, only these get the sample weights.

    Returns:
        The model. An algorithm's `model_fn` is a function that returns it.

    Example:
        >>> network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> batch = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
        >>> model = tff.learning.models.from_keras_model(network, "mse", batch)
        >>> len(model.trainable_variables)
        2
    """
    network = network_of(keras_model, input_spec)
    if versions.of(keras_model).is_compiled(keras_model):
        # TFF refuses these, but in Keras 3 a clone of a compiled model is compiled too.
        warnings.warn(
            "keras_model is compiled. The optimizer, loss and metrics of compile() are ignored.",
            stacklevel=2,
        )
    pitfalls.warn_of_dropped_masks(keras_model)
    overrides.refuse_uncalled_methods(keras_model)
    losses = Losses(keras_model, loss, loss_weights, "loss")
    weighted = keras_metrics.listed(weighted_metrics, "weighted_metrics")
    return KerasModel(
        network, losses, keras_metrics.by_name(metrics, "metrics", weighted), weighted
    )


class KerasModel(VariableModel):
    """The algorithms use its `network` as a pure function if they can."""

    def __init__(
        self,
        network: Network,
        losses: Losses,
        metrics: Mapping[str, Any],
        weighted: Sequence[Any] = (),
    ) -> None:
        self.network = network
        self.losses = losses
        self.own_metrics = metrics
        self._weighted = set(map(id, weighted))
        self._loss_metric = versions.chosen().metrics.Mean("loss", "float32")
        counters = (keras_metrics.NumExamplesCounter(), keras_metrics.NumBatchesCounter())
        self._metrics = {**metrics, "loss": self._loss_metric}
        for counter in counters:
            self._metrics.setdefault(counter.name, counter)
        graph = network.trace_trial_batch(self._check, self.own_loss_of)
        self.has_linear_gradients = graphs.has_linear_gradients(graph)
        self._warn_of_unreported_metrics()

    def own_loss_of(self, batch: Batch, training: Any) -> OwnLoss:
        return objectives.own_loss_of(self.network.model, self.losses, batch, training)

    def weight_for(self, metric: Any, batch: Batch) -> Any:
        return batch.sample_weight if id(metric) in self._weighted else None

    def _check(self, output: Output, batch: Batch) -> None:
        _, labels, sample_weight = batch
        both = (
            f"the labels {batches.describe(labels)} with the model's output "
            f"{batches.describe(output.predictions)}"
        )
        if sample_weight is not None:
            both += f", weighted by {batches.describe(sample_weight)}"
        if output.own_loss is None:
            if self.losses.is_empty and not output.penalties:
                raise ValueError("loss: found None, and the model has no loss of its own.")
            self.losses.pair(labels, output.predictions, sample_weight)
            with batches.explained(f"The loss cannot compare {both}"):
                self.losses(labels, output.predictions, sample_weight)
        # The others are the model's own, which it feeds when it is called.
        self._fed = {n: m for n, m in self.own_metrics.items() if not self.network.updates(m)}
        for name, metric in self._fed.items():
            keras_metrics.check_compares(metric, Where("metrics", (name,)))
            with batches.explained(f"The metric {name} cannot compare {both}"):
                weight = self.weight_for(metric, batch)
                if not keras_metrics.try_update(metric, labels, output.predictions, weight):
                    self.network.impurity = f"has a metric, {name}, that {keras_metrics.IMPURITY}"

    def _warn_of_unreported_metrics(self) -> None:
        reported = {id(v) for metric in self.own_metrics.values() for v in metric.variables}
        names = [
            metric.name
            for metric in self.network.model.metrics
            if self.network.updates(metric)
            and metric.name != "loss"
            and not reported.issuperset(map(id, metric.variables))
        ]
        if names:
            warnings.warn(
                f"The model's own metrics {names} are reported only if you list them in metrics=.",
                stacklevel=4,
            )

    @property
    def trainable_variables(self) -> list[Any]:
        return list(map(versions.value_of, self.network.trainable))

    @property
    def non_trainable_variables(self) -> list[Any]:
        return list(map(versions.value_of, self.network.non_trainable))

    @property
    def local_variables(self) -> list[Any]:
        return keras_metrics.variables_of(self._metrics)

    @property
    def input_spec(self) -> Any:
        return self.network.input_spec

    @inlined_method
    @unconverted
    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        return self.network.on_variables(
            structure.map_structure(as_tensor, x), training
        ).predictions

    @inlined_method
    @unconverted
    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        batch = inputs, labels, weight = structure.map_structure(
            as_tensor, split_batch(batch_input)
        )
        own_loss = self.own_loss_of(batch, training)
        predictions, _, penalties, loss = self.network.on_variables(inputs, training, own_loss)
        rows = tf.cast(rows_of(inputs), tf.int32)
        if labels is None:
            return BatchOutput(None, predictions, rows)
        if loss is None:
            loss = self.losses(labels, predictions, weight)
        for name, metric in self._metrics.items():
            if metric is self._loss_metric:
                metric.update_state(objectives.reported(loss), rows)
            elif name in self._fed or name not in self.own_metrics:
                keras_metrics.feed(metric, labels, predictions, self.weight_for(metric, batch))
        return BatchOutput(objectives.minimised(loss, penalties), predictions, rows)

    @inlined_method
    def report_local_unfinalized_metrics(self) -> Any:
        return keras_metrics.values_of(self._metrics)

    def metric_finalizers(self) -> Any:
        return keras_metrics.finalizers_of(self._metrics)

    @inlined_method
    def reset_metrics(self) -> None:
        for metric in self._metrics.values():
            metric.reset_state()
