"""Tells apart clients whose data begins alike, since a client's random keys come from its data."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcore.runtime import global_generators, passes
from fedcore.runtime.eager import EagerPass, Leaf
from fedcore.runtime.language import Values
from fedcore.runtime.plan.steps import Slot
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.values.columns import Column
from fedcore.types import SequenceType
from fedcore.types.arrays import Array

_CHUNK_BYTES = 8 << 20
# The key under which a run's chunks find its `_Twins` among the values.
_TWINS: Any = object()

_running: contextvars.ContextVar[Callable[[], Array]] = contextvars.ContextVar("fedcore_twins")


def ranks_in_chunk() -> Array:
    """For each client of the running chunk: how many before it in the cohort are its twins."""
    return _running.get(lambda: np.zeros(1, np.uint64))()


class PassWithTwins(EagerPass):
    """One whose functions can ask for `ranks_in_chunk`."""

    def run(self, values: Values, clients: range, threads: int) -> list[Any]:
        data = [values[x] for x in self.step.block.parameters if isinstance(x.type, SequenceType)]
        return super().run({**values, _TWINS: _Twins(data, len(clients))}, clients, threads)

    def _outputs(self, values: Values, rows: range) -> dict[Slot, Leaf]:
        token = _running.set(lambda: values[_TWINS].ranks()[rows.start : rows.stop])
        try:
            return super()._outputs(values, rows)
        finally:
            _running.reset(token)


class _Twins:
    """Those of one cohort. It reads their first batches, if something draws random numbers."""

    def __init__(self, data: Sequence[Column], count: int) -> None:
        self._data, self._count = data, count
        self._ranks: Array | None = None

    def ranks(self) -> Array:
        if self._ranks is None:
            # Data sets are read under this lock, and a caller may hold it: another could deadlock.
            with global_generators.lock:
                if self._ranks is None:
                    self._ranks = self._found()
        return self._ranks

    def _found(self) -> Array:
        marks, everyone = np.zeros(self._count, np.uint64), range(self._count)
        for column in self._data:
            for rows in passes.chunks(everyone, column.sizes(), 4096, _CHUNK_BYTES):
                _mark(marks[rows.start : rows.stop], column.chunk(rows.start, rows.stop))
        order, ranks = np.argsort(marks, kind="stable"), np.empty(self._count, np.uint64)
        ranks[order] = np.arange(len(order)) - marks[order].searchsorted(marks[order])
        return ranks


def _mark(marks: Array, column: Column) -> None:
    is_marked = np.zeros(len(marks), bool)
    for members, leaves in ClientBatches(column, most=1).turns():
        if (is_new := ~is_marked[members]).any():
            numbers = [leaf for leaf in leaves if not leaf.dtype.hasobject]
            marks[members[is_new]] = keys_after(marks[members], numbers)[is_new]
            is_marked[members] = True
        if is_marked.all():
            return


def keys_after(keys: Array, leaves: Sequence[Array]) -> Array:
    """Each client's key, mixed with its rows of `leaves`."""
    for leaf in leaves:
        words = np.ascontiguousarray(leaf).reshape(len(leaf), -1)
        words = words.view(np.uint8 if leaf.itemsize % 4 else np.uint32)
        keys = mixed(keys + np.einsum("ij,j->i", words, _factors(words.shape[1])))
    return keys


@functools.lru_cache(maxsize=16)
def _factors(count: int) -> Array:
    return mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def mixed(words: Array) -> Array:
    """A bijection of uint64s in which each bit moves all others: the finalizer of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
