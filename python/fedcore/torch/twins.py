"""Tells apart clients whose data begins alike, since a client's random keys come from its data."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedcore.runtime import passes
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.values.columns import Column
from fedcore.torch import randomness
from fedcore.types.arrays import Array

_CHUNK_BYTES = 8 << 20

_running: contextvars.ContextVar[Callable[[], Array]] = contextvars.ContextVar("fedcore_twins")


def ranks_in_chunk() -> Array:
    """For each client of the running chunk: how many before it in the cohort are its twins."""
    return _running.get(lambda: np.zeros(1, np.uint64))()


class Twins:
    """Those of one cohort. It reads their first batches, if something draws random numbers."""

    def __init__(self, data: Sequence[Column], count: int) -> None:
        self._data, self._count, self._lock = data, count, threading.Lock()
        self._ranks: Array | None = None

    @contextlib.contextmanager
    def running(self, rows: range) -> Iterator[None]:
        token = _running.set(lambda: self._of_all()[rows.start : rows.stop])
        try:
            yield
        finally:
            _running.reset(token)

    def _of_all(self) -> Array:
        with self._lock:
            if self._ranks is None:
                marks = np.zeros(self._count, np.uint64)
                for column in self._data:
                    for rows in passes.chunks(
                        range(self._count), column.sizes(), 4096, _CHUNK_BYTES
                    ):
                        _mark(marks[rows.start : rows.stop], column.chunk(rows.start, rows.stop))
                order = np.argsort(marks, kind="stable")
                self._ranks = np.empty(self._count, np.uint64)
                self._ranks[order] = np.arange(len(order)) - marks[order].searchsorted(marks[order])
            return self._ranks


def _mark(marks: Array, column: Column) -> None:
    is_marked = np.zeros(len(marks), bool)
    for members, leaves in ClientBatches(column).turns():
        if not is_marked[members[0]]:
            numbers = [leaf for leaf in leaves if not leaf.dtype.hasobject]
            marks[members], is_marked[members] = (
                randomness.keys_after(marks[members], numbers),
                True,
            )
        if is_marked.all():
            return
