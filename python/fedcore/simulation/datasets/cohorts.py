"""A round's clients: real datasets to whoever indexes them, and one column to the runtime."""

import abc
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np

from fedcore.runtime import columns
from fedcore.simulation.datasets import batching
from fedcore.simulation.datasets.batching import Batching
from fedcore.simulation.datasets.groups import Groups, count_within
from fedcore.simulation.datasets.tables import Table
from fedcore.tensorflow import packing, sequences, specs
from fedcore.types import SequenceType, TensorType
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

# What the indices of one row and of one element take while a chunk is gathered.
_ROW_INDEX_BYTES = 8
_ELEMENT_INDEX_BYTES = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Consecutive clients of a round's cohort, from position `first` on."""

    # Their positions in the population.
    clients: Array
    batching: Batching
    key: int
    first: int = 0

    def part(self, start: int, stop: int) -> "Selection":
        return Selection(self.clients[start:stop], self.batching, self.key, self.first + start)

    def streams(self) -> Array:
        return self.batching.streams(self.key, self.first, len(self.clients))


class SelectedClients(columns.Cohort):
    """The datasets of a round's clients, each made when it is first asked for."""

    def __init__(self, selection: Selection, made: MutableMapping[int, Any]) -> None:
        self._selection = selection
        self._made = made

    @property
    @abc.abstractmethod
    def client_ids(self) -> list[Any]:
        """The id of each client, in the cohort's order."""

    @abc.abstractmethod
    def _dataset(self, one: Selection) -> Any: ...

    def __len__(self) -> int:
        return len(self._selection.clients)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"Expected the position of one of {len(self)} clients, found {index}.")
        position = range(len(self))[index]
        if (dataset := self._made.get(position)) is None:
            dataset = self._dataset(self._selection.part(position, position + 1))
            self._made[position] = dataset
        return dataset

    def __repr__(self) -> str:
        return f"<cohort of {len(self):,} clients>"


class DatasetCohort(SelectedClients):
    def __init__(
        self, selection: Selection, ids: Sequence[Any], create: Callable[[Any], Any]
    ) -> None:
        # They are kept, since a dataset's generators and resources live only as long as it does.
        super().__init__(selection, {})
        self._ids = ids
        self._create = create

    @property
    def client_ids(self) -> list[Any]:
        return [self._ids[client] for client in self._selection.clients.tolist()]

    def _dataset(self, one: Selection) -> Any:
        dataset = self._create(self._ids[one.clients.item()])
        if one.batching.shuffle:
            return batching.shuffled_epochs(dataset, one.streams(), one.batching)
        return one.batching.in_order(dataset)

    def column(self, kind: SequenceType, where: Where) -> columns.Column:
        known = columns.dataset_records(kind)
        records = [
            known.get(dataset) or columns.record_dataset(dataset, kind, where.at_client(client))
            for client, dataset in enumerate(map(self.__getitem__, range(len(self))))
        ]
        return columns.DatasetColumn(kind, records)


class ArrayCohort(SelectedClients):
    def __init__(
        self, selection: Selection, groups: Groups, table: Table, kind: SequenceType
    ) -> None:
        super().__init__(selection, weakref.WeakValueDictionary())
        self._groups = groups
        self._table = table
        self._kind = kind

    @property
    def client_ids(self) -> list[Any]:
        return self._groups.keys[self._selection.clients].tolist()

    def _dataset(self, one: Selection) -> Any:
        plan = one.batching
        examples = self._table.slices(self._table.gather(_rows(self._groups, one)))
        if not plan.shuffle:
            return plan.in_order(examples)
        if plan.batch_size is None or plan.epochs == 1:
            return plan.batched(examples)
        # The examples hold every epoch, and no batch may span two.
        count = self._groups.counts[one.clients].item()
        sizes = np.diff(np.arange(0, count, plan.batch_size), append=count)
        return examples.batch(count).rebatch(sizes)

    def column(self, kind: SequenceType, where: Where) -> columns.Column:
        leaves = [self._table.leaves[index] for index in _components(self._kind, kind, where)]
        return _GatheredColumn(kind, self._selection, self._groups, Table.of(tuple(leaves)))


@functools.lru_cache(maxsize=64)
def _components(given: SequenceType, kind: SequenceType, where: Where) -> list[int]:
    """For each tensor of an element of `kind`, which of `given` it is; both in datasets' order."""
    order, components = sequences.leaf_order(given, kind, where), specs.component_order(given)
    return [components.index(order[leaf]) for leaf in specs.component_order(kind)]


