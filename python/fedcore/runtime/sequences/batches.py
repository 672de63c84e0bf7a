"""The steps that join elements into batches."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcore import _core
from fedcore.runtime.sequences.elements import Each, Elements, merged
from fedcore.runtime.sequences.steps import Pass, Reads, Size, Step, shuffled, splitmix
from fedcore.runtime.sequences.tensors import (
    INDEX_BYTES,
    CannotPackError,
    Tensors,
    check_size,
    count_within,
    spans,
    starts_of,
)
from fedcore.types.arrays import Array


@dataclasses.dataclass(frozen=True)
class Padding:
    """For one tensor of an element. A size of -1 is the largest in the batch."""

    shape: tuple[int, ...]
    # As text, or as the bytes of a number, since NaN equals nothing and 0.0 equals -0.0.
    filler: bytes
    # Whether `ClientData` chose it for uneven rows, where the user asked for no padding.
    is_automatic: bool = False

    @classmethod
    def of(cls, shape: Array, filler: Any) -> Padding:
        array = np.asarray(filler)
        text = array.item() if array.dtype.kind in "OS" else array.tobytes()
        return cls(tuple(shape.tolist()), text)

    def value(self, dtype: Any) -> Array:
        if dtype.hasobject:
            return np.array(self.filler, object)
        return np.frombuffer(self.filler, dtype).reshape(())


@dataclasses.dataclass(frozen=True)
class Batch(Step):
    """Given the size of a batch."""

    drops_remainder: bool
    paddings: tuple[Padding, ...] | None = None
    width = 1
    only_chooses = False

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        return wanted * float(numbers[0]) if not numbers[0].ndim else wanted * numbers[0]

    def apply(self, found: Elements, this: Pass) -> Elements:
        return self.of(found.first(self.needs(this.wanted, this.numbers)), this.numbers[0])

    def of(self, found: Elements, size: Array) -> Elements:
        if self.drops_remainder:
            found = found.first(found.counts // size * size)
        check_size(np.sum(found.counts / size) * INDEX_BYTES)
        are_rows = all(item.starts is None and item.order is None for item in found.tensors)
        if self.paddings or not are_rows:
            found = found.settled()
        runs = (np.ascontiguousarray(x, np.int64) for x in (found.firsts, found.counts, size))
        starts, stops, counts = _core.cut_runs(*runs)
        batches = []
        for index, item in enumerate(found.tensors):
            if self.paddings and len(starts):
                item = _padded(item, self.paddings[index], starts, stops)
            order = item.order if found.order is None else found.order
            is_row = item.starts is None
            batches.append(
                Tensors(item.tables, starts, stops, order)
                if is_row
                else _of_runs(item, starts, stops)
            )
        return Elements.end_to_end(batches, counts)

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        rows = np.minimum(numbers[0], before.length)
        return Size(np.ceil(before.length / numbers[0]), before.element_bytes * rows, rows)


def _of_runs(items: Tensors, starts: Array, stops: Array) -> Tensors:
    heads = items.leading_sizes()
    if (heads != np.repeat(heads[starts], stops - starts, axis=0)).any():
        raise CannotPackError("it batches tensors of different shapes")
    check_size(items.lengths.sum() * INDEX_BYTES)
    edges, heads = np.append(0, items.lengths.cumsum()), np.c_[stops - starts, heads[starts]]
    return Tensors(items.tables, edges[starts], edges[stops], items.row_numbers(), heads)


def _padded(items: Tensors, padding: Padding, starts: Array, stops: Array) -> Tensors:
    shapes, wanted = items.shapes(), np.array(padding.shape, np.int64)
    if shapes.shape[1] != len(wanted):
        raise CannotPackError("it pads tensors of different ranks")
    largest = np.maximum.reduceat(shapes, starts)
    targets = np.repeat(np.where(wanted < 0, largest, wanted), stops - starts, axis=0)
    if (shapes > targets).any():
        raise CannotPackError("it pads a tensor to less than its size")
    if (shapes == targets).all():
        return items
    # Rows stay whole unless they are padded themselves.
    axes = len(wanted) - len(items.row_shape)
    axes = axes if (targets[:, axes:] == items.row_shape).all() else len(wanted)
    unit = tuple(shapes[0, axes:])
    lengths, room = shapes[:, :axes].prod(axis=1), targets[:, :axes].prod(axis=1)
    dtype = items.tables[0].dtype
    check_size(room.sum(dtype=float) * max(math.prod(unit) * dtype.itemsize, INDEX_BYTES))
    places, rest = np.repeat(starts_of(room), lengths), count_within(lengths)
    for axis in range(axes - 1, 0, -1):
        rest, index = np.divmod(rest, np.repeat(shapes[:, axis], lengths))
        places += index * np.repeat(targets[:, axis + 1 : axes].prod(axis=1), lengths)
    places += rest * np.repeat(targets[:, 1:axes].prod(axis=1), lengths)
    filled = np.full((room.sum(), *unit), padding.value(dtype), dtype)
    filled[places] = items.values().reshape(len(places), *unit)
    # All flat, so that whatever was padded has one layout.
    ends = room.cumsum() * math.prod(unit)
    return Tensors([filled.ravel()], ends - room * math.prod(unit), ends, heads=targets)


def epoch_streams(key: Any, places: Array, epochs: int) -> Array:
    """A random word for each epoch of each client."""
    return splitmix(splitmix(key, places)[:, None], np.arange(epochs)).ravel()


@dataclasses.dataclass(frozen=True)
class Epochs(Step):
    """Passes that are each shuffled whole, and then batched.

    It is given a key, the client's place in its cohort, and the size of a batch.
    """

    count: int
    batch: Batch | None
    # Rows that are a table's own are sorted by random keys, of which only `most` are needed.
    # Any others go through tf.data's shuffle.
    sorts_rows: bool
    most: int = sys.maxsize
    width = 3
    only_chooses = False

    @property
    def rereads(self) -> bool:
        return self.count > 1

    def streams(self, key: Any, places: Array) -> Array:
        return epoch_streams(np.asarray(key, np.int64).view(np.uint64), places, self.count)

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        return math.inf

    def run(self, this: Pass) -> Reads:
        key, places, size = this.numbers
        found = yield math.inf, None
        clients = len(found.counts)
        # Each epoch of a client is taken for a client of its own.
        if this.input_changes:
            pieces = [(np.arange(clients) * self.count, found)]
            for epoch in range(1, self.count):
                check_size(epoch * sum(item.nbytes for item in found.settled().tensors))
                pieces.append((pieces[0][0] + epoch, (yield math.inf, None)))
            found = merged(pieces, clients * self.count)
        else:
            found = found.narrowed(
                *(np.repeat(x, self.count) for x in (found.firsts, found.counts))
            )
        streams = self.streams(key, np.broadcast_to(places, clients))
        found = self.each(found, streams, np.repeat(size, self.count) if size.ndim else size)
        counts = found.counts.reshape(clients, self.count).sum(axis=1)
        return dataclasses.replace(found, firsts=found.firsts[:: self.count], counts=counts)

    def each(self, found: Elements, streams: Array, size: Array) -> Elements:
        """One epoch for each stream."""
        if self.sorts_rows:
            counts = np.minimum(found.counts, self.most)
            check_size(counts.sum() * INDEX_BYTES)
            order = spans(found.firsts, found.counts, found.order, self.most, streams)
            found = found.reordered(order, counts)
        else:
            found = shuffled(found, -1, [streams.view(np.int64), 1], -1)
        return found if self.batch is None else self.batch.of(found, size)

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        one = before._replace(length=np.minimum(before.length, self.most))
        one = one if self.batch is None else self.batch.size(one, numbers[2:])
        return one._replace(length=one.length * self.count)
