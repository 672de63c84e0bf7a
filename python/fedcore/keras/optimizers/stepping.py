"""An optimizer's steps over one client's data, as Keras's `fit` takes them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcore import structure
from fedcore.arrays import stacks
from fedcore.keras.models.weights import specs_of
from fedcore.keras.optimizers import adapting
from fedcore.keras.optimizers.keras_optimizer import KerasOptimizer
from fedcore.keras.optimizers.traits import Traits, overwritten_among
from fedcore.keras.typing import Gradient, Nest
from fedcore.learning import finite
from fedcore.learning.model import AnyOptimizer, ClientOptimizer, Hparams, PureOptimizer
from fedcore.learning.optimizers import base
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY
from fedcore.learning.optimizers.rules import Rule
from fedcore.tensorflow.typing import Tensor

# The defaults of Keras's LossScaleOptimizer.
_FIRST_LOSS_SCALE = 2.0**15
_STEPS_UNTIL_DOUBLING = 2000


@dataclasses.dataclass(frozen=True)
class Stepper:
    """Functions of the part of an optimizer's state that changes, and of flat weights."""

    first: Nest
    apply: adapting.Step
    # The factor that `apply` expects in the gradients, or None.
    loss_scale: Callable[[Nest], Tensor | None] = lambda state: None
    # The weights after the last step.
    finish: Callable[[Nest, Sequence[Tensor]], Sequence[Tensor]] = lambda state, weights: weights


def stepper_of(
    given: ClientOptimizer,
    hparams: Hparams,
    traits: Sequence[Traits],
    weights: tuple[Tensor, ...],
    scales_loss: bool,
    scale_gradients: Callable[[Tensor | float], bool],
) -> Stepper:
    """For the computation being traced. Call it outside any loop or branch.

    `scales_loss` asks for dynamic loss scaling, and `scale_gradients` is a `ClientModel`'s.
    """
    if isinstance(given, PureOptimizer):
        optimizer, first = given.start(hparams, specs_of(weights))
    else:
        assert isinstance(given, adapting.AtClients)
        optimizer = given.optimizer
        if isinstance(optimizer, KerasOptimizer) and scales_loss and optimizer.scales_loss:
            optimizer, scales_loss = optimizer.with_loss_scaling(), False
        first = optimizer.initialize(specs_of(weights))
        first = optimizer.set_hparams(first, hparams) if hparams else first
    if isinstance(optimizer, KerasOptimizer):
        built, first = optimizer.start(first, weights)
        stepper = Stepper(first, built.step, built.loss_scale, built.finish)
        return _with_loss_scaling(stepper, set()) if scales_loss else stepper

    overwritten = overwritten_among(traits)
    if not isinstance(optimizer, Rule):
        stepper = Stepper(first, adapting.step_of(optimizer))
    elif (
        optimizer.is_plain_sgd
        and not (overwritten or scales_loss)
        and scale_gradients(first[LEARNING_RATE_KEY])
    ):
        # Scaling the loss by the rate spares a pass over the whole gradient in each step.
        stepper = Stepper((), lambda state, *both: (state, _subtract_all(*both)))
    else:
        stepper = _of_rule(optimizer, first)
    stepper = Stepper(stepper.first, adapting.constraining(stepper.apply, traits))
    if overwritten:
        stepper = _with_overwriting(stepper, overwritten)
    return _with_loss_scaling(stepper, overwritten) if scales_loss else stepper


def first_loss_scale(optimizer: AnyOptimizer, scales_loss: bool) -> float | None:
    """The optimizer's own loss scale, or else the default one if `scales_loss`."""
    optimizer = optimizer.inner if isinstance(optimizer, adapting.AtServer) else optimizer
    if isinstance(optimizer, KerasOptimizer) and optimizer.scales_loss:
        with tf.init_scope():
            scale = optimizer.make().scale_loss(tf.constant(1.0))
            if float(scale) != 1:
                return float(scale)
    return _FIRST_LOSS_SCALE if scales_loss else None


