"""Adafactor, which estimates a matrix's second moments from those of its rows and columns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedcore import checks, structure
from fedcore.arrays import namespace_of, xp
from fedcore.arrays.typing import Hparams, Specs, State, Tensor, Weights
from fedcore.learning.optimizers import base, rules
from fedcore.learning.optimizers.base import AnyOptimizer, Optimizer, Scalar, unconverted


def build_adafactor(
    learning_rate: Scalar,
    *,
    beta_2_decay: Scalar = -0.8,
    epsilon_1: Scalar = 1e-30,
    epsilon_2: Scalar = 1e-3,
    clip_threshold: Scalar = 1.0,
    relative_step: bool = True,
) -> AnyOptimizer:
    """Adafactor: `w -= rate * max(epsilon_2, rms(w)) * u / max(1, rms(u) / clip_threshold)`.

    `u` is `g / sqrt(v)`, where `v` is a moving average of `g**2 + epsilon_1`, factored over the
    last two axes.

    As in TFF its state also holds the full estimate, so it saves no memory.

    Args:
        learning_rate: `rate`, or its limit with `relative_step`.
        beta_2_decay: At most 0. Step `t` keeps `1 - t**beta_2_decay` of the average.
        epsilon_1: Keeps the divisor from 0.
        epsilon_2: Lets weights that are near 0 move.
        clip_threshold: The largest root mean square of `u`.
        relative_step: Whether `rate` at step `t` is `min(learning_rate, 1 / sqrt(t))`.

    Returns:
        An optimizer for the clients or the server.
    """
    hparams = rules.checked(
        learning_rate=learning_rate,
        beta_2_decay=beta_2_decay,
        epsilon_1=epsilon_1,
        epsilon_2=epsilon_2,
        clip_threshold=clip_threshold,
    )
    return _Adafactor({**hparams, "relative_step": checks.flag(relative_step, "relative_step")})


class Moments(NamedTuple):
    """The averages of a weight's rows, columns and elements. A vector has only the last."""

    r: Any
    c: Any
    v: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Adafactor(Optimizer[State, Weights, Hparams]):
    hparams: Mapping[str, Scalar]

    @unconverted
    def initialize(self, specs: Specs) -> State:
        moments = tuple(map(_first_moments, structure.flatten(specs)))
        return {"steps": 0.0, "moments": moments, "hparams": dict(self.hparams)}

    @unconverted
    def next(self, state: State, weights: Weights, gradients: Weights) -> tuple[State, Weights]:
        gradients = base.handle_indexed_slices_gradients(gradients)
        flat = base.flatten_like_weights(weights, gradients, "gradients")
        state = dict(base.as_mapping(state))
        steps, hparams = (
            namespace_of(flat).asarray(state["steps"], np.float32) + 1,
            self.get_hparams(state),
        )
        rows = [
            (w, Moments(*m)) if g is None else _step(hparams, steps, w, g, Moments(*m))
            for w, g, m in zip(structure.flatten(weights), flat, state["moments"], strict=True)
        ]
        state.update(steps=steps, moments=tuple(moments for _, moments in rows))
        return state, structure.pack_sequence_as(weights, [weight for weight, _ in rows])

    def get_hparams(self, state: State) -> Hparams:
        return dict(base.as_mapping(base.as_mapping(state)["hparams"]))

    def set_hparams(self, state: State, hparams: Hparams) -> State:
        changed = base.with_hparams(self.get_hparams(state), self.hparams, hparams)
        return {**base.as_mapping(state), "hparams": dict(changed)}


def _first_moments(spec: Specs) -> Moments:
    shape = list(spec.shape)
    factors = (shape[:-1], shape[:-2] + shape[-1:]) if len(shape) > 1 else ([0], [0])
    return Moments(*(rules.filled(spec, 0, size) for size in (*factors, shape)))


def _root_mean_square(tensor: Tensor) -> Tensor:
    return xp.sqrt(xp.mean(xp.square(tensor)))


def _step(
    hparams: Mapping[str, Scalar], steps: Tensor, weight: Tensor, gradient: Tensor, old: Moments
) -> tuple[Tensor, Moments]:
    space, dtype = namespace_of(gradient), xp.dtype(gradient)
    if dtype.itemsize < 4:
        wide = [xp.astype(tensor, np.float32) for tensor in (weight, gradient, *old)]
        weight, new = _step(hparams, steps, wide[0], wide[1], Moments(*wide[2:]))
        return xp.astype(weight, dtype), Moments(*(xp.astype(tensor, dtype) for tensor in new))
    h = {name: space.asarray(value, dtype) for name, value in hparams.items()}
    steps = xp.astype(steps, dtype)
    share = steps ** h["beta_2_decay"]
    squares = xp.square(gradient) + h["epsilon_1"]
    if len(xp.shape(squares)) > 1:
        rows = (1 - share) * old.r + share * xp.mean(squares, axis=-1)
        columns = (1 - share) * old.c + share * xp.mean(squares, axis=-2)
        relative = rows / xp.mean(rows, axis=-1, keepdims=True)
        new = Moments(
            rows, columns, xp.expand_dims(relative, axis=-1) * xp.expand_dims(columns, axis=-2)
        )
    else:
        new = old._replace(v=(1 - share) * old.v + share * squares)
    # An estimate can underflow where a row and a column have had no gradient.
    update = xp.where(new.v == 0, 0, gradient / xp.sqrt(new.v))
    update = update / xp.maximum(_root_mean_square(update) / h["clip_threshold"], 1)
    rate = h["learning_rate"]
    rate = xp.where(h["relative_step"] > 0, xp.minimum(rate, 1 / xp.sqrt(steps)), rate)
    return weight - rate * xp.maximum(h["epsilon_2"], _root_mean_square(weight)) * update, new
