"""One tensor of each of many elements, as rows of tables that are copied only when asked for."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from fedcore import _core
from fedcore.runtime.values import layouts
from fedcore.types import TensorType
from fedcore.types.arrays import Array
from fedcore.types.tensors import DType

MAX_BYTES = 64 << 20
"""The most that a chunk's elements take. One client with more is read element by element."""
INDEX_BYTES = 8

_T = TypeVar("_T")
_is_limited = contextvars.ContextVar("is_limited", default=True)


class CannotPackError(Exception):
    """Sequences cannot be worked out on arrays. The message says why, and what would help."""


class TooLargeError(CannotPackError):
    """Fewer clients at a time may do."""


def check_size(size: float) -> None:
    if size > MAX_BYTES and _is_limited.get():
        raise TooLargeError(f"it is endless, or larger than {MAX_BYTES >> 20} MiB")


def of_any_size(items: Iterator[_T]) -> Iterator[_T]:
    """The same items, none of which is too large to make: each is the least that will do."""
    context = contextvars.Context()
    context.run(_is_limited.set, False)
    return iter(lambda: context.run(lambda: next(items, None)), None)


class RowReader(Protocol):
    """Rows that are on disk, or must be converted."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def take(self, rows: Array) -> Array: ...


Rows: TypeAlias = Array | RowReader


class ManyTables(tuple[Rows, ...]):
    """So many that finding their bytes anew for each chunk would cost more than its rows."""

    @functools.cached_property
    def found(self) -> _core.RowTables | None:
        return _core.RowTables.of(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ManyTables, (tuple(self),)


def text_bytes(table: Any) -> int:
    """What the strings of an array take beside it."""
    return sum(map(len, table.flat)) if table.dtype.hasobject else 0


def starts_of(counts: Array) -> Array:
    """Where runs of these lengths start, if they lie end to end."""
    return counts.cumsum() - counts


def spans(
    firsts: Array,
    counts: Array,
    order: Array | None = None,
    most: int = sys.maxsize,
    streams: Array | None = None,
) -> Array:
    """The first `most` of `order[first:][:count]` for each run, end to end.

    Without an `order` they are the places themselves. With `streams`, each run is first shuffled.
    """
    found = np.empty((counts if most == sys.maxsize else counts.clip(max=most)).sum(), np.int64)
    firsts, counts = map(np.ascontiguousarray, (firsts, counts))
    _core.client_rows((firsts, counts, order), np.arange(len(counts)), most, streams, found)
    return found


def count_within(counts: Array) -> Array:
    """`range(count)` for each count, end to end."""
    return spans(np.zeros_like(counts), counts)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensors:
    """Tensor `i` is the rows `order[starts[i]:stops[i]]`; without `starts`, the row `order[i]`.

    Without an `order` those places are rows. A row's number holds its table's above `ROW_BITS`.
    """

    tables: Sequence[Rows]
    starts: Array | None = None
    stops: Array | None = None
    order: Array | None = None
    # For each tensor, the sizes that its run of rows is split into, where that is not one axis.
    heads: Array | None = None

    @classmethod
    def from_parts(cls, parts: Iterator[Array], kind: TensorType) -> Tensors:
        """Takes what `parts` gives for one type."""
        table = next(parts)
        if layouts.is_fixed(kind):
            return cls([table])
        starts, stops = next(parts)[:, 0], next(parts)[:, 0]
        if layouts.is_rows(kind):
            return cls([table], starts, stops)
        sizes, first, last = next(parts), next(parts)[:, 0], next(parts)[:, 0]
        rank = len(kind.shape or ()) if not len(first) else int(last[0] - first[0])
        if (last - first != rank).any():
            raise CannotPackError("its tensors have different ranks")
        return cls([table], starts, stops, heads=sizes[first[:, None] + np.arange(rank)])

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.tables[0].shape[1:]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.tables[0].dtype.itemsize

    def at(self, chosen: Array) -> Tensors:
        """Some of them. No row is copied."""
        if self.starts is None or self.stops is None:
            return Tensors(self.tables, order=chosen if self.order is None else self.order[chosen])
        heads = None if self.heads is None else self.heads[chosen]
        starts, stops = self.starts.take(chosen), self.stops.take(chosen)
        return Tensors(self.tables, starts, stops, self.order, heads)

    # The methods below are for what `at` gives, or any other that has all its tensors listed.

    @functools.cached_property
    def lengths(self) -> Array:
        """How many rows each has."""
        if self.starts is None or self.stops is None:
            return np.ones(len(self), np.int64)
        return self.stops - self.starts

    def __len__(self) -> int:
        listed = self.order if self.starts is None else self.starts
        return self.tables[0].shape[0] if listed is None else len(listed)

    @property
    def nbytes(self) -> int:
        return (len(self) if self.starts is None else int(self.lengths.sum())) * self.row_bytes

    def leading_sizes(self) -> Array:
        """For each, the sizes that come before those of a row."""
        if self.starts is None:
            return np.empty((len(self), 0), np.int64)
        return self.lengths[:, None] if self.heads is None else self.heads

    def shapes(self) -> Array:
        of_row = np.array(self.row_shape, np.int64)
        return np.hstack([self.leading_sizes(), np.broadcast_to(of_row, (len(self), len(of_row)))])

    def row_numbers(self) -> Array:
        if self.starts is not None:
            return spans(self.starts, self.lengths, self.order)
        return np.arange(len(self)) if self.order is None else self.order

    def values(self, must_copy: bool = False) -> Array:
        """Their rows, end to end."""
        tables, first = self.tables, self.tables[0]
        count = len(self) if self.starts is None else int(self.lengths.sum())
        found = tables.found if isinstance(tables, ManyTables) else _core.RowTables.of(tables)
        if found is None:
            return _take_slowly(tables, self.row_numbers())
        is_whole = not must_copy and count == first.shape[0]
        if is_whole and np.array_equal(self.row_numbers(), np.arange(count)):
            return np.asarray(first)
        taken = layouts.aligned(np.empty, (count, *first.shape[1:]), np.dtype(first.dtype))
        if self.starts is None:
            runs: Any = (None, self.row_numbers(), None)
        else:
            runs = (self.order, *map(np.ascontiguousarray, (self.starts, self.stops)))
        if taken.size:
            found.take_runs(self.row_bytes, runs[0], runs[1], runs[2], layouts.as_bytes(taken))
        return taken

    def copied(self) -> Tensors:
        """The same, in one table of their own."""
        if self.starts is None:
            return Tensors([self.values()])
        ends = self.lengths.cumsum()
        return Tensors([self.values()], ends - self.lengths, ends, heads=self.heads)

    def parts(self, kind: TensorType, edges: Array | None = None) -> list[Array]:
        """Those of `layouts.pack`. Given `edges`, an item is all the tensors between two."""
        values = self.values()
        shape: Any = kind.shape
        if layouts.is_fixed(kind):
            return [values.reshape(len(self), *shape)]
        if layouts.is_rows(kind) and self.heads is None and self.starts is not None:
            return _runs(values, self.lengths, edges)
        shapes = self.shapes()
        if layouts.is_rows(kind):
            lengths = shapes[:, 0] if len(self) else self.lengths
            return _runs(values.reshape(lengths.sum(), *shape[1:]), lengths, edges)
        flat = _runs(values.ravel(), shapes.prod(axis=1), edges)
        shapes = shapes if edges is None else shapes[edges[:-1]]
        return [*flat, *_runs(shapes.ravel(), np.full(len(shapes), shapes.shape[1]), None)]


def _runs(rows: Array, lengths: Array, edges: Array | None) -> list[Array]:
    if edges is not None:
        lengths = lengths[edges[:-1]] * np.diff(edges)
    stops = lengths.cumsum()
    return layouts.row_parts(rows, stops - lengths, stops)


def _take_slowly(tables: Sequence[Rows], rows: Array) -> Array:
    def take(table: Rows, own: Array) -> Array:
        return table[own] if isinstance(table, np.ndarray) else table.take(own)

    if len(tables) == 1 or not len(rows):
        return np.ascontiguousarray(take(tables[0], rows))
    numbers, own = np.divmod(rows, 1 << _core.ROW_BITS)
    if len(tables) <= len(rows) and all(isinstance(table, np.ndarray) for table in tables):
        sizes = np.array([table.shape[0] for table in tables])
        if sizes.sum() <= 2 * len(rows):
            return np.concatenate(tables)[starts_of(sizes)[numbers] + own]  # type: ignore[arg-type]
    by_table = np.argsort(numbers, kind="stable")
    groups = np.split(by_table, np.flatnonzero(np.diff(numbers[by_table])) + 1)
    pieces = np.concatenate([take(tables[numbers[group[0]]], own[group]) for group in groups])
    taken = np.empty_like(pieces)
    taken[by_table] = pieces
    return taken


def joined(pieces: Sequence[Tensors]) -> Tensors:
    """The tensors of one after those of another. All are of one layout, and have theirs listed."""
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    first = pieces[0]
    if len(pieces) == 1:
        return first
    tables, shifts = first.tables, np.zeros(len(pieces), np.int64)
    if any(piece.tables is not tables for piece in pieces):
        tables = ManyTables(table for piece in pieces for table in piece.tables)
        shifts = starts_of(np.array([len(piece.tables) for piece in pieces])) << _core.ROW_BITS

    def shifted(arrays: list[Any]) -> Array:
        return np.concatenate(arrays) + np.repeat(shifts, list(map(len, arrays)))

    heads: Any = [piece.heads for piece in pieces if piece.heads is not None]
    if len({item.shape[1] for item in heads}) > 1:
        raise CannotPackError("its tensors have different ranks")
    heads = np.concatenate(heads) if heads else None
    if first.starts is not None and all(piece.order is None for piece in pieces):
        ends = shifted([p.starts for p in pieces]), shifted([p.stops for p in pieces])
        return Tensors(tables, *ends, heads=heads)
    order = shifted([piece.row_numbers() for piece in pieces])
    if first.starts is None:
        return Tensors(tables, order=order)
    lengths = np.concatenate([piece.lengths for piece in pieces])
    return Tensors(tables, starts_of(lengths), lengths.cumsum(), order, heads)
