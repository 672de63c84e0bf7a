"""The columns of a table: arrays, rows of unequal lengths, and arrays on disk."""

from __future__ import annotations

import functools
from typing import TypeAlias

import numpy as np

from fedcore.runtime.values import layouts
from fedcore.simulation.datasets.cells import stored
from fedcore.simulation.datasets.groups import count_within
from fedcore.simulation.datasets.lazy_arrays import LazyRows
from fedcore.types import tensors
from fedcore.types.arrays import Array


class UnevenRows:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, values: Array, offsets: Array) -> None:
        self.values, self.offsets = values, offsets
        self.dtype = values.dtype
        self.shape = (len(offsets) - 1, None, *values.shape[1:])

    @classmethod
    def of_lengths(cls, values: Array, lengths: Array) -> UnevenRows:
        return cls(values, np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64))

    @functools.cached_property
    def longest(self) -> int:
        return int(np.diff(self.offsets).max(initial=0))

    @property
    def row_bytes(self) -> int:
        return self.longest * self.values[:1].nbytes

    def take(self, rows: Array) -> UnevenRows:
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        taken = layouts.take_rows(self.values, np.repeat(starts, lengths) + count_within(lengths))
        return UnevenRows.of_lengths(stored(taken), lengths)

    def padded(self, starts: Array, stops: Array, widths: Array) -> Array:
        """The rows from each start to its stop, each padded to that run's width, end to end."""
        rows = np.repeat(starts, stops - starts) + count_within(stops - starts)
        room = np.repeat(widths, stops - starts)
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        within = count_within(lengths)
        filled = np.full((room.sum(), *self.values.shape[1:]), _filler(self.dtype), self.dtype)
        sources = np.repeat(self.offsets[rows], lengths) + within
        filled[np.repeat(room.cumsum() - room, lengths) + within] = self.values[sources]
        return filled

    def longest_of(self, starts: Array, stops: Array) -> Array:
        """The longest row in each run of rows. No run is empty."""
        lengths = np.append(np.diff(self.offsets), 0)
        return np.maximum.reduceat(lengths, np.stack([starts, stops], 1).ravel())[::2]


def _filler(dtype: tensors.DType) -> object:
    return b"" if dtype.hasobject else 0


Leaf: TypeAlias = Array | UnevenRows | LazyRows
