"""Reductions that need every client's value: all of them, and the mean of their middle ranks."""

from collections.abc import Sequence

import numpy as np

from fedcore.runtime.language import Buffer
from fedcore.runtime.reducers.base import Reducer
from fedcore.runtime.values.columns import Column
from fedcore.types import TensorType
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape

# The coordinates are ranked in blocks of about this many elements, which bounds the temporaries.
_BLOCK_ELEMENTS = 1 << 20


class Gather(Reducer[list[Array]]):
    """Its members are a value and whether it counts."""

    name = "gather"

    def __init__(self, kind: TensorType) -> None:
        self._kind = kind

    def start(self, parameters: Sequence[Buffer]) -> list[Array]:
        return []

    def digest(
        self, parameters: Sequence[Buffer], members: Sequence[Column], first: int
    ) -> list[Array]:
        values, votes = (column.stacked() for column in members)
        return [values if votes.all() else values[votes]]

    def merge(
        self, parameters: Sequence[Buffer], earlier: list[Array], later: list[Array]
    ) -> list[Array]:
        earlier.extend(later)
        return earlier

    def finish(self, state: list[Array]) -> list[Buffer]:
        return [np.concatenate([np.empty((0, *known_shape(self._kind)), self._kind.dtype), *state])]


class TrimmedMean(Gather):
    """A `fraction` of 0.5 gives the median."""

    name = "rank"
    ignores_order = True

    def __init__(self, kind: TensorType, fraction: float) -> None:
        super().__init__(kind)
        self._fraction = fraction

    def finish(self, state: list[Array]) -> list[Buffer]:
        result = np.full(known_shape(self._kind), np.nan)
        chunks = [chunk.reshape(len(chunk), result.size) for chunk in state]
        count = sum(map(len, chunks))
        dropped = min(int(self._fraction * count), (count - 1) // 2)
        width = max(_BLOCK_ELEMENTS // max(count, 1), 1)
        dtype = np.float64 if self._kind.dtype == np.float64 else np.float32
        with np.errstate(all="ignore"):
            for start in range(0, result.size if count else 0, width):
                columns = np.concatenate([chunk[:, start : start + width] for chunk in chunks])
                rows = np.ascontiguousarray(columns.T, dtype)
                # NaN comes last.
                rows.sort()
                kept = rows[:, dropped : count - dropped]
                # Divided first, since a sum of float64s could overflow.
                shares = np.divide(kept, kept.shape[1], dtype=np.float64)
                result.reshape(-1)[start : start + width] = shares.sum(1)
            return [result.astype(self._kind.dtype)]
