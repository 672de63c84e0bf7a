"""Clients' sequences as NumPy arrays, for a language that runs eagerly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fedcore import _providers
from fedcore.runtime.sequences import streaming, turns
from fedcore.runtime.sequences.column import DatasetColumn, Reading, passes_of
from fedcore.runtime.sequences.elements import Elements
from fedcore.runtime.sequences.tensors import CannotPackError, Tensors, TooLargeError
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import Column, ListedSequences
from fedcore.types import SequenceType
from fedcore.types.arrays import Array


class Turn(NamedTuple):
    # The rising positions of the clients that take it. So it is everyone's if it has as many.
    members: Array
    # Each is `[len(members), ...]`.
    leaves: list[Array]


class ClientBatches:
    """A chunk's column of sequences. Each call of `each` or `turns` is one more pass over it.

    Leaves are in the order of the element type's. Every array is a contiguous copy that its
    receiver may write to or keep. Strings are `bytes` objects.
    """

    def __init__(self, column: Column, most: float = math.inf) -> None:
        """Elements after a client's first `most` are not wanted, and may be left out."""
        self._most = most
        self._column, self._kind = column, cast(SequenceType, column.kind)
        self._order = np.argsort(layouts.component_order(self._kind)).tolist()
        self._passes = itertools.count()
        # Those that are read through their language's own object, which counts its passes.
        self._buffers: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._column)

    def each(self) -> Iterator[Iterator[list[Array]]]:
        """For each client, its elements. They are copied as they are reached, some at a time."""
        number = next(self._passes)
        return (
            self._alone(client) if found is None else self._elements(found, client - part.start)
            for part, found in self._parts(range(len(self)), number)
            for client in part
        )

    def turns(self) -> Iterator[Turn]:
        """All the elements, each client's in order. Those of a turn have one shape."""
        return self._turns(next(self._passes))

    def _turns(self, number: int) -> Iterator[Turn]:
        for part, found in self._parts(range(len(self)), number):
            if found is None:
                for leaves in self._alone(part.start):
                    yield Turn(np.array(part), [leaf[None] for leaf in leaves])
                continue
            call, held = turns.of_everyone(found), self._in_order(found.tensors)
            members = call.members + part.start if part.start else call.members
            for start, stop in itertools.pairwise(call.edges.tolist()):
                chosen = call.elements[start:stop]
                yield Turn(members[start:stop], [_stacked(item.at(chosen)) for item in held])

    def _parts(self, clients: range, number: int) -> Iterator[tuple[range, Elements | None]]:
        """Consecutive clients with their elements in that pass, or one without."""
        if not clients:
            return
        is_all = len(clients) == len(self)
        column = self._column if is_all else self._column.chunk(clients.start, clients.stop)
        count = number + 1 if number and column.counts_passes else 0
        try:
            found = passes_of(column, Reading(self._kind, (), not count, self._most, count))[-1]
            found = found.settled()
        except CannotPackError as error:
            if len(clients) == 1:
                yield clients, None
                return
            size = -(-len(clients) // 2) if isinstance(error, TooLargeError) else 1
        else:
            yield clients, found
            return
        for start in range(0, len(clients), size):
            yield from self._parts(clients[start : start + size], number)

    def _alone(self, client: int) -> Iterator[list[Array]]:
        """The elements of one that cannot be packed."""
        column = self._column.chunk(client, client + 1)
        one = column.alike if isinstance(column, DatasetColumn) else None
        if one is not None and streaming.can_stream(one.sequences.steps):
            for block in streaming.blocks(one.sequences):
                yield from self._elements(block, 0)
            return
        if isinstance(column, ListedSequences):
            elements: Any = column.clients[0]
        else:
            datasets = _providers.datasets()
            if client not in self._buffers:
                self._buffers[client] = datasets.language.hold(column.item(0))
            elements = datasets.elements(self._buffers[client], self._kind)
        for element in elements:
            yield [array.copy() for array in self._in_order(element)]

    def _elements(self, found: Elements, client: int) -> Iterator[list[Array]]:
        first, count = int(found.firsts[client]), int(found.counts[client])
        own = [item.at(np.arange(first, first + count)) for item in self._in_order(found.tensors)]
        largest = sum(int(item.lengths.max(initial=0)) * item.row_bytes for item in own)
        step = max(streaming.BLOCK_BYTES // max(largest, 64), 1)
        for start in range(0, count, step):
            chosen = np.arange(start, min(start + step, count))
            yield from map(list, zip(*(_apart(item.at(chosen)) for item in own), strict=True))

    def _in_order(self, components: Sequence[Any]) -> list[Any]:
        return [components[index] for index in self._order]


def _stacked(alike: Tensors) -> Array:
    leading = alike.at(np.zeros(1, np.int64)).leading_sizes()[0].tolist()
    return alike.values(must_copy=True).reshape(len(alike), *leading, *alike.row_shape)


def _apart(found: Tensors) -> Iterator[Array]:
    rows, start = found.values(must_copy=True), 0
    for leading in found.leading_sizes().tolist():
        stop = start + math.prod(leading)
        yield rows[start:stop].reshape((*leading, *found.row_shape))
        start = stop
