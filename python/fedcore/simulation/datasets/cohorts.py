"""A round's clients: real datasets to whoever indexes them, and one column to the runtime."""

import abc
import copy
import functools
import weakref
from collections.abc import Callable, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from fedcore import _providers, structure
from fedcore.runtime.values import columns, layouts
from fedcore.simulation.datasets import padding
from fedcore.simulation.datasets.gathering import EvenColumn, GatheredColumn, Selection
from fedcore.simulation.datasets.groups import Groups
from fedcore.simulation.datasets.tables import Table
from fedcore.types import SequenceType
from fedcore.types.arrays import Array
from fedcore.types.nests import Where


class SelectedClients(columns.Cohort, MutableSequence[Any]):
    """The datasets of a round's clients, each made when it is first asked for.

    A slice, a boolean mask or a list of positions gives a cohort of the same datasets. It serves
    as a list does, but once it has been changed in place it is only that, without `client_ids`.
    """

    def __init__(self, selection: Selection, made: MutableMapping[int, Any]) -> None:
        self._selection = selection
        # By their places in the round's whole cohort.
        self._made = made
        self._changed: list[Any] | None = None

    @property
    def client_ids(self) -> list[Any]:
        """The id of each client, in the cohort's order."""
        if self._changed is not None:
            raise ValueError(
                "A cohort that has been changed in place has no `client_ids`. Choose clients "
                "with a slice, a mask or a list of positions."
            )
        return self._ids_of(self._selection.clients)

    def padded(self, length: int | None = None) -> tuple[Any, Array]:
        """Returns the clients' elements as arrays of one shape, and a mask of the real examples.

        Each array is `[clients, length, batch_size, ...]`, with zeros where the boolean mask
        `[clients, length, batch_size]` is false. Without batches they have no `batch_size` axis.

        Args:
            length: The elements for each client, at least as many as any has. By default it is the
                most that any client of the data set has, and so the same for all its cohorts.
        """
        raise TypeError(
            "padded: expected an unchanged cohort of `ClientData.from_arrays` or `from_dataframe`, "
            "without `preprocess`. The clients of this one are datasets, which cannot be padded."
        )

    @abc.abstractmethod
    def _ids_of(self, clients: Array) -> list[Any]: ...

    @abc.abstractmethod
    def _dataset(self, one: Selection) -> Any: ...

    @abc.abstractmethod
    def _column(self, kind: SequenceType, where: Where) -> columns.Column: ...

    def column(self, kind: SequenceType, where: Where) -> columns.Column | None:
        return self._column(kind, where) if self._changed is None else None

    def identities(self) -> list[object]:
        return self._ids_of(self._selection.clients)

    def __len__(self) -> int:
        return len(self._selection.clients if self._changed is None else self._changed)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) and np.ndim(index):
            index = _positions(index, len(self))
            if self._changed is not None:
                return [self._changed[position] for position in index]
        elif self._changed is not None:
            return self._changed[index]
        elif not isinstance(index, slice):
            return self._one(index)
        part = copy.copy(self)
        part._selection = self._selection[index]
        return part

    def _one(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(
                f"index: expected the position of one of {len(self)} clients, found {index}."
            )
        position = range(len(self))[index]
        place = int(self._selection.places[position])
        if (dataset := self._made.get(place)) is None:
            one = self._selection[position : position + 1]
            dataset = self._made[place] = one.batching.limited(self._dataset(one))
            columns.mark_client(dataset, self._ids_of(one.clients)[0])
        return dataset

    def _as_list(self) -> list[Any]:
        if self._changed is None:
            self._changed = list(self)
        return self._changed

    def __setitem__(self, index: Any, value: Any) -> None:
        self._as_list()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._as_list()[index]

    def insert(self, index: int, value: Any) -> None:
        self._as_list().insert(index, value)

    def sort(self, **options: Any) -> None:
        self._as_list().sort(**options)

    def copy(self) -> Any:
        return self[:]

    def __add__(self, other: Any) -> Any:
        is_kin = isinstance(other, SelectedClients) and other._made is self._made
        if not is_kin or self._changed is not None or other._changed is not None:
            return [*self, *other]
        both = copy.copy(self)
        both._selection = self._selection + other._selection
        return both

    def __radd__(self, other: Any) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> Any:
        return self[np.tile(np.arange(len(self)), max(times, 0))]

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SelectedClients) and list(self) == list(other)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<cohort of {len(self):,} clients>"


