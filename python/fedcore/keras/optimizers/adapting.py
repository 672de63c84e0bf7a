"""Makes whatever a user gives as an optimizer, Keras's included, into a pure step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore import structure
from fedcore.keras import tracing, versions
from fedcore.keras.functions import with_autograph
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.models.weights import specs_of
from fedcore.keras.optimizers import keras_copies
from fedcore.keras.optimizers.keras_optimizer import KerasOptimizer
from fedcore.keras.optimizers.traits import Traits, overwritten_among
from fedcore.keras.typing import Nest, Specs
from fedcore.learning.model import AnyOptimizer, ClientOptimizer
from fedcore.learning.optimizers.base import Optimizer
from fedcore.learning.optimizers.rules import Rule
from fedcore.types.nests import Where

Step: TypeAlias = Callable[[Nest, Nest, Nest], tuple[Nest, Nest]]


class AtClients(ClientOptimizer):
    """Any optimizer, for `count` flat weights. Its hyperparameters cost a trial, so they wait."""

    def __init__(self, optimizer: AnyOptimizer, argument: str, count: int) -> None:
        object.__setattr__(self, "argument", argument)
        self.optimizer, self._count = optimizer, count

    @functools.cached_property
    def hparams(self) -> Mapping[str, Nest]:
        with tf.init_scope():
            specs = [tf.TensorSpec([], tf.float32)] * max(self._count, 1)
            return self.optimizer.get_hparams(self.optimizer.initialize(specs))


def for_clients(given: object, argument: str, traits: Sequence[Traits]) -> AtClients:
    return AtClients(as_optimizer(given, argument, traits), argument, len(traits))


def as_optimizer(given: Any, argument: str, traits: Sequence[Traits]) -> AnyOptimizer:
    """`given` is an optimizer of either kind, or a function that returns one."""
    with tf.init_scope(), pointing_to_keras_2():
        made = given() if callable(given) else given
        if isinstance(made, Optimizer):
            return made
        kind = versions.of(made).subclass_of(KerasOptimizer)
        if not kind.is_usable(made, argument):
            expected = "a fedcore or Keras optimizer, or a function that returns one"
            raise Where(argument).mismatch(expected, repr(made))
        tracing.require_backend()
        makes_new = callable(given) and set(keras_copies.parts(made)).isdisjoint(
            keras_copies.parts(given())
        )
    make = given if makes_new else keras_copies.copier(made, argument)
    optimizer = kind(make, argument, traits)
    optimizer.require_names()
    return optimizer


def step_of(optimizer: AnyOptimizer) -> Step:
    """`optimizer.next`. A user's optimizer may need AutoGraph, which TFF gives it."""
    is_ours = isinstance(optimizer, Rule | KerasOptimizer)
    return optimizer.next if is_ours else with_autograph(optimizer.next)


def constraining(step: Step, traits: Sequence[Traits]) -> Step:
    """`step`, and then the constraint of each weight that had a gradient, as Keras applies it."""
    if all(item.constraint is None for item in traits):
        return step

    def constrained_step(state: Nest, weights: Nest, gradients: Nest) -> tuple[Nest, Nest]:
        state, weights = step(state, weights, gradients)
        rows = zip(structure.flatten(weights), structure.flatten(gradients), traits, strict=True)
        flat = [weight if g is None else item.constrained(weight) for weight, g, item in rows]
        return state, structure.pack_sequence_as(weights, flat)

    return constrained_step


class AtServer(Optimizer[Nest, Nest, Nest]):
    """`inner`, on `TensorType`s for specs and for weights with `traits`.

    A weight that its gradient overwrites is not trained. It takes the whole update, so that it
    becomes the aggregate of the clients' values.
    """

    def __init__(self, inner: AnyOptimizer, traits: Sequence[Traits]) -> None:
        if isinstance(inner, KerasOptimizer):
            inner.refuse_unused_average()
            ordinary = [dataclasses.replace(item, is_overwritten=False) for item in traits]
            inner = dataclasses.replace(inner, traits=ordinary)
            self._step = step_of(inner)
        else:
            self._step = constraining(step_of(inner), traits)
        self.inner, self._overwritten = inner, overwritten_among(traits)

    def initialize(self, specs: Specs) -> Nest:
        return self.inner.initialize(specs_of(specs))

    def next(self, state: Nest, weights: Nest, gradients: Nest) -> tuple[Nest, Nest]:
        if not (overwritten := self._overwritten):
            return self._step(state, weights, gradients)
        old, changes = structure.flatten(weights), structure.flatten(gradients)
        rest = [tf.zeros_like(x) if i in overwritten else x for i, x in enumerate(changes)]
        state, stepped = self._step(state, weights, structure.pack_sequence_as(gradients, rest))
        new = structure.flatten(stepped)
        for index in overwritten:
            new[index] = old[index] - changes[index]
        return state, structure.pack_sequence_as(weights, new)

    def get_hparams(self, state: Nest) -> Nest:
        return self.inner.get_hparams(state)

    def set_hparams(self, state: Nest, hparams: Nest) -> Nest:
        return self.inner.set_hparams(state, hparams)
