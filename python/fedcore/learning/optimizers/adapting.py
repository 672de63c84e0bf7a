"""Makes whatever a user gives as an optimizer, Keras's included, into a pure step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from fedcore import structure
from fedcore.learning.functions import with_autograph
from fedcore.learning.optimizers import keras_2_optimizer, keras_copies
from fedcore.learning.optimizers.base import Optimizer
from fedcore.learning.optimizers.keras_optimizer import KerasOptimizer
from fedcore.learning.optimizers.rules import Rule
from fedcore.learning.optimizers.traits import Traits
from fedcore.tensorflow import keras_support, keras_versions
from fedcore.types.nests import Where

Step: TypeAlias = Callable[[Any, Any, Any], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Adapted:
    """An optimizer, with the traits of the weights that it is for, if they are known."""

    optimizer: Optimizer[Any, Any, Any]
    argument: str
    traits: Sequence[Traits]

    def for_weights(self, traits: Sequence[Traits]) -> "Adapted":
        optimizer = self.optimizer
        if isinstance(optimizer, KerasOptimizer):
            optimizer = dataclasses.replace(optimizer, traits=traits)
        return Adapted(optimizer, self.argument, traits)

    def first_hparams(self) -> Any:
        with tf.init_scope():
            specs = [tf.TensorSpec([], tf.float32)] * max(len(self.traits), 1)
            return self.optimizer.get_hparams(self.optimizer.initialize(specs))


def as_optimizer(given: Any, argument: str, traits: Sequence[Traits] = ()) -> Adapted:
    """`given` is an optimizer of either kind, or a function that returns one."""
    if isinstance(given, Adapted):
        return given
    with tf.init_scope(), keras_versions.pointing_to_keras_2():
        made = given() if callable(given) else given
        if isinstance(made, Optimizer):
            return Adapted(made, argument, traits)
        is_keras_2 = keras_2_optimizer.is_optimizer(made)
        if is_keras_2 and hasattr(made, "inner_optimizer"):
            advice = "A mixed_float16 model's loss is scaled without it."
            raise Where(argument).mismatch("an unwrapped optimizer", type(made).__name__, advice)
        if is_keras_2:
            keras_2_optimizer.refuse_own_gradients(made, argument)
        elif not isinstance(made, keras.Optimizer):
            expected = "a fedcore or Keras optimizer, or a function that returns one"
            raise Where(argument).mismatch(expected, repr(made))
        keras_support.require_backend()
        makes_new = callable(given) and set(keras_copies.parts(made)).isdisjoint(
            keras_copies.parts(given())
        )
    make = given if makes_new else keras_copies.copier(made, argument)
    kind = keras_2_optimizer.Keras2Optimizer if is_keras_2 else KerasOptimizer
    optimizer = kind(make, argument, traits)
    optimizer.require_names()
    return Adapted(optimizer, argument, traits)


def step_of(optimizer: Optimizer[Any, Any, Any]) -> Step:
    """`optimizer.next`. A user's optimizer may need AutoGraph, which TFF gives it."""
    is_ours = isinstance(optimizer, Rule | KerasOptimizer)
    return optimizer.next if is_ours else with_autograph(optimizer.next)


def constraining(step: Step, traits: Sequence[Traits]) -> Step:
    """`step`, and then the constraint of each weight that had a gradient, as Keras applies it."""
    if all(item.constraint is None for item in traits):
        return step

    def constrained_step(state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, weights = step(state, weights, gradients)
        rows = zip(structure.flatten(weights), structure.flatten(gradients), traits, strict=True)
        flat = [weight if g is None else item.constrained(weight) for weight, g, item in rows]
        return state, structure.pack_sequence_as(weights, flat)

    return constrained_step


def for_server(adapted: Adapted) -> tuple[Optimizer[Any, Any, Any], Step]:
    """The optimizer that keeps the server's state, and the server's step.

    A weight that its gradient overwrites is not trained. It takes the whole update, so that it
    becomes the aggregate of the clients' values.
    """
    optimizer, traits = adapted.optimizer, adapted.traits
    if isinstance(optimizer, KerasOptimizer):
        optimizer.refuse_unused_average()
        ordinary = [dataclasses.replace(item, is_overwritten=False) for item in traits]
        optimizer = dataclasses.replace(optimizer, traits=ordinary)
        inner = step_of(optimizer)
    else:
        inner = constraining(step_of(optimizer), traits)
    overwritten = [index for index, item in enumerate(traits) if item.is_overwritten]

    def step(state: Any, weights: Any, update: Any) -> tuple[Any, Any]:
        old, changes = structure.flatten(weights), structure.flatten(update)
        trained = [tf.zeros_like(x) if i in overwritten else x for i, x in enumerate(changes)]
        state, stepped = inner(state, weights, structure.pack_sequence_as(update, trained))
        new = structure.flatten(stepped)
        for index in overwritten:
            new[index] = old[index] - changes[index]
        return state, structure.pack_sequence_as(weights, new)

    return optimizer, step if overwritten else inner
