"""A round's clients: datasets to whoever indexes them, and one column to the runtime."""

import copy
import weakref
from collections.abc import Iterator, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from fedcore import _providers, structure
from fedcore.runtime.sequences import chains, numpy_datasets
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.runtime.sequences.numpy_datasets import NumpyDataset
from fedcore.runtime.values import columns
from fedcore.simulation.datasets.cohorts import padding
from fedcore.simulation.datasets.cohorts.populations import ArrayPopulation, Population, Seen
from fedcore.simulation.datasets.cohorts.selection import Selection
from fedcore.types import SequenceType
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

_ITERATED_AT_ONCE = 4096


class SelectedClients(columns.Cohort, MutableSequence[Any]):
    """The datasets of a round's clients, each made when it is first asked for.

    A slice, a boolean mask or a list of positions gives a cohort of the same datasets. It serves
    as a list does, but once it has been changed in place it is only that, without `client_ids`.
    They are `tf.data.Dataset`s, or where TensorFlow is not installed, what `as_numpy` gives.
    """

    def __init__(self, selection: Selection, population: Population) -> None:
        self._selection, self._population = selection, population
        # All parts of a cohort share these. The datasets are by their places in the whole.
        self._made: MutableMapping[int, Any] = weakref.WeakValueDictionary()
        self._seen: Seen = {}
        # A dataset's generators and resources live only as long as it does.
        self._kept: list[Any] = []
        self._changed: list[Any] | None = None

    @property
    def client_ids(self) -> list[Any]:
        """The id of each client, in the cohort's order."""
        return self._population.ids_of(self._among_population()[0])

    def _among_population(self) -> tuple[Array, int]:
        """Each client's position among all, and the number of those."""
        if self._changed is not None:
            raise ValueError(
                "A cohort that has been changed in place has no `client_ids`. Choose clients "
                "with a slice, a mask or a list of positions."
            )
        return self._selection.clients, len(self._population.ids)

    def as_numpy(self) -> list[NumpyDataset]:
        """Returns, for each client, an iterable of its batches as NumPy arrays.

        They are those that a round reads. Array-backed data does not load TensorFlow for this.

        Examples:
            >>> data = tff.simulation.datasets.ClientData.from_arrays([5, 6, 7], ["bo", "al", "bo"])
            >>> al, bo = data.as_data_source(batch_size=8).cohort(["al", "bo"]).as_numpy()
            >>> print(*al, *bo)
            [6] [5 7]
        """
        if self._changed is not None:
            return [x if isinstance(x, NumpyDataset) else NumpyDataset(x) for x in self]
        population, selection = self._population, self._selection
        if isinstance(population, ArrayPopulation):
            sources: Any = population.for_round(selection, self._seen)
        else:
            sources = self
        return [
            columns.mark_client(NumpyDataset(source), name, population.root)
            for source, name in zip(sources, self.client_ids, strict=True)
        ]

    def padded(self, length: int | None = None) -> tuple[Any, Array]:
        """Returns the clients' elements as arrays of one shape, and a mask of the real examples.

        Each array is `[clients, length, batch_size, ...]`, with zeros where the boolean mask
        `[clients, length, batch_size]` is false. Without batches they have no `batch_size` axis.

        If a few clients are very large, set the source's `max_batches`. More than 16 GiB is
        refused.

        Args:
            length: The elements for each client, at least as many as any has. By default it is the
                most that any client of the data set has, and so the same for all its cohorts.
        """
        whole = self._population
        if (
            self._changed is not None
            or not isinstance(whole, ArrayPopulation)
            or whole.table.loader
        ):
            raise TypeError(
                "padded: expected an unchanged cohort of `ClientData.from_arrays` or "
                "`from_dataframe`, without `preprocess`. The clients of this one are datasets, "
                "which cannot be padded."
            )
        leaves, mask = padding.padded(self._selection, whole.groups, whole.table, length)
        return structure.pack_sequence_as(whole.table.example, leaves), mask

    def _datasets(self, selection: Selection) -> Iterator[Any]:
        make: Any = NumpyDataset
        if numpy_datasets.has_tensorflow():
            from fedcore.simulation.datasets.cohorts import tf_datasets
            from fedcore.tensorflow.data.lazy import LazyDataset as make

        recipes = self._population.for_round(selection, self._seen)
        clients, places = selection.clients, selection.place_numbers().tolist()
        given: Any = clients.tolist() if recipes is None else recipes
        for client, place, name in zip(
            given, places, self._population.ids_of(clients), strict=True
        ):
            if (dataset := self._made.get(place)) is None:
                if recipes is None:
                    dataset = self._population.examples_of(client, place, selection.key, self._seen)
                    dataset = tf_datasets.for_round(
                        dataset, selection.batching, selection.key, place
                    )
                    self._kept.append(dataset)
                else:
                    dataset = columns.mark_client(make(client), name, self._population.root)
                self._made[place] = columns.mark_client(dataset, name)
            yield dataset

    def column(self, kind: SequenceType, where: Where) -> columns.Column | None:
        if self._changed is not None:
            return None
        if (recipes := self._population.for_round(self._selection, self._seen)) is None:
            datasets = list(self)
            return _providers.datasets().read(datasets, kind, where.at_client, datasets.__getitem__)
        conformed = recipes.then(chains.conversion(recipes.chain.form, kind, where))
        return DatasetColumn.for_call(kind, conformed)

    def identities(self) -> list[object]:
        return self._population.ids_of(self._selection.clients)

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
        dataset = self._made.get(int(self._selection.places[position]))
        one = self._selection[position : position + 1]
        return next(self._datasets(one)) if dataset is None else dataset

    def __iter__(self) -> Iterator[Any]:
        if self._changed is not None:
            yield from self._changed
            return
        for start in range(0, len(self), _ITERATED_AT_ONCE):
            yield from self._datasets(self._selection[start : start + _ITERATED_AT_ONCE])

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
