"""Each way in which Keras 2 differs from Keras 3."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.legacy import variables
from fedcore.keras.legacy.internals import models, optimizers
from fedcore.keras.legacy.network import Keras2Network
from fedcore.keras.legacy.optimizer import Keras2Optimizer
from fedcore.keras.networks.network import Network
from fedcore.keras.optimizers.keras_optimizer import KerasOptimizer
from fedcore.keras.stateless import StatelessScope
from fedcore.keras.typing import (
    Config,
    Loss,
    LossFunction,
    Metric,
    Model,
    Nest,
    PlainVariable,
    StatefulOptimizer,
    Weight,
)
from fedcore.tensorflow.internals.graphs import autograph_enabled
from fedcore.tensorflow.typing import Tensor
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

_T = TypeVar("_T")
_SUBCLASSES: dict[type, Any] = {Network: Keras2Network, KerasOptimizer: Keras2Optimizer}


class _Keras2(versions.Version):
    needs_graph = True

    def subclass_of(self, kind: type[_T]) -> type[_T]:
        return _SUBCLASSES[kind]

    def calling_users_code(self) -> contextlib.AbstractContextManager[None]:
        return autograph_enabled()

    def consulting(self, scope: StatelessScope) -> contextlib.AbstractContextManager[None]:
        return variables.consulting(scope)

    def value_of(self, weight: Weight) -> PlainVariable:
        return models.without_casting(weight)

    def is_compiled(self, model: Model) -> bool:
        return models.is_compiled(model)

    def compiled_with(
        self, model: Model, given: object, compute: LossFunction | None
    ) -> contextlib.AbstractContextManager[None]:
        return models.compiled_with(model, given, compute)

    def is_inherited(self, function: object, method: str) -> bool:
        # In a plain `tf.Graph`, Keras 2 gives its models another base class.
        return getattr(function, "__module__", "").startswith("tf_keras.")

    def loss_dtype(self, model: Model) -> str | None:
        return model.dtype

    def loss_config(self, loss: Loss) -> Config:
        """Its default reduction has another name."""
        return {k: v for k, v in loss.get_config().items() if (k, v) != ("reduction", "auto")}

    def targets(
        self, consumer: Loss | Metric, labels: Tensor, predictions: Tensor, weight: Nest
    ) -> tuple[Tensor, Nest]:
        is_stock = versions.is_stock(type(consumer))
        if is_stock and labels.shape.rank == 1 and predictions.shape[1:] == [1]:
            # Keras 2 would squeeze the predictions instead, and lose the logits behind a sigmoid.
            labels = labels[:, None]
        if not versions.is_loss(consumer) and (mask := models.mask_of(predictions)) is not None:
            # Its losses find a padding mask themselves, and its metrics are told.
            weight = _masked_weight(weight, tf.cast(mask, tf.float32))
        return labels, weight

    def names_issued(self, stem: str) -> int:
        return models.names_issued(stem)

    def update_method(self, metric: Metric) -> Callable[..., None]:
        # The wrapper that it puts on an instance may hide its first parameter.
        return type(metric).update_state.__get__(metric)

    def check_metric(self, metric: Metric, where: Where) -> None:
        """It tracks every variable."""

    def restart(self, metric: Metric) -> None:
        """The default would put zeros in place of a metric's first values."""
        is_default = metric.reset_state.__qualname__ == "Metric.reset_state"
        if not is_default or isinstance(metric, versions.classes("metrics.Mean")):
            metric.reset_state()

    def first_state(
        self, metric: Metric, scope_of: Callable[[list[Array]], StatelessScope]
    ) -> list[Tensor]:
        with tf.init_scope():
            present = [variable.numpy() for variable in metric.variables]
        with scope_of(present):
            self.restart(metric)
            return [tf.convert_to_tensor(variable) for variable in metric.variables]

    def decay_exclusions(self, optimizer: StatefulOptimizer) -> tuple[list[str], bool]:
        return optimizers.weight_decay_exclusions(optimizer)


def _masked_weight(weight: Tensor | None, mask: Tensor) -> Tensor:
    if weight is None:
        return mask
    weight = tf.cast(weight, mask.dtype)
    if weight.shape.rank > mask.shape.rank:
        return weight * mask[..., None]
    return weight[(..., *[None] * (mask.shape.rank - weight.shape.rank))] * mask


KERAS_2 = _Keras2()
