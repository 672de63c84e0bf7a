"""The interface of a reduction, and the one that only keeps what it is given."""

import abc
from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from fedcore.runtime.language import Buffer
from fedcore.runtime.values import columns
from fedcore.runtime.values.columns import Column
from fedcore.types.core import LeafType

_State = TypeVar("_State")


class Reducer(abc.ABC, Generic[_State]):
    """`digest` runs on many chunks at once; `absorb` then takes them in the clients' order.

    That fixed order makes a result the same, bit for bit, however the threads are scheduled.
    `parameters` are the buffers of the step's parameter slots.
    """

    name: str
    # Whether the order of the clients changes at most the rounding. A digest is then a state.
    ignores_order = False
    # Whether `digest` gains from a chunk for each thread. Most kernels start threads of their own.
    wants_split = False

    @abc.abstractmethod
    def start(self, parameters: Sequence[Buffer]) -> _State:
        """The state for no clients."""

    def digest(
        self, parameters: Sequence[Buffer], members: Sequence[Column], first: int
    ) -> _State | Sequence[Column]:
        """What `absorb` needs of one chunk's columns. `first` is its first client's index."""
        return members

    def absorb(
        self, parameters: Sequence[Buffer], state: _State, digest: Any, clients: range, plain: bool
    ) -> _State:
        """The state after one more chunk."""
        return self.merge(parameters, state, digest)

    @abc.abstractmethod
    def merge(self, parameters: Sequence[Buffer], earlier: _State, later: _State) -> _State:
        """The state of two consecutive groups of clients."""

    @abc.abstractmethod
    def finish(self, state: _State) -> list[Buffer]:
        """The step's outputs."""


# A pass holds reducers with states of all kinds.
AnyReducer: TypeAlias = Reducer[Any]


class Collect(Reducer[list[Column]]):
    """Keeps a column, for a result or for a later pass."""

    name = "keep"

    def __init__(self, kind: LeafType) -> None:
        self._kind = kind

    def start(self, parameters: Sequence[Buffer]) -> list[Column]:
        return []

    def merge(
        self, parameters: Sequence[Buffer], earlier: list[Column], later: list[Column]
    ) -> list[Column]:
        earlier.extend(later)
        return earlier

    def finish(self, state: list[Column]) -> list[Buffer]:
        return [columns.concatenate(self._kind, state)]