def _subtract_all(weights: Sequence[Tensor], steps: Sequence[Gradient]) -> tuple[Tensor, ...]:
    return tuple(stacks.map_tensors(_subtract, weights, steps))


def _subtract(weight: Tensor, step: Gradient) -> Tensor:
    if isinstance(step, tf.IndexedSlices):
        return tf.tensor_scatter_nd_sub(weight, tf.expand_dims(step.indices, 1), step.values)
    return weight if step is None else weight - step


def _scaled_rows(gradient: Gradient, rate: Any) -> Gradient:
    """None for a dense gradient."""
    if not isinstance(gradient, tf.IndexedSlices):
        return None
    rate = tf.cast(rate, gradient.dtype) if tf.is_tensor(rate) else float(rate)
    return tf.IndexedSlices(gradient.values * rate, gradient.indices)


def _of_rule(rule: Rule, first: Mapping[str, Nest]) -> Stepper:
    # Each tensor in a loop's state costs time in each step, so constants stay out of it.
    constants = rule.get_hparams(first)

    def changing(state: Mapping[str, Nest]) -> dict[str, Nest]:
        return {name: value for name, value in state.items() if name not in constants}

    def apply(
        slots: Nest, weights: Sequence[Tensor], gradients: Sequence[Gradient]
    ) -> tuple[Nest, Sequence[Tensor]]:
        if rule.is_plain_sgd:
            # It moves only the rows that have a gradient.
            pairs = list(zip(weights, gradients, strict=True))
            rate = constants[LEARNING_RATE_KEY]
            weights = tuple(_subtract(w, _scaled_rows(g, rate)) for w, g in pairs)
            gradients = tuple(None if isinstance(g, tf.IndexedSlices) else g for g in gradients)
        state, weights = rule.next({**slots, **constants}, weights, gradients)
        return changing(state), weights

    return Stepper(changing(first), apply)


def _with_overwriting(inner: Stepper, overwritten: set[int]) -> Stepper:
    def apply(
        state: Nest, weights: Sequence[Tensor], gradients: Sequence[Gradient]
    ) -> tuple[Nest, Sequence[Tensor]]:
        trained = tuple(None if i in overwritten else g for i, g in enumerate(gradients))
        state, weights = inner.apply(state, weights, trained)
        return state, tuple(
            tf.convert_to_tensor(g) if i in overwritten and g is not None else w
            for i, (w, g) in enumerate(zip(weights, gradients, strict=True))
        )

    return Stepper(inner.first, apply)


def _with_loss_scaling(inner: Stepper, overwritten: set[int]) -> Stepper:
    """A step whose gradients overflow is skipped and halves the scale. Many good ones double it."""

    def apply(
        state: Nest, weights: Sequence[Tensor], gradients: Sequence[Gradient]
    ) -> tuple[Nest, Sequence[Tensor]]:
        slots, scale, streak = state
        gradients = base.handle_indexed_slices_gradients(gradients)
        is_finite = finite.all_finite([g for g in gradients if g is not None])
        unscaled = tuple(
            g if g is None or i in overwritten else g / tf.cast(scale, g.dtype)
            for i, g in enumerate(gradients)
        )
        old, new = (slots, weights), inner.apply(slots, weights, unscaled)
        pairs = zip(structure.flatten(new), structure.flatten(old), strict=True)
        slots, weights = structure.pack_sequence_as(old, [tf.where(is_finite, *p) for p in pairs])
        streak = tf.where(is_finite, streak + 1, 0)
        factor = tf.where(is_finite, tf.where(streak == _STEPS_UNTIL_DOUBLING, 2.0, 1.0), 0.5)
        return (slots, scale * factor, streak % _STEPS_UNTIL_DOUBLING), weights

    return Stepper(
        (inner.first, _FIRST_LOSS_SCALE, 0),
        apply,
        lambda state: state[1],
        lambda state, weights: inner.finish(state[0], weights),
    )
