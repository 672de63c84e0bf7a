"""An optimizer of Keras 2, legacy or not, as a pure step."""

import collections
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from fedcore import checks, structure
from fedcore.keras.legacy.internals import optimizers
from fedcore.keras.optimizers.keras_optimizer import Built, KerasOptimizer, State
from fedcore.keras.optimizers.traits import Traits
from fedcore.keras.typing import Gradient, Specs, StatefulOptimizer, Weight
from fedcore.learning.optimizers import base
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY
from fedcore.tensorflow.typing import Spec, Tensor

# The ways in which `minimize` lets an optimizer decide what the gradients are.
_GRADIENT_METHODS = (
    "minimize",
    "compute_gradients",
    "get_gradients",
    "_compute_gradients",
    "_get_gradients",
    "_transform_loss",
)


def _refuse_own_gradients(optimizer: object, argument: str) -> None:
    """TensorFlow Privacy's optimizers, for one, clip and add noise there."""
    for name in _GRADIENT_METHODS:
        is_class_own = any(
            name in vars(kind) and not kind.__module__.startswith("tf_keras.")
            for kind in type(optimizer).__mro__
        )
        if is_class_own or name in vars(optimizer):
            raise checks.invalid(
                argument,
                "an optimizer that only applies gradients",
                f"a {type(optimizer).__name__} with its own {name}",
                "fedcore takes the gradients itself, and cannot call that. Change them in "
                "apply_gradients instead.",
            )


class Keras2Optimizer(KerasOptimizer):
    scales_loss = False

    @staticmethod
    def is_usable(given: object, argument: str) -> bool:
        if not hasattr(given, "apply_gradients"):
            return False
        if hasattr(given, "inner_optimizer"):
            advice = "A mixed_float16 model's loss is scaled without it."
            raise checks.mismatch(argument, "an unwrapped optimizer", type(given).__name__, advice)
        _refuse_own_gradients(given, argument)
        return True

    def built(self, specs: Specs, fill: str = "zeros", values: Sequence[Tensor] = ()) -> Built:
        flat = structure.flatten(specs)
        pairs = zip(self.traits or [Traits()] * len(flat), flat, strict=True)
        weights = [_stand_in(traits, spec, i, fill) for i, (traits, spec) in enumerate(pairs)]
        return _Built(self._new_optimizer_for(weights, values), weights)


def _stand_in(traits: Traits, spec: Spec, index: int, fill: str) -> Weight:
    named = dataclasses.replace(traits, path=traits.path or f"weight_{index}")
    return named.tf_variable(lambda: getattr(tf, fill)(spec.shape, spec.dtype))


class _Built(Built):
    def __init__(self, optimizer: StatefulOptimizer, weights: list[Weight]) -> None:
        self._optimizer = optimizer
        self._weights = weights
        rate = optimizers.build(optimizer, weights)
        self._own = collections.OrderedDict()
        if isinstance(rate, tf.Variable):
            self._own[LEARNING_RATE_KEY] = rate
        self._own["variables"] = [v for v in optimizer.variables() if v is not rate]

    def loss_scale(self, state: State) -> None:
        return None

    def has_stepped(self, state: State) -> Tensor:
        pairs = zip(self._own["variables"], state["variables"], strict=True)
        return next(value for own, value in pairs if own is self._optimizer.iterations) > 0

    def step(
        self, state: State, weights: Sequence[Tensor], gradients: Sequence[Gradient]
    ) -> tuple[State, tuple[Tensor, ...]]:
        # Legacy optimizers refuse to constrain a weight whose gradient is sparse.
        gradients = [
            base.handle_indexed_slices_gradients(gradient) if weight.constraint else gradient
            for gradient, weight in zip(gradients, self._weights, strict=True)
        ]
        return super().step(state, weights, gradients)

    def _apply(self, gradients: Sequence[Gradient]) -> None:
        pairs = zip(gradients, self._weights, strict=True)
        self._optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
