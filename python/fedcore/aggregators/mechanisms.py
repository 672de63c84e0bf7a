"""Noisy averages and quantile estimation, as formulas on their states.

The states have the fields that TFF's have, so code that reads or restores them carries over.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedcore.aggregators.noise import Noise
from fedcore.arrays import xp
from fedcore.arrays.typing import Scalar, State, Tensor

# NumPy's in a first state, and a tensor in a formula.
Float32: TypeAlias = Tensor | np.float32

_FLOAT32 = np.finfo(np.float32)
_ROUNDING = 4 * float(_FLOAT32.eps)


class GaussianState(NamedTuple):
    l2_norm_clip: Float32
    stddev: Float32


class AverageState(NamedTuple):
    numerator_state: State
    denominator: Float32


class QuantileState(NamedTuple):
    current_estimate: Any
    target_quantile: Float32
    learning_rate: Float32
    below_estimate_state: State


def noisy_average(total: Tensor, stddev: Scalar, denominator: Scalar, noise: Noise) -> Tensor:
    """`(total + noise) / denominator`, with new, independent Gaussian noise in every element."""
    dtype = xp.dtype(total)
    noisy = total + noise.normal(xp.shape(total), dtype) * xp.astype(stddev, dtype)
    return noisy / xp.astype(denominator, dtype)


def joint_multiplier(states: Sequence[GaussianState], built_with: float) -> Tensor:
    """The float64 multiplier of the one Gaussian mechanism that those of `states` amount to.

    If that is `built_with` but for the states' rounding, it is given exactly.
    """
    ratios = [
        xp.astype(clip, np.float64) / xp.astype(stddev, np.float64) for clip, stddev in states
    ]
    found = 1 / xp.sqrt(sum(map(xp.square, ratios)))
    exact = xp.asarray(built_with, np.float64)
    return xp.where(xp.abs(found - exact) <= _ROUNDING * exact, exact, found)


def scales(states: Sequence[GaussianState], built_with: float) -> tuple[Tensor, Tensor]:
    """The `joint_multiplier`, and the least clip."""
    return joint_multiplier(states, built_with), xp.min(xp.stack([clip for clip, _ in states]))


def quantile_state(
    estimate: float, quantile: float, learning_rate: float, noise: tuple[float, float] | None
) -> QuantileState:
    """`noise` is the standard deviation to add to the count, and the number to divide it by."""
    below: Any = ()
    if noise is not None:
        stddev, clients = map(np.float32, noise)
        below = AverageState(GaussianState(np.float32(0.5), stddev), clients)
    return QuantileState(
        np.float32(estimate), np.float32(quantile), np.float32(learning_rate), below
    )


def vote(record: Tensor, estimate: Tensor) -> Tensor:
    """1/2 if `record` is at most the estimate, else -1/2: half the sensitivity of 1 or 0."""
    return xp.astype(record <= estimate, np.float32) - 0.5


def after_exact_votes(state: QuantileState, votes: Tensor, count: Tensor) -> QuantileState:
    """The next state. A round without clients says nothing, so it changes nothing."""
    return _with_new_estimate(
        state, xp.where(count > 0, votes / count + 0.5, state.target_quantile)
    )


def after_noisy_votes(state: QuantileState, votes: Tensor, noise: Noise) -> QuantileState:
    """The next state, from the sum of the votes and the state's noise."""
    gaussian, clients = state.below_estimate_state
    return _with_new_estimate(state, noisy_average(votes, gaussian.stddev, clients, noise) + 0.5)


def _with_new_estimate(state: QuantileState, fraction_below: Tensor) -> QuantileState:
    excess = xp.clip(fraction_below, 0.0, 1.0) - state.target_quantile
    # NumPy's float32 exponential differs from one processor to another.
    factor = xp.exp(xp.astype(-state.learning_rate * excess, np.float64))
    estimate = state.current_estimate * xp.astype(factor, np.float32)
    # No factor would ever bring it back from zero or infinity.
    return state._replace(current_estimate=xp.clip(estimate, _FLOAT32.tiny, _FLOAT32.max))
