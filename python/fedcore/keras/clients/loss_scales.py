"""Gradients of a scaled loss, which keeps small float16 gradients from becoming 0."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import tensorflow as tf

from fedcore.keras.functions import unconverted
from fedcore.keras.typing import Gradient, Tape
from fedcore.learning import finite
from fedcore.tensorflow.typing import Spec, Tensor


@dataclasses.dataclass(frozen=True)
class TentativeScale:
    """For a batch that must not be skipped. It is undone, or else not used if it overflows."""

    factor: float
    # The positions of the weights whose gradients are never scaled.
    exempt: Collection[int]


LossScale: TypeAlias = Tensor | TentativeScale | None


@unconverted
def tape_for(loss_scale: LossScale, watch_accessed_variables: bool) -> Tape:
    return tf.GradientTape(isinstance(loss_scale, TentativeScale), watch_accessed_variables)


@unconverted
def differentiate(
    gradients_at: Callable[[Tensor | None], list[Gradient]], loss_scale: LossScale
) -> list[Gradient]:
    """`gradients_at(scale)` gives those of the loss times a scalar, or of the loss for None."""
    if not isinstance(loss_scale, TentativeScale):
        return gradients_at(loss_scale)
    gradients, scaled = gradients_at(None), gradients_at(tf.constant(loss_scale.factor))
    unscaled = {
        index: tf.convert_to_tensor(gradient) / loss_scale.factor
        for index, gradient in enumerate(scaled)
        if gradient is not None and index not in loss_scale.exempt
    }
    is_finite = finite.all_finite(list(unscaled.values()))
    for index, gradient in unscaled.items():
        gradients[index] = tf.where(is_finite, gradient, tf.convert_to_tensor(gradients[index]))
    return gradients


@unconverted
def gradients_of(
    tape: Tape, loss: Tensor, sources: Sequence[Spec], loss_scale: LossScale
) -> list[Gradient]:
    def gradients_at(scale: Tensor | None) -> list[Gradient]:
        upstream = None if scale is None else tf.ones_like(loss) * tf.cast(scale, loss.dtype)
        return tape.gradient(loss, sources, upstream)

    return differentiate(gradients_at, loss_scale)
