"""What one client computes: training, a gradient or an evaluation. All of it is TensorFlow code."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcore.learning import finite
from fedcore.learning.models.visits import Visit, fold
from fedcore.learning.models.weights import specs_of
from fedcore.learning.optimizers import adapting
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY, Optimizer
from fedcore.learning.optimizers.rules import Rule


def _no_examples() -> Any:
    return tf.constant(0, tf.int64)


def train(
    visit: Visit,
    start: Sequence[Any],
    dataset: Any,
    optimizer: Optimizer[Any, Any, Any],
    hparams: Any,
    pull: float,
) -> tuple[list[Any], Any, Any]:
    """The weights' decrease, the number of examples and the unfinalized metrics.

    `pull * (weight - start)` is added to each gradient.
    """
    first_slots, apply = _updater(visit, start, optimizer, hparams, pull)

    def step(carried: Any, batch: Any) -> Any:
        weights, slots, state, examples = carried
        stepped = visit.step(weights, state, batch, training=True)
        gradients, weights = stepped.gradients, tuple(stepped.trainable)
        if pull:
            gradients = [
                None if g is None else pull * (w - w0) + tf.convert_to_tensor(g)
                for g, w, w0 in zip(gradients, weights, start, strict=True)
            ]
        slots, weights = apply(slots, weights, tuple(gradients))
        return weights, slots, stepped.state, examples + stepped.rows

    first = (tuple(start), first_slots, visit.first_state, _no_examples())
    weights, _, state, examples = fold(dataset, first, step)
    decrease = [w0 - w for w0, w in zip(start, weights, strict=True)]
    return decrease, examples, visit.report(state, examples)


def _updater(
    visit: Visit, start: Sequence[Any], optimizer: Any, hparams: Any, pull: float
) -> tuple[Any, adapting.Step]:
    """The part of the optimizer's first state that changes, and a step on that part."""
    specs = tuple(specs_of(start))
    first = optimizer.initialize(specs)
    if hparams:
        first = optimizer.set_hparams(first, hparams)
    if not isinstance(optimizer, Rule):
        return first, adapting.step_of(optimizer, specs)
    # Scaling the loss by the rate spares a pass over the whole gradient in each step.
    if optimizer.is_plain_sgd and not pull and visit.scale_gradients(first[LEARNING_RATE_KEY]):
        return (), lambda slots, weights, steps: (slots, tuple(map(_subtract, weights, steps)))

    # Each tensor in a loop's state costs time in each step, so constants stay out of it.
    constants = optimizer.get_hparams(first)

    def changing(state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in state.items() if name not in constants}

    def apply(slots: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, weights = optimizer.next({**slots, **constants}, weights, gradients)
        return changing(state), weights

    return changing(first), apply


def _subtract(weight: Any, step: Any) -> Any:
    if isinstance(step, tf.IndexedSlices):
        return tf.tensor_scatter_nd_sub(weight, tf.expand_dims(step.indices, 1), step.values)
    return weight if step is None else weight - step


def mean_gradient(visit: Visit, weights: Sequence[Any], dataset: Any) -> tuple[list[Any], Any, Any]:
    """The gradient over all examples, their number and the unfinalized metrics."""

    def step(carried: Any, batch: Any) -> Any:
        totals, state, examples = carried
        stepped = visit.step(weights, state, batch, training=True)
        totals = [
            total if g is None else total + tf.cast(stepped.rows, g.dtype) * tf.convert_to_tensor(g)
            for total, g in zip(totals, stepped.gradients, strict=True)
        ]
        return totals, stepped.state, examples + stepped.rows

    first = ([tf.zeros_like(weight) for weight in weights], visit.first_state, _no_examples())
    totals, state, examples = fold(dataset, first, step)
    gradient = [total / tf.cast(examples, total.dtype) for total in totals]
    return gradient, examples, visit.report(state, examples)


def evaluate(visit: Visit, weights: Sequence[Any], dataset: Any) -> Any:
    """The unfinalized metrics."""

    def step(carried: Any, batch: Any) -> Any:
        stepped = visit.step(weights, carried[0], batch, training=False)
        return stepped.state, carried[1] + stepped.rows

    return visit.report(*fold(dataset, (visit.first_state, _no_examples()), step))


def unless_finite(update: Sequence[Any], kept: Any, instead: Any) -> tuple[list[Any], Any]:
    """`update` and `kept` if the update is finite, and otherwise zeros and `instead`."""
    usual = [*update, *tf.nest.flatten(kept)]

    def look_closely() -> list[Any]:
        is_finite = finite.all_finite(update)
        others = [*(tf.zeros([], t.dtype) for t in update), *tf.nest.flatten(instead)]
        return [tf.where(is_finite, x, y) for x, y in zip(usual, others, strict=True)]

    chosen = tf.nest.flatten(tf.cond(finite.surely_finite(update), lambda: usual, look_closely))
    return chosen[: len(update)], tf.nest.pack_sequence_as(kept, chosen[len(update) :])