def _positions(index: Any, count: int) -> Array:
    chosen = np.asarray(index)
    if chosen.dtype == bool and chosen.shape == (count,):
        return np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise IndexError(
            f"index: expected a list of positions, or a mask of {count} booleans, found "
            f"{chosen.dtype} of shape {chosen.shape}."
        )
    for position in chosen[(chosen < -count) | (chosen >= count)][:1]:
        raise IndexError(
            f"index: expected the position of one of {count} clients, found {position}."
        )
    return chosen.astype(np.int64) % max(count, 1)


class DatasetCohort(SelectedClients):
    def __init__(
        self, selection: Selection, ids: Sequence[Any], create: Callable[[Any], Any]
    ) -> None:
        # They are kept, since a dataset's generators and resources live only as long as it does.
        super().__init__(selection, {})
        self._ids = ids
        self._create = create

    def _ids_of(self, clients: Array) -> list[Any]:
        return [self._ids[client] for client in clients.tolist()]

    def _dataset(self, one: Selection) -> Any:
        from fedcore.simulation.datasets import tf_datasets

        dataset = self._create(self._ids[one.clients.item()])
        if one.batching.shuffle:
            return tf_datasets.shuffled_epochs(dataset, one.streams(), one.batching)
        return one.batching.in_order(dataset)

    def _column(self, kind: SequenceType, where: Where) -> columns.Column:
        datasets = list(map(self.__getitem__, range(len(self))))
        return _providers.datasets().read(datasets, kind, where.at_client, datasets.__getitem__)


class ArrayCohort(SelectedClients):
    def __init__(
        self, selection: Selection, groups: Groups, table: Table, kind: SequenceType
    ) -> None:
        super().__init__(selection, weakref.WeakValueDictionary())
        self._groups = groups
        self._table = table
        self._kind = kind

    def _ids_of(self, clients: Array) -> list[Any]:
        return self._groups.keys[clients].tolist()

    def _dataset(self, one: Selection) -> Any:
        plan = one.batching
        if self._table.is_uneven:
            column = GatheredColumn(self._kind, one, self._groups, self._table)
            return self._table.datasets.of_packed(column.pack(), plan.batch_size is not None)
        examples = self._table.datasets.of_rows(one.rows(self._groups))
        if not plan.shuffle:
            return plan.in_order(examples)
        if plan.batch_size is None or plan.epochs_reached == 1:
            return plan.batched(examples)
        # The examples hold every epoch, and no batch may span two.
        count = min(self._groups.counts[one.clients].item(), plan.most_rows)
        sizes = np.diff(np.arange(0, count, plan.batch_size), append=count)
        return examples.batch(count).rebatch(sizes)

    def padded(self, length: int | None = None) -> tuple[Any, Array]:
        if self._changed is not None:
            return super().padded(length)
        leaves, mask = padding.padded(self._selection, self._groups, self._table, length)
        return structure.pack_sequence_as(self._table.example, leaves), mask

    def _column(self, kind: SequenceType, where: Where) -> columns.Column:
        leaves = [self._table.leaves[index] for index in _components(self._kind, kind, where)]
        make = GatheredColumn if self._table.is_uneven else EvenColumn
        return make(kind, self._selection, self._groups, Table.of(tuple(leaves)))


@functools.lru_cache(maxsize=64)
def _components(given: SequenceType, kind: SequenceType, where: Where) -> list[int]:
    """For each tensor of an element of `kind`, which of `given` it is; both in datasets' order."""
    order, components = layouts.leaf_order(given, kind, where), layouts.component_order(given)
    return [components.index(order[leaf]) for leaf in layouts.component_order(kind)]
