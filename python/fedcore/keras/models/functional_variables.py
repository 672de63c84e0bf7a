"""`model_from_functional`: a `FunctionalModel` with variables for its weights."""

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from fedcore import checks, structure
from fedcore.keras import versions
from fedcore.keras.clients import client_models
from fedcore.keras.functions import inlined_method, unconverted
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.models.functional import FunctionalModel
from fedcore.keras.models.layered import LayeredModel
from fedcore.keras.models.variable import BatchOutput, VariableModel, as_tensor, split_batch
from fedcore.keras.networks import objectives
from fedcore.keras.optimizers.traits import Traits
from fedcore.keras.typing import Finalizer, Metric, Nest, PlainVariable, Specs
from fedcore.tensorflow.typing import Tensor
from fedcore.types.nests import Where


def model_from_functional(
    functional_model: FunctionalModel, metric_constructors: Sequence[Callable[[], Metric]] = ()
) -> VariableModel:
    """A `VariableModel` that starts from a `FunctionalModel`'s initial weights.

    Args:
        functional_model: Gives the predictions and the loss. Its own metrics are not used.
        metric_constructors: Functions that each make a Keras metric.

    Returns:
        A model that reports `loss` and those metrics.
    """
    checks.instance(functional_model, FunctionalModel, "functional_model")
    metrics = keras_metrics.by_name(metric_constructors, "metric_constructors")
    for name, metric in metrics.items():
        keras_metrics.check_compares(metric, Where("metric_constructors", (name,)))
    return _ModelWithVariables(functional_model, metrics)


class _ModelWithVariables(VariableModel):
    def __init__(self, model: FunctionalModel, metrics: Mapping[str, Metric]) -> None:
        self._model = model
        first = client_models.functional_weights(model)
        flat = structure.flatten(first.trainable)
        traits = model.traits if isinstance(model, LayeredModel) else [Traits()] * len(flat)
        trainable = [item.tf_variable(x) for x, item in zip(flat, traits, strict=True)]
        self._trainable = structure.pack_sequence_as(first.trainable, trainable)
        # The algorithms know statistics by their names.
        moving = model.statistics if isinstance(model, LayeredModel) else ()
        fixed = [
            tf.Variable(value, trainable=False, name="moving_statistic" if i in moving else None)
            for i, value in enumerate(structure.flatten(first.non_trainable))
        ]
        self._non_trainable = structure.pack_sequence_as(first.non_trainable, fixed)
        self._loss = versions.chosen().metrics.Mean("loss", "float32")
        self._own_metrics = list(metrics.values())
        self._metrics = {"loss": self._loss, **metrics}

    @property
    def trainable_variables(self) -> Nest:
        return self._trainable

    @property
    def non_trainable_variables(self) -> Nest:
        return self._non_trainable

    @property
    def local_variables(self) -> tuple[PlainVariable, ...]:
        return tuple(keras_metrics.variables_of(self._metrics))

    @property
    def input_spec(self) -> Specs:
        return self._model.input_spec

    def _weights(self) -> tuple[Nest, ...]:
        parts = (self._trainable, self._non_trainable)
        values = structure.map_structure(tf.convert_to_tensor, parts)
        return client_models.as_initial_weights(self._model, values)

    @inlined_method
    @unconverted
    def predict_on_batch(self, x: Nest, training: bool = True) -> Nest:
        return self._model.predict_on_batch(self._weights(), x, training)

    @inlined_method
    @unconverted
    def forward_pass(self, batch_input: Nest, training: bool = True) -> BatchOutput:
        batch = structure.map_structure(as_tensor, split_batch(batch_input))
        if batch.y is None:
            predictions = self.predict_on_batch(batch.x, training)
            return BatchOutput(None, predictions, _rows(predictions))
        weights = self._weights()
        predictions, loss, moved, shown = client_models.forward(
            self._model, weights, batch, training
        )
        for variable, value in zip(structure.flatten(self._non_trainable), moved, strict=False):
            variable.assign(value)
        self._loss.update_state(
            objectives.reported(tf.convert_to_tensor(shown)), _rows(predictions)
        )
        for metric in self._own_metrics:
            keras_metrics.feed(metric, batch.y, predictions, batch.sample_weight)
        return BatchOutput(loss, predictions, _rows(predictions))

    @inlined_method
    def report_local_unfinalized_metrics(self) -> Mapping[str, list[Tensor]]:
        return keras_metrics.values_of(self._metrics)

    def metric_finalizers(self) -> Mapping[str, Finalizer]:
        return keras_metrics.finalizers_of(self._metrics)

    @inlined_method
    def reset_metrics(self) -> None:
        for metric in self._metrics.values():
            metric.reset_state()


def _rows(predictions: Nest) -> Tensor:
    return tf.cast(keras_metrics.rows_of(predictions), tf.int32)
