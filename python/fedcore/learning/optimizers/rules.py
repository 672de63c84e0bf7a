"""The built-in optimizers. Each is a rule for one weight, its gradient and its slots."""

import collections
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedcore import structure
from fedcore.arrays import Tensor, namespace_of, stacks, xp
from fedcore.arrays.namespace import Shape
from fedcore.arrays.stacked import Stacked
from fedcore.arrays.typing import Hparams, Specs, State, Weights
from fedcore.learning.optimizers import base
from fedcore.learning.optimizers.base import AnyOptimizer, Optimizer, Scalar, unconverted
from fedcore.types import tensors
from fedcore.types.nests import Where
from fedcore.types.tensors import DType

_RANGES: Mapping[str, tuple[float, float, str]] = {
    **dict.fromkeys(("momentum", "beta_1", "beta_2", "decay"), (0, 1, "from 0 to 1")),
    "beta_2_decay": (-math.inf, 0, "of at most 0"),
    "clip_threshold": (math.ulp(0), math.inf, "above 0"),
}
_LEAST_FLOAT16 = 2.0**-24


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Optimizer[State, Weights, Hparams]):
    """`update(scalars, weight, gradient, *slots)` gives the new weight and slots."""

    update: Callable[..., tuple[Tensor, ...]]
    hparams: Mapping[str, Scalar]
    # The value that fills each slot at first.
    slots: Mapping[str, Scalar] = dataclasses.field(default_factory=dict)
    corrects_bias: bool = False

    @property
    def is_plain_sgd(self) -> bool:
        return self.update is _sgd

    @unconverted
    def initialize(self, specs: Specs) -> State:
        state = collections.OrderedDict(self.hparams)
        if self.corrects_bias:
            state["step"] = 0
        for name, first in self.slots.items():
            state[name] = structure.map_structure(functools.partial(filled, value=first), specs)
        if "weight_decay" in state:
            state.move_to_end("weight_decay")  # where TFF has it
        return state

    @unconverted
    def next(self, state: State, weights: Weights, gradients: Weights) -> tuple[State, Weights]:
        gradients = base.handle_indexed_slices_gradients(gradients)
        state = base.as_mapping(state)
        columns = [
            structure.flatten(weights),
            base.flatten_like_weights(weights, gradients, "gradients"),
            *(
                base.flatten_like_weights(weights, state[n], f"state, field {n}")
                for n in self.slots
            ),
        ]
        space, scalars = namespace_of(*columns), dict(self.get_hparams(state))
        if self.corrects_bias:
            state["step"] = state["step"] + 1
            names = ("beta_1", "beta_2", "step")
            beta_1, beta_2, step = (space.asarray(state[name], np.float32) for name in names)
            scalars["correction"] = space.sqrt(1 - beta_2**step) / (1 - beta_1**step)

        @functools.cache
        def scalars_as(dtype: DType) -> dict[str, Tensor]:
            return {name: space.asarray(value, dtype) for name, value in scalars.items()}

        def update(weight: Tensor, gradient: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
            if gradient is None:
                return (weight, *slots)
            given = list(map(space.asarray, (weight, gradient, *slots)))
            if (dtype := xp.dtype(gradient)).itemsize >= 4:
                return self.update(scalars_as(dtype), *given)
            # In bfloat16 a decay of 0.999 is 1, and in float16 a small gradient's square is 0.
            wide = (xp.astype(tensor, np.float32) for tensor in given)
            new = list(self.update(scalars_as(np.dtype(np.float32)), *wide))
            if dtype == np.float16 and "preconditioner" in self.slots:
                new[-1] = xp.maximum(new[-1], _LEAST_FLOAT16)
            return tuple(xp.astype(tensor, dtype) for tensor in new)

        rows = stacks.map_rows(update, *columns)
        new_weights, *new_slots = (
            structure.pack_sequence_as(weights, [row[column] for row in rows])
            for column in range(1 + len(self.slots))
        )
        state.update(zip(self.slots, new_slots, strict=True))
        return state, new_weights

    def get_hparams(self, state: State) -> Hparams:
        state = base.as_mapping(state)
        return collections.OrderedDict((name, state[name]) for name in self.hparams)

    def set_hparams(self, state: State, hparams: Hparams) -> State:
        return base.with_hparams(state, self.hparams, hparams)


def filled(spec: Specs, value: Scalar, shape: Shape | None = None) -> Tensor:
    """In the library and the dtype of `spec`, and by default in its shape."""
    space = namespace_of(spec)
    return space.full(tuple(spec.shape) if shape is None else shape, value, space.dtype(spec))


def _is_traced(value: object) -> bool:
    """Whether it stands for a number that is not known yet."""
    is_symbolic = tensors.tensorflow_class("is_symbolic_tensor")
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", Stacked)
    return bool(is_symbolic and is_symbolic(value)) or isinstance(value, Stacked | tracer)


def checked(**numbers: Any) -> dict[str, Scalar]:
    for name, value in numbers.items():
        if _is_traced(value):
            continue
        if not hasattr(value, "__float__"):
            advice = "For a schedule, use schedule_learning_rate." if callable(value) else ""
            raise Where(name).mismatch("a number", repr(value), advice)
        lowest, highest, expected = _RANGES.get(name, (0, math.inf, "of at least 0"))
        if not lowest <= float(value) <= highest:
            raise ValueError(f"{name}: expected a number {expected}, found {value}.")
    # As an int, it would become an int32 field of the state, which no fraction could replace.
    return {name: float(v) if isinstance(v, int | np.integer) else v for name, v in numbers.items()}


def _sgd(h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    return (weight - h["learning_rate"] * gradient,)


def _momentum(
    h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor, velocity: Tensor
) -> tuple[Tensor, ...]:
    velocity = h["momentum"] * velocity + gradient
    return weight - h["learning_rate"] * velocity, velocity


def _adagrad(
    h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    squares = squares + xp.square(gradient)
    return weight - h["learning_rate"] * gradient / xp.sqrt(squares + h["epsilon"]), squares


def _average(old: Tensor, new: Tensor, decay: Tensor) -> Tensor:
    return old + (new - old) * (1 - decay)


def _rmsprop(
    h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    squares = _average(squares, xp.square(gradient), h["decay"])
    return weight - h["learning_rate"] * gradient / (xp.sqrt(squares) + h["epsilon"]), squares


def _moment_step(
    h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    mean = _average(mean, gradient, h["beta_1"])
    step = h["learning_rate"] * h["correction"] * mean / (xp.sqrt(squares) + h["epsilon"])
    return weight - step, mean, squares


def _adam(
    h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    squares = _average(squares, xp.square(gradient), h["beta_2"])
    return _moment_step(h, weight, gradient, mean, squares)


def _adamw(
    h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    decayed = weight - h["learning_rate"] * h["weight_decay"] * weight
    return _adam(h, decayed, gradient, mean, squares)


def _yogi(
    h: Mapping[str, Tensor], weight: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    square = xp.square(gradient)
    squares = squares + (1 - h["beta_2"]) * xp.sign(square - squares) * square
    return _moment_step(h, weight, gradient, mean, squares)


def _with_moments(
    update: Callable[..., tuple[Tensor, ...]], first_preconditioner: Scalar, **hparams: Scalar
) -> Rule:
    slots = {"accumulator": 0.0, "preconditioner": first_preconditioner}
    return Rule(update, checked(**hparams), slots, corrects_bias=True)


def build_sgdm(learning_rate: Scalar = 0.01, momentum: Scalar | None = None) -> AnyOptimizer:
    """Gradient descent: `a = momentum * a + g`, then `w -= learning_rate * a`.

    Args:
        learning_rate: The size of a step.
        momentum: From 0 to 1. With None or 0, the state has no `a`.

    Returns:
        An optimizer for the clients or the server.

    Examples:
        >>> sgd = tff.learning.optimizers.build_sgdm(0.5)
        >>> state = sgd.initialize(tf.TensorSpec([]))
        >>> state, weight = sgd.next(state, tf.constant(3.0), tf.constant(2.0))
        >>> print(weight.numpy())
        2.0
    """
    if momentum is None or (not _is_traced(momentum) and momentum == 0):
        return Rule(_sgd, checked(learning_rate=learning_rate))
    hparams = checked(learning_rate=learning_rate, momentum=momentum)
    return Rule(_momentum, hparams, {"accumulator": 0.0})


def build_adagrad(
    learning_rate: Scalar, initial_preconditioner_value: Scalar = 0.1, epsilon: Scalar = 1e-7
) -> AnyOptimizer:
    """Adagrad: `p += g**2`, then `w -= learning_rate * g / sqrt(p + epsilon)`.

    Args:
        learning_rate: The size of a step.
        initial_preconditioner_value: The first value of `p`.
        epsilon: Keeps the divisor from 0.

    Returns:
        An optimizer for the clients or the server.
    """
    checked(initial_preconditioner_value=initial_preconditioner_value)
    hparams = checked(learning_rate=learning_rate, epsilon=epsilon)
    return Rule(_adagrad, hparams, {"preconditioner": initial_preconditioner_value})


def build_rmsprop(
    learning_rate: Scalar, decay: Scalar = 0.9, epsilon: Scalar = 1e-7
) -> AnyOptimizer:
    """RMSprop: `w -= learning_rate * g / (sqrt(p) + epsilon)`, `p` a moving average of `g**2`.

    Args:
        learning_rate: The size of a step.
        decay: How much of `p` each step keeps, from 0 to 1.
        epsilon: Keeps the divisor from 0.

    Returns:
        An optimizer for the clients or the server.
    """
    hparams = checked(learning_rate=learning_rate, decay=decay, epsilon=epsilon)
    return Rule(_rmsprop, hparams, {"preconditioner": 0.0})


def build_adam(
    learning_rate: Scalar, beta_1: Scalar = 0.9, beta_2: Scalar = 0.999, epsilon: Scalar = 1e-7
) -> AnyOptimizer:
    """Adam: `w -= learning_rate * c * a / (sqrt(p) + epsilon)`.

    `a` and `p` are moving averages of `g` and `g**2`, and at step `t` the bias correction `c` is
    `sqrt(1 - beta_2**t) / (1 - beta_1**t)`.

    Args:
        learning_rate: The size of a step.
        beta_1: How much of the average of `g` each step keeps, from 0 to 1.
        beta_2: The same for `g**2`.
        epsilon: Keeps the divisor from 0.

    Returns:
        An optimizer for the clients or the server.
    """
    return _with_moments(
        _adam, 0.0, learning_rate=learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon
    )


def build_adamw(
    learning_rate: Scalar,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-7,
    weight_decay: Scalar = 0.004,
) -> AnyOptimizer:
    """Adam that also subtracts `learning_rate * weight_decay * w` in each step.

    Args:
        learning_rate: The size of a step.
        beta_1: How much of the average of `g` each step keeps, from 0 to 1.
        beta_2: The same for `g**2`.
        epsilon: Keeps the divisor from 0.
        weight_decay: How fast the weights shrink.

    Returns:
        An optimizer for the clients or the server.
    """
    moments = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    return _with_moments(
        _adamw, 0.0, learning_rate=learning_rate, **moments, weight_decay=weight_decay
    )


def build_yogi(
    learning_rate: Scalar,
    beta_1: Scalar = 0.9,
    beta_2: Scalar = 0.999,
    epsilon: Scalar = 1e-3,
    initial_preconditioner_value: Scalar = 1e-6,
) -> AnyOptimizer:
    """Adam with the additive rule `p += (1 - beta_2) * sign(g**2 - p) * g**2`.

    Args:
        learning_rate: The size of a step.
        beta_1: How much of the average of `g` each step keeps, from 0 to 1.
        beta_2: The same for `g**2`.
        epsilon: Keeps the divisor from 0.
        initial_preconditioner_value: The first value of `p`.

    Returns:
        An optimizer for the clients or the server.
    """
    checked(initial_preconditioner_value=initial_preconditioner_value)
    moments = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    return _with_moments(
        _yogi, initial_preconditioner_value, learning_rate=learning_rate, **moments
    )
