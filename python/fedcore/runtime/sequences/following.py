"""Many clients' sequences, and the walk through their steps that gives their elements."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcore import _core
from fedcore.runtime.sequences import tensors
from fedcore.runtime.sequences.elements import Each, Elements
from fedcore.runtime.sequences.steps import Pass, Reads, Size, Step
from fedcore.runtime.sequences.tensors import INDEX_BYTES, MAX_BYTES, Tensors
from fedcore.types.arrays import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Elements before any step. A client has a run of those at `order`, or of the places."""

    tensors: Sequence[Tensors]
    # About what one element takes.
    element_bytes: float
    order: Array | None = None
    # Whether it holds a population, and not one dataset.
    is_shared: bool = False

    @classmethod
    def of(cls, found: Sequence[Tensors]) -> Table:
        """One dataset's own."""
        size = sum(item.nbytes + sum(map(tensors.text_bytes, item.tables)) for item in found)
        return cls(found, size / max(len(found[0]), 1))

    @functools.cached_property
    def arrays(self) -> tuple[Any, ...] | None:
        """For each tensor, an array with a row for each element, if it is held so."""
        is_plain = all(item.starts is None and item.order is None for item in self.tensors)
        return tuple(item.tables[0] for item in self.tensors) if is_plain else None


def joined(tables: Sequence[Table]) -> tuple[Table, Array]:
    """Datasets' own tables as one, and where the elements of each begin. No row is copied."""
    size = sum(table.element_bytes for table in tables) / len(tables)
    if tables[0].arrays is not None:
        leaves = zip(*[table.arrays or () for table in tables], strict=True)
        found = [Tensors(tensors.ManyTables(each)) for each in leaves]
        return Table(found, size), np.arange(len(tables)) << _core.ROW_BITS
    found = list(map(tensors.joined, zip(*(table.tensors for table in tables), strict=True)))
    counts = np.array([len(table.tensors[0]) for table in tables])
    return Table(found, size), tensors.starts_of(counts)


@dataclasses.dataclass(frozen=True, eq=False)
class Sequences:
    """Client `i` has `counts[j]` of the table's elements from `firsts[j]`, for `j = clients[i]`.

    They go through the steps, which take the `numbers` in turn. Each of those is one number, or an
    array with one for each client.
    """

    table: Table
    firsts: Array
    counts: Array
    clients: Array
    steps: tuple[Step, ...] = ()
    numbers: tuple[Array, ...] = ()

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, index: slice | Array) -> Sequences:
        numbers = tuple(x[index] if x.ndim else x for x in self.numbers)
        return Sequences(
            self.table, self.firsts, self.counts, self.clients[index], self.steps, numbers
        )

    def then(self, steps: Sequence[Step], numbers: Sequence[Any]) -> Sequences:
        more = (np.asarray(x, np.int64) for x in numbers)
        return dataclasses.replace(
            self, steps=(*self.steps, *steps), numbers=(*self.numbers, *more)
        )

    def numbers_of_steps(self) -> list[Sequence[Array]]:
        remaining = iter(self.numbers)
        return [list(itertools.islice(remaining, step.width)) for step in self.steps]

    def size(self, most: Each = math.inf) -> tuple[Size, Array]:
        """Of each client's first `most` elements; and about the bytes that they take on the way."""
        pairs = list(zip(self.steps, self.numbers_of_steps(), strict=True))
        wanted = [most]
        for step, numbers in reversed(pairs):
            wanted.append(step.needs(wanted[-1], numbers))
        size = Size(np.minimum(self.counts[self.clients], wanted.pop()), self.table.element_bytes)
        peak: Any = 0
        for step, numbers in pairs:
            size = step.size(size, numbers)
            size = size._replace(length=np.minimum(size.length, wanted.pop()))
            if not step.only_chooses:
                peak = np.maximum(peak, size.length * (size.element_bytes + INDEX_BYTES))
        peak = np.maximum(peak, size.length * (size.element_bytes + INDEX_BYTES))
        return size, np.minimum(peak, MAX_BYTES).astype(np.int64)

    def passes(
        self,
        count: int,
        most: Each = math.inf,
        places: Array | None = None,
        words: Mapping[Any, Array] | None = None,
    ) -> list[Elements]:
        """The first `most` elements of each of the first passes. Raises `CannotPackError`.

        The clients' `places` in their cohort and the call's `words` decide the keys of functions.
        """
        walk = _Walk(self, np.arange(len(self)) if places is None else places, words or {})
        return [walk.read(most).first(most) for _ in range(count)]


class _Walk:
    """Each step waits on a stack for the one before it, so a long chain does not recurse."""

    def __init__(self, sequences: Sequences, places: Array, words: Mapping[Any, Array]) -> None:
        self._sequences, self._places, self._words = sequences, places, words
        steps = sequences.steps
        self._numbers = sequences.numbers_of_steps()
        self._first_change = next((i for i, step in enumerate(steps) if step.changes), len(steps))
        self._earlier = np.zeros((len(steps), len(sequences)), np.int64)

    def read(self, wanted: Each) -> Elements:
        waiting: list[tuple[Reads, Any]] = []
        who: Any = slice(None)
        found = None
        while True:
            if found is None:
                index = len(self._numbers) - len(waiting) - 1
                if index < 0:
                    found = self._rows(who)
                else:
                    waiting.append((self._start(index, wanted, who), who))
            if not waiting:
                assert found is not None
                return found
            reads, who = waiting[-1]
            try:
                wanted, some = reads.send(found)  # type: ignore[arg-type]
            except StopIteration as end:
                found = end.value
                waiting.pop()
            else:
                found = None
                if some is not None:
                    who = some if isinstance(who, slice) else who[some]

    def _rows(self, who: Any) -> Elements:
        whole = self._sequences
        firsts, counts = (x.take(whole.clients[who]) for x in (whole.firsts, whole.counts))
        return Elements(whole.table.tensors, firsts, counts, whole.table.order)

    def _start(self, index: int, wanted: Each, who: Any) -> Reads:
        step, earlier = self._sequences.steps[index], self._earlier[index, who]
        if step.changes:
            earlier = earlier.copy()
            self._earlier[index, who] += 1
        numbers = [x[who] if x.ndim else x for x in self._numbers[index]]
        input_changes = index > self._first_change
        return step.run(
            Pass(numbers, wanted, earlier, self._places[who], input_changes, self._words)
        )
