"""What training minimises for a batch, and what the `loss` metric shows of it."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from fedcore.keras.models.variable import Batch
from fedcore.keras.networks import overrides
from fedcore.keras.networks.losses import Losses
from fedcore.keras.networks.network import OwnLoss
from fedcore.keras.typing import Model, Training
from fedcore.tensorflow.typing import Tensor


def own_loss_of(model: Model, losses: Losses, batch: Batch, training: Training) -> OwnLoss:
    """The model's `compute_loss` for a batch, if it has its own."""
    if batch.y is None or not overrides.has_own(model, "compute_loss"):
        return None
    return functools.partial(overrides.own_loss, model, losses, batch, training)


def minimised(loss: Tensor, penalties: Sequence[Tensor] = ()) -> Tensor:
    """As in `fit`, the gradient of a loss for each example is that of their sum."""
    total = loss if loss.shape.rank == 0 else tf.reduce_sum(loss)
    return sum((tf.cast(penalty, total.dtype) for penalty in penalties), total)


def reported(loss: Tensor) -> Tensor:
    return tf.cast(loss if loss.shape.rank == 0 else tf.reduce_mean(loss), tf.float32)
