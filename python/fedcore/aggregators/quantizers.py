"""Encoders of one tensor, in the form of TensorFlow Model Optimization's `GatherEncoder`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

from fedcore.aggregators import nested, value_types
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, State, Tensor
from fedcore.types import TensorType


class Encoder(Protocol):
    """Each method is TensorFlow code, or in those below part of a formula.

    The parameters are made at the server, once a round.
    """

    @property
    def state_update_aggregation_modes(self) -> Sequence[Any]:
        """For each of `encode`'s state updates, a member named SUM, MIN or MAX of an enum."""

    def initial_state(self) -> State: ...

    def get_params(self, state: State, /) -> tuple[Nest, Nest, Nest]:
        """The parameters of `encode`, `decode_before_sum` and `decode_after_sum`."""

    def encode(self, tensor: Any, params: Nest, /) -> tuple[Nest, Sequence[Nest]]:
        """What a client sends, and its updates of the state."""

    def decode_before_sum(self, encoded: Nest, params: Nest, /) -> Nest: ...

    def decode_after_sum(self, total: Nest, params: Nest, count: Any, /) -> Nest: ...

    def update_state(self, state: State, updates: Sequence[Nest], /) -> State: ...


class Unchanged:
    """Sends the tensor as it is."""

    state_update_aggregation_modes = ()

    def initial_state(self) -> State:
        return ()

    def get_params(self, state: State) -> tuple[Nest, Nest, Nest]:
        return (), (), ()

    def encode(self, tensor: Tensor, params: Nest) -> tuple[Nest, Sequence[Tensor]]:
        return tensor, ()

    def decode_before_sum(self, encoded: Tensor, params: Nest) -> Tensor:
        return encoded

    def decode_after_sum(self, total: Tensor, params: Nest, count: Tensor) -> Tensor:
        return total

    def update_state(self, state: State, updates: Sequence[Nest]) -> State:
        return state


@dataclasses.dataclass(frozen=True)
class Uniform(Unchanged):
    """Rounds to `2**bits` levels between `bounds`, or else between the tensor's own extremes."""

    kind: TensorType
    bits: int
    bounds: tuple[float, float] | None
    is_stochastic: bool

    @property
    def packed_bytes(self) -> int:
        """The size of a message. Packing the levels would change no result, so it is not done."""
        extremes = 0 if self.bounds else 2 * self.kind.dtype.itemsize
        return math.ceil(value_types.size(self.kind) * self.bits / 8) + extremes

    def encode(self, tensor: Tensor, params: Nest) -> tuple[Nest, Sequence[Tensor]]:
        wide, top = nested.widened(tensor), 2**self.bits - 1
        if self.bounds:
            low, high = (xp.asarray(bound, xp.dtype(wide)) for bound in self.bounds)
        else:
            low, high = xp.min(wide), xp.max(wide)
        step = high / top - low / top
        scaled = xp.maximum(xp.minimum(xp.divide_no_nan(wide - low, step), top), 0)
        return (round_at_random(scaled) if self.is_stochastic else xp.round(scaled), low, step), ()

    def decode_before_sum(self, encoded: Nest, params: Nest) -> Tensor:
        levels, low, step = encoded
        return xp.astype(levels * step + low, self.kind.dtype)


def round_at_random(tensor: Tensor) -> Tensor:
    """Each element rounded up or down to a whole number, so that its expected value is kept."""
    below = xp.floor(tensor)
    return below + xp.astype(xp.chances(tensor) < tensor - below, xp.dtype(tensor))
