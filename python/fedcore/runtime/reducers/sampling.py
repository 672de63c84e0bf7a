"""A uniform sample of the clients: those with the highest random priorities."""

from collections.abc import Sequence

import numpy as np

from fedcore.runtime.language import Buffer
from fedcore.runtime.reducers.base import Reducer
from fedcore.runtime.sequences.steps import splitmix
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import Column, host_array
from fedcore.types import TensorType
from fedcore.types.arrays import Array


class _Candidates:
    """Pieces of a column of priorities and of one for each tensor, in the clients' order."""

    def __init__(self, piece: list[Array]) -> None:
        self.pieces, self.count = [piece], len(piece[0])


class Sample(Reducer[_Candidates]):
    """Its members are the tensors, and then the flags of clients to leave out.

    Its parameter is a key. A client's priority follows from that and from its place in the cohort.
    """

    name = "sample"

    def __init__(self, kinds: Sequence[TensorType], size: int) -> None:
        self._kinds, self._size = kinds, size

    def start(self, parameters: Sequence[Buffer]) -> _Candidates:
        nothing = (layouts.pack([], kind)[0] for kind in self._kinds)
        return _Candidates([np.empty(0, np.uint64), *nothing])

    def digest(
        self, parameters: Sequence[Buffer], members: Sequence[Column], first: int
    ) -> _Candidates:
        key = splitmix(host_array(parameters[0]).astype(np.uint64), np.zeros(1, np.int64))
        arrays, tensors = [column.stacked() for column in members], len(self._kinds)
        places = np.flatnonzero(~np.any(arrays[tensors:], axis=0))
        priorities = splitmix(key, places + first)
        best = self._best(priorities)
        return _Candidates([priorities[best], *(x[places[best]] for x in arrays[:tensors])])

    def merge(
        self, parameters: Sequence[Buffer], earlier: _Candidates, later: _Candidates
    ) -> _Candidates:
        earlier.pieces += later.pieces
        earlier.count += later.count
        # Cut back only now and then, so that each client is copied a few times at most.
        return _Candidates(self._chosen(earlier)) if earlier.count > 2 * self._size else earlier

    def finish(self, state: _Candidates) -> list[Buffer]:
        priorities, *values = self._chosen(state)
        return [(priorities >> np.uint64(33)).astype(np.int32), *values]

    def _chosen(self, state: _Candidates) -> list[Array]:
        columns = list(map(np.concatenate, zip(*state.pieces, strict=True)))
        best = self._best(columns[0])
        return [column[best] for column in columns]

    def _best(self, priorities: Array) -> Array:
        is_kept = np.ones(len(priorities), bool)
        if (losers := len(priorities) - self._size) > 0:
            is_kept[np.argpartition(priorities, losers - 1)[:losers]] = False
        return is_kept
