"""A Keras model's pass over a client's data, with no variables and few ops."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from fedcore.learning.metrics import keras_metrics
from fedcore.learning.models import seeds
from fedcore.learning.models.keras_model import KerasModel
from fedcore.learning.models.variable import split_batch
from fedcore.learning.models.visits import Stepped, Visit
from fedcore.learning.models.weights import ModelWeights


class _State(NamedTuple):
    non_trainable: list[Any]
    # Empty unless the model draws random numbers.
    key: Any
    metrics: list[list[Any]]
    loss_total: Any
    batches: Any


class KerasVisit(Visit):
    def __init__(
        self, model: KerasModel, seed_states: Sequence[Any], weights: ModelWeights
    ) -> None:
        self._model = model
        self._seed_states = seed_states
        self.first_state = _State(
            list(weights.non_trainable),
            seeds.key_of(weights.trainable) if model.network.is_random else (),
            [keras_metrics.first_state(metric) for metric in model.own_metrics.values()],
            tf.constant(0.0),
            tf.constant(0, tf.int64),
        )

    def step(self, trainable: Sequence[Any], state: Any, batch: Any, training: bool) -> Stepped:
        model = self._model
        inputs, labels = split_batch(batch)
        key = seeds.key_of((state.key, batch)) if model.network.is_random else ()
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            if training:
                tape.watch(trainable)
            predictions, non_trainable, penalties = model.network(
                trainable, state.non_trainable, self._seed_states, key, inputs, training
            )
            loss = model.loss(labels, predictions)
            objective = sum(penalties, loss)
        gradients = tape.gradient(objective, trainable) if training else []
        rows = keras_metrics.rows_of(inputs)
        metrics = [
            metric.stateless_update_state(values, labels, predictions)
            for metric, values in zip(model.own_metrics.values(), state.metrics, strict=True)
        ]
        loss_total = state.loss_total + loss * tf.cast(rows, tf.float32)
        return Stepped(
            gradients, _State(non_trainable, key, metrics, loss_total, state.batches + 1), rows
        )

    def report(self, state: Any, examples: Any) -> Any:
        metrics = collections.OrderedDict(zip(self._model.own_metrics, state.metrics, strict=True))
        metrics["loss"] = [state.loss_total, tf.cast(examples, tf.float32)]
        metrics.setdefault("num_examples", [examples])
        metrics.setdefault("num_batches", [state.batches])
        return metrics
