"""What one client does with one batch: in training, for a gradient, and in evaluation."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from fedcore import structure
from fedcore.arrays import using
from fedcore.jax import namespace
from fedcore.jax.training.objective import Measured
from fedcore.jax.training.optimizers import Optax
from fedcore.learning.model import PureOptimizer
from fedcore.types import TensorType

# The batch's measures at some trainable weights.
Measure: TypeAlias = Callable[[Any], Measured]
# What a client gives in the end, and what it needs only on the way. Both are lists of arrays.
Own: TypeAlias = tuple[list[Any], list[Any]]


class Given(NamedTuple):
    """What a client starts from, as flat lists."""

    trainable: list[Any]
    others: list[Any]
    hparams: list[Any]
    correction: list[Any]
    # For a model that draws: the number of clients before it whose data begins alike.
    rank: list[Any]


@dataclasses.dataclass(frozen=True)
class Task:
    """This one evaluates. Equal tasks share their compiled programs."""

    is_training: ClassVar[bool] = False

    def begin(self, given: Given) -> Own:
        return [], []

    def step(self, given: Given, own: Own, measure: Measure, size: Any) -> tuple[Own, Measured]:
        return own, measure(given.trainable)


@dataclasses.dataclass(frozen=True)
class Gradient(Task):
    """Gives the sum of all examples' gradients."""

    is_training = True

    def begin(self, given: Given) -> Own:
        return [
            jnp.zeros_like(x, jnp.promote_types(x.dtype, "float32")) for x in given.trainable
        ], []

    def step(self, given: Given, own: Own, measure: Measure, size: Any) -> tuple[Own, Measured]:
        def loss(weights: Any) -> tuple[Any, Measured]:
            return (measured := measure(weights)).loss, measured

        gradients, measured = jax.grad(loss, has_aux=True)(given.trainable)
        pairs = zip(own[0], gradients, strict=True)
        return ([total + size * x.astype(total.dtype) for total, x in pairs], []), measured


@dataclasses.dataclass(frozen=True)
class Descent(Task):
    """Gives the weights after a step for each batch."""

    is_training = True
    optimizer: PureOptimizer
    proximal_strength: float
    # The structure of the round's hyperparameters, as text.
    hparams: Any
    pack_hparams: Callable[[list[Any]], Any] = dataclasses.field(compare=False)

    def _start(self, given: Given) -> tuple[Any, Any]:
        specs = tuple(TensorType(x.dtype, x.shape) for x in given.trainable)
        with using(namespace.JAX):
            optimizer, state = self.optimizer.start(self.pack_hparams(given.hparams), specs)
        if isinstance(optimizer, Optax):
            hparams = optimizer.get_hparams(state)
            state = optimizer.set_hparams(optimizer.state_for(given.trainable), hparams)
        return optimizer, state

    def begin(self, given: Given) -> Own:
        return list(given.trainable), _arrays(self._start(given)[1])

    def step(self, given: Given, own: Own, measure: Measure, size: Any) -> tuple[Own, Measured]:
        def objective(weights: Any) -> tuple[Any, Measured]:
            measured, terms = measure(weights), []
            if self.proximal_strength:
                pairs = zip(weights, given.trainable, strict=True)
                terms += [self.proximal_strength / 2 * jnp.sum((x - x0) ** 2) for x, x0 in pairs]
            terms += [
                jnp.sum(x * slope) for x, slope in zip(weights, given.correction, strict=False)
            ]
            return sum(terms, measured.loss), measured

        (optimizer, first), (weights, slots) = self._start(given), own
        state = structure.pack_sequence_as(first, slots)
        (value, measured), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
        if isinstance(optimizer, Optax):
            state, new = optimizer.step(state, weights, gradients, value, lambda x: objective(x)[0])
        else:
            with using(namespace.JAX):
                state, new = optimizer.next(state, tuple(weights), tuple(gradients))
        new = [x.astype(old.dtype) for x, old in zip(new, weights, strict=True)]
        return (new, _arrays(state)), measured


def _arrays(state: Any) -> list[Any]:
    return [x if x is None else jnp.asarray(x) for x in structure.flatten(state)]
