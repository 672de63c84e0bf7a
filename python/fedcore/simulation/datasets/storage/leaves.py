"""The columns of a table: arrays, rows of unequal lengths, and arrays on disk."""

from __future__ import annotations

import functools
from typing import TypeAlias

import numpy as np

from fedcore.runtime.sequences.tensors import Rows, Tensors
from fedcore.runtime.values import layouts
from fedcore.simulation.datasets.storage.cells import stored
from fedcore.simulation.datasets.storage.lazy_arrays import LazyRows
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


Leaf: TypeAlias = Array | UnevenRows | LazyRows


class _Converted:
    """An array whose rows TensorFlow takes only once they are `stored`."""

    def __init__(self, array: Array) -> None:
        self._array, self.dtype, self.shape = array, stored(array[:0]).dtype, array.shape

    def take(self, rows: Array) -> Array:
        return stored(layouts.take_rows(self._array, rows))


def _rows(array: Array | LazyRows) -> Rows:
    if isinstance(array, LazyRows):
        return array
    array = np.asarray(array)
    return array if stored(array[:0]).dtype == array.dtype else _Converted(array)


def as_tensors(leaf: Leaf) -> Tensors:
    """One for each row. Nothing is copied."""
    if isinstance(leaf, UnevenRows):
        offsets = leaf.offsets.astype(np.int64, copy=False)
        return Tensors([_rows(leaf.values)], offsets[:-1], offsets[1:])
    return Tensors([_rows(leaf)])
