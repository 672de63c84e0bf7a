"""`ClientData` over arrays and an index of their rows."""

import functools
from typing import Any

import numpy as np

from fedcore import checks, structure
from fedcore.runtime.sequences.numpy_datasets import NumpyDataset, has_tensorflow
from fedcore.runtime.values import columns
from fedcore.simulation.datasets import client_data
from fedcore.simulation.datasets.client_data import ClientData, Dataset, DatasetFn, Seed
from fedcore.simulation.datasets.cohorts import populations
from fedcore.simulation.datasets.row_splits import RowSplit
from fedcore.simulation.datasets.storage import cells
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.simulation.datasets.storage.tables import Table
from fedcore.types.arrays import Array


class ArrayClientData(ClientData):
    """What `ClientData.from_arrays`, `from_dataframe` and `from_dataset` give."""

    def __init__(self, groups: Groups, table: Table) -> None:
        self._groups = groups
        self._table = table
        self._population = populations.ArrayPopulation(groups, table)

    @functools.cached_property
    def client_ids(self) -> list[Any]:
        return self._groups.keys.tolist()

    @property
    def element_type_structure(self) -> Any:
        if has_tensorflow():
            return self._population.datasets.element_spec
        return structure.map_structure(lambda kind: kind, self._table.example_form.example)

    @property
    def serializable_dataset_fn(self) -> DatasetFn:
        return self._population.datasets.traceable(self._position_of)

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        dataset = self._population.datasets.of_client(self._position_of(client_id))
        return columns.mark_client(dataset, cells.plain_id(client_id), self._population)

    def as_numpy(self, client_id: Any) -> NumpyDataset:
        examples = NumpyDataset(self._population.recipe_of(self._position_of(client_id)))
        return columns.mark_client(examples, cells.plain_id(client_id), self._population)

    def create_tf_dataset_from_all_clients(self, seed: Seed = None) -> Dataset:
        rows = self._groups.rows(client_data.shuffled_positions(len(self._groups), seed))
        return self._population.datasets.of_many_rows(rows)

    def _position_of(self, client_id: Any) -> int:
        position = self._groups.find(cells.plain_id(client_id))
        if position is None:
            raise client_data.unknown_client(client_id)
        return position

    def _as_population(self) -> populations.Population:
        return self._population

    def _count(self) -> int:
        return len(self._groups)

    def _first_id(self) -> Any:
        return self._groups.keys[:1].item()

    def _id_dtype(self) -> Any:
        return self._groups.keys.dtype if self._groups.has_integer_keys else np.str_

    def _split_rows(self, split: RowSplit) -> tuple[ClientData, ClientData]:
        train, test = split.of_groups(self._groups)
        return ArrayClientData(train, self._table), ArrayClientData(test, self._table)

    def _split(self, order: Array, wanted: int) -> tuple[ClientData, ClientData]:
        tested = order[self._groups.counts[order] > 0][-wanted:]
        if len(tested) < wanted:
            raise checks.invalid(
                "num_test_clients", f"at least {wanted} clients with examples", len(tested)
            )
        train, test = map(self._groups.subset, (np.setdiff1d(order, tested), tested))
        return ArrayClientData(train, self._table), ArrayClientData(test, self._table)
