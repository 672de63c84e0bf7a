"""The elements of several clients' sequences."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fedcore.runtime.sequences import tensors
from fedcore.runtime.sequences.tensors import INDEX_BYTES, Tensors, check_size, spans, starts_of
from fedcore.runtime.values import layouts
from fedcore.types import TensorType
from fedcore.types.arrays import Array

# One number for all the clients, or an array with one for each.
Each: TypeAlias = Array | float


@dataclasses.dataclass(frozen=True, eq=False)
class Elements:
    """Client `i` has those of the tensors that are at `order[firsts[i]:][:counts[i]]`."""

    tensors: Sequence[Tensors]
    firsts: Array
    counts: Array
    # Without it, the places themselves.
    order: Array | None = None
    # Whether the tensors are just the clients' elements, end to end.
    is_settled: bool = False
    may_repeat: bool = False

    @classmethod
    def end_to_end(cls, found: Sequence[Tensors], counts: Array) -> Elements:
        return cls(found, starts_of(counts), counts, is_settled=True)

    @classmethod
    def unpacked(cls, packed: layouts.PackedSequences, kinds: Sequence[TensorType]) -> Elements:
        parts = iter(packed.parts)
        found = [Tensors.from_parts(parts, kind) for kind in kinds]
        return cls(found, packed.starts, packed.stops - packed.starts)

    def positions(self) -> Array:
        check_size(self.counts.sum(dtype=float) * INDEX_BYTES)
        return spans(self.firsts, self.counts, self.order)

    def narrowed(self, firsts: Array, counts: Array) -> Elements:
        return Elements(self.tensors, firsts, counts, self.order, may_repeat=self.may_repeat)

    def reordered(self, order: Array, counts: Array) -> Elements:
        """With the tensors at `order`, end to end."""
        return Elements(self.tensors, starts_of(counts), counts, order, may_repeat=self.may_repeat)

    def first(self, wanted: Each) -> Elements:
        if isinstance(wanted, float) and wanted == math.inf:
            return self
        is_longer = self.counts > wanted
        if not is_longer.any():
            return self
        counts = self.counts.copy()
        counts[is_longer] = np.broadcast_to(wanted, counts.shape)[is_longer]
        return self.narrowed(self.firsts, counts)

    def settled(self) -> Elements:
        if self.is_settled:
            return self
        positions = self.positions()
        return Elements.end_to_end([item.at(positions) for item in self.tensors], self.counts)

    def distinct(self) -> tuple[Sequence[Tensors], Array | None]:
        """The tensors of the elements, each only once; and which each has, if not its own."""
        if not self.may_repeat:
            return self.settled().tensors, None
        held, order = np.unique(self.positions(), return_inverse=True)
        return [item.at(held) for item in self.tensors], order

    def packed(self, kinds: Sequence[TensorType]) -> layouts.PackedSequences:
        """An element that comes again shares its rows, unless its type has no offsets."""
        held, order = self.distinct()
        if order is not None:
            pairs = zip(held, kinds, strict=True)
            held = [item.at(order) if layouts.is_fixed(kind) else item for item, kind in pairs]
        check_size(sum(item.nbytes for item in held))
        parts = []
        for item, kind in zip(held, kinds, strict=True):
            # Each table comes before its starts and its stops.
            own = enumerate(item.parts(kind))
            parts += [x[order] if index % 3 and order is not None else x for index, x in own]
        check_size(sum(map(tensors.text_bytes, parts)))
        stops = self.counts.cumsum()
        return layouts.PackedSequences(parts, stops - self.counts, stops)


def merged(pieces: Sequence[tuple[Array, Elements]], clients: int) -> Elements:
    """Each client's elements from one piece after another. A piece is for some of the clients."""
    counts = np.zeros(clients, np.int64)
    for owners, piece in pieces:
        counts[owners] += piece.counts
    check_size(counts.sum(dtype=float) * INDEX_BYTES)
    found = pieces[0][1].tensors
    if all(piece.tensors is found for _, piece in pieces):
        positions = np.concatenate([piece.positions() for _, piece in pieces])
    else:
        settled = (piece.settled().tensors for _, piece in pieces)
        found = list(map(tensors.joined, zip(*settled, strict=True)))
        positions = np.arange(counts.sum())
    owners = np.concatenate([owners for owners, _ in pieces])
    lengths = np.concatenate([piece.counts for _, piece in pieces])
    by_client = np.argsort(owners, kind="stable")
    order = spans(starts_of(lengths)[by_client], lengths[by_client], positions)
    return Elements(
        found, starts_of(counts), counts, order, may_repeat=found is pieces[0][1].tensors
    )
