"""A Keras model's pass over a client's data, with no variables and few ops."""

import collections
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.clients import loss_scales
from fedcore.keras.clients.client_models import ClientModel, StepResult
from fedcore.keras.clients.loss_scales import LossScale
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.models.variable import split_batch
from fedcore.keras.networks import objectives, seeds, shortcuts
from fedcore.keras.networks.model import KerasModel
from fedcore.keras.typing import Gradient, Key, Nest, Weight
from fedcore.learning.models.weights import ModelWeights
from fedcore.tensorflow.typing import Tensor
from fedcore.types.arrays import Array


class _State(NamedTuple):
    non_trainable: list[Tensor]
    # Empty unless the model draws random numbers.
    key: Key
    metrics: list[list[Tensor]]
    loss_total: Tensor
    batches: Tensor


class KerasClientModel(ClientModel):
    def __init__(
        self, model: KerasModel, seed_states: Sequence[Tensor | Array], weights: ModelWeights
    ) -> None:
        self._model = model
        self._seed_states = seed_states
        self._scale: Tensor | float = 1.0
        self.first_state = _State(
            list(weights.non_trainable),
            seeds.key_of(weights.trainable) if model.network.is_random else (),
            [keras_metrics.first_state(metric) for metric in model.own_metrics.values()],
            tf.constant(0.0),
            tf.constant(0, tf.int64),
        )

    def scale_gradients(self, factor: Tensor | float) -> bool:
        is_single = all(weight.dtype == "float32" for weight in self._model.network.trainable)
        if is_single and self._model.has_linear_gradients:
            self._scale = tf.cast(factor, tf.float32)
            return True
        return False

    def step(
        self,
        trainable: Sequence[Tensor],
        state: _State,
        batch: Nest,
        training: bool,
        loss_scale: LossScale = None,
    ) -> StepResult:
        model = self._model
        key = seeds.key_of((state.key, batch)) if model.network.is_random else ()
        batch = inputs, labels, sample_weight = split_batch(batch)
        own_loss = model.own_loss_of(batch, training)
        with loss_scales.tape_for(loss_scale, watch_accessed_variables=False) as tape:
            tape.watch(trainable if training else [])
            predictions, non_trainable, penalties, target = model.network(
                trainable, state.non_trainable, self._seed_states, key, inputs, training, own_loss
            )
            classes = shortcuts.class_labels(labels, predictions) if sample_weight is None else None
            logits = None
            if target is None:
                if classes is not None:
                    logits = shortcuts.crossentropy_logits(model.losses.lone, predictions)
                target = logits
            if target is None:
                target = model.losses(labels, predictions, sample_weight)
            loss, target = target, objectives.minimised(target) if logits is None else logits

        rows = keras_metrics.rows_of(inputs) if classes is None else tf.size(classes, tf.int64)
        count = tf.cast(rows, tf.float32)
        if logits is None:
            loss_total = objectives.reported(loss) * count
        else:
            losses, slopes = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
                features=logits, labels=classes
            )
            loss_total = tf.reduce_sum(losses)

        def gradients_at(scale: Tensor | None) -> list[Gradient]:
            scale = tf.convert_to_tensor(self._scale if scale is None else scale)
            slope = tf.cast(scale, target.dtype) if logits is None else slopes * (scale / count)
            upstream = [slope, *(scale for _ in penalties)]
            return tape.gradient([target, *penalties], trainable, upstream)

        gradients = []
        if training and trainable:
            gradients = loss_scales.differentiate(gradients_at, loss_scale)
            _check_gradients(model.network.trainable, gradients)

        metrics = []
        for metric, values in zip(model.own_metrics.values(), state.metrics, strict=True):
            if classes is not None and shortcuts.is_accuracy(metric):
                correct = shortcuts.count_correct(classes, predictions)
                metrics.append([values[0] + correct, values[1] + count])
            else:
                compared = labels, predictions, model.weight_for(metric, batch)
                metrics.append(keras_metrics.next_state(metric, values, *compared))
        totals = (state.loss_total + loss_total, state.batches + 1)
        return StepResult(gradients, _State(non_trainable, key, metrics, *totals), rows, trainable)

    def non_trainable(self, state: _State) -> Sequence[Tensor]:
        return state.non_trainable

    def report(self, state: _State, examples: Tensor) -> dict[str, list[Tensor]]:
        metrics = collections.OrderedDict(zip(self._model.own_metrics, state.metrics, strict=True))
        metrics["loss"] = [state.loss_total, tf.cast(examples, tf.float32)]
        metrics.setdefault("num_examples", [examples])
        metrics.setdefault("num_batches", [state.batches])
        return metrics


def _check_gradients(weights: Sequence[Weight], gradients: Sequence[Gradient]) -> None:
    """As Keras's optimizers do, refuses a model that cannot learn, and warns of a part."""
    unreached = [
        versions.path_of(w)
        for w, gradient in zip(weights, gradients, strict=True)
        if gradient is None
    ]
    message = (
        f"The loss has no gradient for the trainable weights {unreached}. Freeze them if that is "
        "meant. If a tf.function uses them, give the model a build method that makes them."
    )
    if len(unreached) == len(weights):
        raise ValueError(message)
    if unreached:
        warnings.warn(message, stacklevel=2)