def _rows(groups: Groups, selection: Selection) -> Array:
    """The rows of each client in turn: once if they keep their order, or else for each epoch."""
    if not selection.batching.shuffle:
        return groups.rows(selection.clients)
    runs = np.repeat(selection.clients, selection.batching.epochs)
    return groups.rows(runs)[batching.shuffled_runs(selection.streams(), groups.counts[runs])]


@dataclasses.dataclass(frozen=True, eq=False)
class _GatheredColumn(columns.PackedColumn):
    kind: SequenceType
    selection: Selection
    groups: Groups
    table: Table

    def __len__(self) -> int:
        return len(self.selection.clients)

    def chunk(self, start: int, stop: int) -> "_GatheredColumn":
        return _GatheredColumn(self.kind, self.selection.part(start, stop), self.groups, self.table)

    def sizes(self) -> Array:
        plan = self.selection.batching
        counts = self.groups.counts[self.selection.clients]
        copies = plan.epochs if plan.shuffle or plan.batch_size is None else 1
        elements = -(-counts // (plan.batch_size or 1)) * plan.epochs
        rows = counts * (copies * (self.table.row_bytes + _ROW_INDEX_BYTES))
        return rows + elements * _ELEMENT_INDEX_BYTES

    def pack(self) -> packing.PackedSequences:
        plan, clients = self.selection.batching, self.selection.clients
        counts = self.groups.counts[clients]
        # A run is one epoch of one client.
        run_counts = np.repeat(counts, plan.epochs)
        if plan.batch_size is None and not plan.shuffle:
            # Single examples have no offsets through which the epochs could share them.
            rows = self.groups.rows(np.repeat(clients, plan.epochs))
        else:
            rows = _rows(self.groups, self.selection)
        if plan.batch_size is None:
            per_run = run_counts
            starts = np.arange(len(rows))
            stops = starts + 1
        else:
            shared = not plan.shuffle
            run_stops = np.repeat(counts.cumsum(), plan.epochs) if shared else run_counts.cumsum()
            per_run = -(-run_counts // plan.batch_size)
            starts = np.repeat(run_stops - run_counts, per_run)
            starts += count_within(per_run) * plan.batch_size
            stops = np.minimum(starts + plan.batch_size, np.repeat(run_stops, per_run))
        parts = []
        components = specs.component_types(self.kind)
        for leaf, component in zip(self.table.gather(rows), components, strict=True):
            parts += _parts(leaf, starts, stops, component, plan.batch_size is not None)
        lengths = per_run[:: plan.epochs] * plan.epochs
        ends = lengths.cumsum()
        return packing.PackedSequences(parts, ends - lengths, ends)

    def lasting_arrays(self) -> list[Array]:
        """The arrays that all rounds share, which a backend may send to its workers once."""
        groups = self.groups
        order = [] if groups.order is None else [groups.order]
        return [groups.keys, groups.starts, groups.counts, *order, *self.table.leaves]

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds the rows of these clients, and not the whole data set.
        return _ReadyColumn, (self.kind, self.pack(), self.sizes())


def _parts(
    rows: Array, starts: Array, stops: Array, kind: TensorType, batched: bool
) -> list[Array]:
    """Packs the elements `rows[starts[i]:stops[i]]`. `kind` may fix less of their shape."""
    if packing.is_fixed(kind):
        return [rows]
    row_shape = rows.shape[1:]
    if packing.is_rows(kind):
        if batched:
            return packing.row_parts(rows, starts, stops)
        length = row_shape[0]
        joined = rows.reshape(len(rows) * length, *row_shape[1:])
        return packing.row_parts(joined, starts * length, stops * length)
    shapes = np.tile(np.array(rows.shape, np.int64), (len(starts), 1))
    shapes[:, 0] = stops - starts
    if not batched:
        shapes = shapes[:, 1:]
    size, rank = math.prod(row_shape), shapes.shape[1]
    offsets = np.arange(len(starts)) * rank
    return [
        *packing.row_parts(rows.ravel(), starts * size, stops * size),
        *packing.row_parts(shapes.ravel(), offsets, offsets + rank),
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class _ReadyColumn(columns.PackedColumn):
    """A column whose rows are gathered already."""

    kind: SequenceType
    packed: packing.PackedSequences
    client_bytes: Array

    def __len__(self) -> int:
        return len(self.client_bytes)

    def chunk(self, start: int, stop: int) -> "_ReadyColumn":
        whole = self.packed
        part = packing.PackedSequences(
            whole.parts, whole.starts[start:stop], whole.stops[start:stop]
        )
        return _ReadyColumn(self.kind, part, self.client_bytes[start:stop])

    def sizes(self) -> Array:
        return self.client_bytes

    def pack(self) -> packing.PackedSequences:
        return self.packed
