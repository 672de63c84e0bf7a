"""What one client computes: training, a gradient or an evaluation. All of it is TensorFlow code."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore import structure
from fedcore.arrays import stacks
from fedcore.learning import finite
from fedcore.learning.models.client_models import ClientModel, fold
from fedcore.learning.models.loss_scales import TentativeScale
from fedcore.learning.optimizers import stepping
from fedcore.learning.optimizers.adapting import Adapted
from fedcore.learning.optimizers.traits import Traits


def _no_examples() -> Any:
    return tf.constant(0, tf.int64)


def train(
    client_model: ClientModel,
    start: Sequence[Any],
    dataset: Any,
    optimizer: Adapted,
    hparams: Any,
    proximal_strength: float,
    scales_loss: bool,
) -> tuple[list[Any], Any, Any]:
    """The weights' decrease, the number of examples and the unfinalized metrics.

    The arguments are those of `descend`.
    """
    weights, state, examples = descend(
        client_model, start, dataset, optimizer, hparams, proximal_strength, scales_loss
    )
    decrease = stacks.map_tensors(operator.sub, start, weights)
    return decrease, examples, client_model.report(state, examples)


def descend(
    client_model: ClientModel,
    start: Sequence[Any],
    dataset: Any,
    optimizer: Adapted,
    hparams: Any,
    proximal_strength: float,
    scales_loss: bool,
) -> tuple[Sequence[Any], Any, Any]:
    """The weights after a step for each batch, the model's state and the number of examples.

    `proximal_strength * (weight - start)` is added to each gradient.
    """
    scale_gradients = (lambda factor: False) if proximal_strength else client_model.scale_gradients
    stepper = stepping.stepper_of(optimizer, hparams, tuple(start), scales_loss, scale_gradients)

    def step(carried: Any, batch: Any) -> Any:
        weights, slots, state, examples = carried
        scale = stepper.loss_scale(slots)
        stepped = client_model.step(weights, state, batch, training=True, loss_scale=scale)
        gradients, weights = list(stepped.gradients), tuple(stepped.trainable)
        for index, traits in enumerate(optimizer.traits if proximal_strength else ()):
            if gradients[index] is not None and not traits.is_overwritten:
                term = proximal_strength * (weights[index] - start[index])
                term = term if scale is None else term * tf.cast(scale, term.dtype)
                gradients[index] = term + tf.convert_to_tensor(gradients[index])
        slots, weights = stepper.apply(slots, weights, tuple(gradients))
        return weights, slots, stepped.state, examples + stepped.rows

    first = (tuple(start), stepper.first, client_model.first_state, _no_examples())
    weights, slots, state, examples = fold(dataset, first, step)
    return stepper.finish(slots, weights), state, examples


def mean_gradient(
    client_model: ClientModel,
    weights: Sequence[Any],
    traits: Sequence[Traits],
    dataset: Any,
    loss_scale: float | None,
) -> tuple[list[Any], Any, Any]:
    """The gradient over all examples, their number and the unfinalized metrics.

    It is zero if there are no examples. For a weight that its gradient overwrites, it is the
    decrease instead, as in `train`.
    """
    overwritten = {index for index, item in enumerate(traits) if item.is_overwritten}
    scale = None if loss_scale is None else TentativeScale(loss_scale, overwritten)

    def step(carried: Any, batch: Any) -> Any:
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
    return gradient, examples, client_model.report(state, examples)


def _plus(total: Any, count: Any, gradient: Any) -> Any:
    if gradient is None:
        return total
    count = tf.cast(count, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        rows = tf.expand_dims(gradient.indices, 1)
        return tf.tensor_scatter_nd_add(total, rows, count * gradient.values)
    return total + count * gradient


def evaluate(client_model: ClientModel, weights: Sequence[Any], dataset: Any) -> Any:
    """The unfinalized metrics."""

    def step(carried: Any, batch: Any) -> Any:
        stepped = client_model.step(weights, carried[0], batch, training=False)
        return stepped.state, carried[1] + stepped.rows

    return client_model.report(*fold(dataset, (client_model.first_state, _no_examples()), step))


def unless_finite(update: Sequence[Any], kept: Any, instead: Any) -> tuple[list[Any], Any]:
    """`update` and `kept` if the update is finite, and otherwise zeros and `instead`."""
    groups = stacks.groups(update)
    joined = stacks.join(update, groups)
    usual = [*joined, *structure.flatten(kept)]

    def look_closely() -> list[Any]:
        is_finite = finite.all_finite(joined)
        zero = functools.cache(lambda dtype: tf.zeros([], dtype))
        others = [*(zero(t.dtype) for t in joined), *structure.flatten(instead)]
        return [tf.where(is_finite, x, y) for x, y in zip(usual, others, strict=True)]

    chosen = structure.flatten(tf.cond(finite.surely_finite(joined), lambda: usual, look_closely))
    update = stacks.split(chosen[: len(groups)], groups)
    return update, structure.pack_sequence_as(kept, chosen[len(groups) :])
