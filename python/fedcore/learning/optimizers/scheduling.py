"""Learning rates that change from step to step."""

import collections
from collections.abc import Callable
from typing import Any

from fedcore import checks, structure
from fedcore.arrays import namespace_of
from fedcore.arrays.namespace import Namespace
from fedcore.arrays.typing import Hparams, Scalar, Specs, State, Tensor, Weights
from fedcore.learning.optimizers.base import (
    LEARNING_RATE_KEY,
    AnyOptimizer,
    Optimizer,
    as_mapping,
    unconverted,
)


def schedule_learning_rate(
    optimizer: AnyOptimizer, schedule_fn: Callable[[Any], Scalar]
) -> AnyOptimizer:
    """`optimizer` with the learning rate `schedule_fn(step)`, where `step` counts from 0.

    The server takes one step a round. A client starts again from 0 in every round.

    Args:
        optimizer: One with a `learning_rate` in its state.
        schedule_fn: From an int32 scalar to a rate, in the model's framework or in plain Python.

    Returns:
        An optimizer whose state holds `round_num` and the inner `optimizer`'s state.
    """
    checks.instance(optimizer, Optimizer, "optimizer", "A Keras optimizer takes a Keras schedule.")
    return _Scheduled(optimizer, schedule_fn)


class _Scheduled(Optimizer[State, Weights, Hparams]):
    def __init__(self, inner: AnyOptimizer, schedule: Callable[[Any], Scalar]) -> None:
        self._inner = inner
        self._schedule = schedule

    @unconverted
    def initialize(self, specs: Specs) -> State:
        state = self._inner.initialize(specs)
        if LEARNING_RATE_KEY not in state:
            raise KeyError(
                f"optimizer: expected a state with the key {LEARNING_RATE_KEY!r}, "
                f"found the keys {list(state)}."
            )
        return self._at(namespace_of(structure.flatten(specs)), 0, state)

    def next(self, state: State, weights: Weights, gradients: Weights) -> tuple[State, Weights]:
        state, space = as_mapping(state), namespace_of(structure.flatten(weights))
        # The rate in a checkpoint's state may be that of another schedule.
        state = self._at(space, state["round_num"], state["optimizer"])
        inner, weights = self._inner.next(state["optimizer"], weights, gradients)
        return self._at(space, state["round_num"] + 1, inner), weights

    def _at(self, space: Namespace, step: Tensor | int, inner: State) -> State:
        inner, step = as_mapping(inner), space.asarray(step)
        inner[LEARNING_RATE_KEY] = space.number_from(self._schedule, step)
        return collections.OrderedDict(round_num=step, optimizer=inner)
