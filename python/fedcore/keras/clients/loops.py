"""What one client computes: training, a gradient or an evaluation. All of it is TensorFlow code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fedcore import arrays
from fedcore.keras.clients.client_models import ClientModel, fold
from fedcore.keras.clients.loss_scales import TentativeScale
from fedcore.keras.optimizers import stepping
from fedcore.keras.optimizers.traits import Traits, overwritten_among
from fedcore.keras.typing import Gradient, Nest
from fedcore.learning.model import Batches, ClientOptimizer, Hparams
from fedcore.tensorflow.typing import Tensor


class Progress(NamedTuple):
    """What a pass over a client's data ends with, besides the weights."""

    # The `ClientModel`'s.
    state: Nest
    examples: Tensor
    # Empty unless there is a correction, since each tensor in a loop's state costs time.
    batches: Any = ()


def _no_examples() -> Tensor:
    return tf.constant(0, tf.int64)


def descend(
    client_model: ClientModel,
    start: Sequence[Tensor],
    traits: Sequence[Traits],
    dataset: Batches,
    optimizer: ClientOptimizer,
    hparams: Hparams,
    scales_loss: bool,
    proximal_strength: float = 0.0,
    correction: Sequence[arrays.Tensor] | None = None,
) -> tuple[Sequence[Tensor], Progress]:
    """The weights after a step for each batch, as `Model.train` takes them."""
    has_terms = proximal_strength or correction is not None
    scale_gradients = (lambda factor: False) if has_terms else client_model.scale_gradients
    stepper = stepping.stepper_of(
        optimizer, hparams, traits, tuple(start), scales_loss, scale_gradients
    )

    def step(carried: Nest, batch: Nest) -> Nest:
        weights, slots, (state, examples, batches) = carried
        scale = stepper.loss_scale(slots)
        stepped = client_model.step(weights, state, batch, training=True, loss_scale=scale)
        gradients: list[arrays.Tensor | None] = list(stepped.gradients)
        weights = tuple(stepped.trainable)

        def add(index: int, term: arrays.Tensor) -> None:
            term = term if scale is None else term * tf.cast(scale, term.dtype)
            own = gradients[index]
            gradients[index] = term if own is None else term + tf.convert_to_tensor(own)

        for index, item in enumerate(traits if proximal_strength else ()):
            if gradients[index] is not None and not item.is_overwritten:
                add(index, proximal_strength * (weights[index] - start[index]))
        for index, term in enumerate(correction or ()):
            add(index, term)
        slots, weights = stepper.apply(slots, weights, tuple(gradients))
        batches = () if correction is None else batches + 1
        return weights, slots, Progress(stepped.state, examples + stepped.rows, batches)

    no_batches = () if correction is None else tf.constant(0, tf.int64)
    first = Progress(client_model.first_state, _no_examples(), no_batches)
    weights, slots, progress = fold(dataset, (tuple(start), stepper.first, first), step)
    return stepper.finish(slots, weights), progress


def mean_gradient(
    client_model: ClientModel,
    weights: Sequence[Tensor],
    traits: Sequence[Traits],
    dataset: Batches,
    loss_scale: float | None,
) -> tuple[list[arrays.Tensor], Progress]:
    """The gradient over all examples, which is zero if there are none.

    For a weight that its gradient overwrites, it is the decrease instead, as in training.
    """
    overwritten = overwritten_among(traits)
    scale = None if loss_scale is None else TentativeScale(loss_scale, overwritten)

    def step(carried: Nest, batch: Nest) -> Nest:
        totals, state, examples = carried
        stepped = client_model.step(weights, state, batch, training=True, loss_scale=scale)
        gradients = [
            weights[i] - tf.convert_to_tensor(g) if i in overwritten and g is not None else g
            for i, g in enumerate(stepped.gradients)
        ]
        totals = [_plus(total, stepped.rows, g) for total, g in zip(totals, gradients, strict=True)]
        return totals, stepped.state, examples + stepped.rows

    first = (
        [tf.zeros_like(weight) for weight in weights],
        client_model.first_state,
        _no_examples(),
    )
    totals, state, examples = fold(dataset, first, step)
    gradient = [total / tf.cast(tf.maximum(examples, 1), total.dtype) for total in totals]
    return gradient, Progress(state, examples)


def _plus(total: Tensor, count: Tensor, gradient: Gradient) -> Tensor:
    if gradient is None:
        return total
    count = tf.cast(count, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        rows = tf.expand_dims(gradient.indices, 1)
        return tf.tensor_scatter_nd_add(total, rows, count * gradient.values)
    return total + count * gradient


def evaluate(client_model: ClientModel, weights: Sequence[Tensor], dataset: Batches) -> Progress:
    def step(carried: Nest, batch: Nest) -> Nest:
        stepped = client_model.step(weights, carried[0], batch, training=False)
        return stepped.state, carried[1] + stepped.rows

    return Progress(*fold(dataset, (client_model.first_state, _no_examples()), step))
