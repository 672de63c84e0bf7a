"""Puts the leaves of a result into NumPy values and the user's containers."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedcore import _providers
from fedcore.runtime.sequences.numpy_datasets import NumpyDataset, has_tensorflow
from fedcore.runtime.values import columns, frozen
from fedcore.runtime.values.columns import Column, TensorColumn
from fedcore.types import FederatedType, SequenceType, StructType, nests


class Results:
    """Builds results. Each array is the caller's own or frozen; a dataset keeps `owners` alive.

    If repeated clients were left out, `places` has the one that stands for each that was given.
    """

    def __init__(
        self, leaves: Sequence[Any], clients: int, owners: object, places: list[int] | None = None
    ) -> None:
        self._places = places
        self._leaves: Iterator[Any] = iter(leaves)
        self._clients = clients
        self._owners = owners

    def build(self, kind: Any) -> Any:
        if isinstance(kind, StructType):
            return nests.result_builder(kind)([self.build(child) for child in kind])
        if isinstance(kind, FederatedType):
            if kind.all_equal or kind.placement.is_server():
                return self.build(kind.member)
            members = self._at_clients(kind.member)
            return members if self._places is None else [members[at] for at in self._places]
        leaf = next(self._leaves)
        if isinstance(kind, SequenceType):
            return self._dataset(leaf, kind)
        if frozen.is_frozen(array := columns.host_array(leaf)):
            return array
        return array.copy() if array.ndim else array[()]

    def _at_clients(self, kind: Any) -> list[Any]:
        if isinstance(kind, StructType):
            fields = [self._at_clients(child) for child in kind]
            rows = zip(*fields, strict=True) if fields else [()] * self._clients
            return list(map(nests.result_builder(kind), rows))
        column = next(self._leaves)
        if not isinstance(column, Column):
            column = columns.repeated(kind, column, self._clients)
        if not isinstance(column, TensorColumn):
            return [self._dataset(column.item(client), kind) for client in range(len(column))]
        if isinstance(column.items, np.ndarray):
            return list(column.items.copy())
        return [item.copy() if item.ndim else item[()] for item in column.items]

    def _dataset(self, buffer: Any, kind: SequenceType) -> Any:
        if isinstance(buffer, Column) and not has_tensorflow():
            return NumpyDataset(columns.from_items(kind, [buffer]))
        dataset = _providers.datasets().to_dataset(buffer, kind)
        weakref.finalize(dataset, id, self._owners).atexit = False
        return dataset
