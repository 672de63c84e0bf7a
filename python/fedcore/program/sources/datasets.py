"""A data source with one `tf.data.Dataset` for each client."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import checks, types
from fedcore.program.sources import envelope, schemas
from fedcore.program.sources.sampled import SampledIterator, SampledSource
from fedcore.program.sources.sampler import Sampler
from fedcore.runtime.values.columns import CLIENT_MARK, INDEX_MARK
from fedcore.tensorflow.data import dataset_graphs, records

_KIND = "DatasetDataSourceIterator"


class DatasetDataSourceIterator(SampledIterator):
    """A stream of cohorts of datasets, of `federated_type`. See `DatasetDataSource`.

    Two iterators are equal when they have the same type and their datasets have the same
    definitions or elements, wherever they are in their streams.
    """

    def __init__(
        self,
        datasets: Sequence[tf.data.Dataset],
        federated_type: types.FederatedType,
        *,
        replace: bool | None = None,
        seed: int | None = None,
    ) -> None:
        clients = _checked(datasets)
        kind = _checked_type(federated_type)
        super().__init__(clients, kind, Sampler(len(clients), replace, seed))

    def to_bytes(self) -> bytes:
        """Returns the datasets' definitions, with their tensors, and the position in the stream.

        The bytes open in any process. A dataset is stored as its graph, which is a program: load
        only bytes that you trust. After `from_bytes`, a dataset with:

        - `shuffle`: still shuffles. With a seed it starts again from its first pass; without one
          its order is new, even with `reshuffle_each_iteration=False`.
        - `cache()`: starts with an empty cache.
        - A captured variable: uses the value that it had at `to_bytes`.
        - Files: reads the same paths. Their contents are not stored.
        - `from_generator`, `tf.py_function`, `tf.numpy_function`, or over 2 GiB of tensors:
          `to_bytes` raises a `ValueError` that names the client. Use a seed and `selection_fn`
          instead.

        Elements keep their structure, with dense, ragged and sparse tensors. A namedtuple or attrs
        class of yours is used again if the reading process has defined it. Nothing is imported to
        find it: a namedtuple with the same name and fields stands in.

        Raises:
            ValueError: If a dataset cannot be stored, such as one that calls Python code.
        """
        places: dict[int, int] = {}
        graphs: list[bytes] = []
        specs = []
        for client, dataset in enumerate(self._clients):
            if id(dataset) in places:
                continue
            places[id(dataset)] = len(graphs)
            try:
                graphs.append(dataset_graphs.to_graph(dataset))
                specs.append(schemas.encode(dataset.element_spec))
            except ValueError as error:
                raise ValueError(
                    f"Cannot store the dataset of client {client}, `datasets[{client}]`: {error} "
                    "To resume without storing datasets, give a seed and use `selection_fn`."
                ) from error
        content = {
            "sampler": self._sampler.state(),
            "type": schemas.encode(self._federated_type),
            "specs": specs,
            "clients": [places[id(dataset)] for dataset in self._clients],
        }
        return envelope.pack(_KIND, content, graphs)

    @classmethod
    def from_bytes(cls, buffer: bytes) -> "DatasetDataSourceIterator":
        """Resumes the stream that `to_bytes` stored. Damaged bytes raise ValueError.

        The bytes hold TensorFlow graphs, which are programs: load only what you trust.
        """

        def restore(content: Any, graphs: list[memoryview]) -> DatasetDataSourceIterator:
            decode = schemas.Decoder().decode
            datasets = [
                dataset_graphs.from_graph(bytes(graph), decode(spec))
                for graph, spec in zip(graphs, content["specs"], strict=True)
            ]
            places = [checks.integer(place, "clients", minimum=0) for place in content["clients"]]
            clients = _checked([datasets[place] for place in places])
            sampler = Sampler.from_state(len(clients), content["sampler"])
            return cls._over(clients, _checked_type(decode(content["type"])), sampler)

        return envelope.unpack(_KIND, buffer, restore)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DatasetDataSourceIterator):
            return NotImplemented
        return (
            self._federated_type == other._federated_type
            and len(self._clients) == len(other._clients)
            and all(map(_same_data, self._clients, other._clients))
        )


class DatasetDataSource(SampledSource):
    """Draws cohorts of datasets, uniformly.

    It reads its datasets' steps once, so its rounds are as fast as those of array-backed clients.
    The seed chooses clients only: a dataset's own `shuffle` has its own.

    Args:
        datasets: One `tf.data.Dataset` for each client, all with the same `element_spec`.
        replace: Whether a client may come more than once in a cohort. By default it may.
        seed: An integer of at least 0 that fixes the cohorts, on every platform and release.

    Raises:
        ValueError: If `datasets` is empty or its element types differ.

    Examples:
        >>> datasets = [tf.data.Dataset.range(size) for size in range(1, 10)]
        >>> cohorts = tff.program.DatasetDataSource(datasets, replace=False, seed=1).iterator()
        >>> len(set(cohorts.select(4)))
        4
    """

    def __init__(
        self,
        datasets: Sequence[tf.data.Dataset],
        *,
        replace: bool | None = None,
        seed: int | None = None,
    ) -> None:
        clients = _checked(datasets)
        member = types.SequenceType(types.tensorflow_to_type(clients[0].element_spec))
        federated_type = types.FederatedType(member, types.CLIENTS)
        super().__init__(clients, federated_type, Sampler(len(clients), replace, seed))

    def iterator(self) -> DatasetDataSourceIterator:
        """Returns a stream of cohorts: the same each time if a seed was given, or else new."""
        sampler = self._sampler.restarted()
        return DatasetDataSourceIterator._over(self._clients, self._federated_type, sampler)

    def _identities(self) -> list[object]:
        return [vars(dataset)[CLIENT_MARK] for dataset in self._clients]


def _checked_type(federated_type: Any) -> types.FederatedType:
    if not isinstance(federated_type, types.FederatedType):
        raise TypeError(f"federated_type: expected a FederatedType, found {federated_type!r}.")
    return federated_type


def _checked(datasets: Any) -> tuple[Any, ...]:
    if not isinstance(datasets, Sequence):
        raise TypeError(
            "datasets: expected a sequence with one `tf.data.Dataset` for each client, "
            f"found {type(datasets).__name__}."
        )
    clients = checks.copied(datasets)
    if not clients:
        raise ValueError("datasets: expected at least one dataset, found none.")
    expected = getattr(clients[0], "element_spec", None)
    for index, dataset in enumerate(clients):
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(
                f"datasets[{index}]: expected a `tf.data.Dataset`, found {type(dataset).__name__}."
            )
        if dataset.element_spec is not expected and dataset.element_spec != expected:
            raise ValueError(
                f"datasets[{index}], client {index}: expected the element type of "
                f"`datasets[0]`, {expected}, found {dataset.element_spec}."
            )
        # So that a private round knows the client again behind a `map` or a `batch`. It must not
        # pass for a client's id, which would be the same in another process.
        vars(dataset).setdefault(CLIENT_MARK, ("address", id(dataset)))
        if vars(dataset).setdefault(INDEX_MARK, index) != index:
            vars(dataset)[INDEX_MARK] = ...
    records.gather(clients)
    return clients


def _same_data(first: Any, second: Any) -> bool:
    if first is second:
        return True
    try:
        if dataset_graphs.to_graph(first) == dataset_graphs.to_graph(second):
            return True
    except ValueError:
        pass
    if first.cardinality() == second.cardinality() == tf.data.INFINITE_CARDINALITY:
        return False
    for a, b in itertools.zip_longest(first, second):
        if a is None or b is None:
            return False
        left, right = (tf.nest.flatten(element, expand_composites=True) for element in (a, b))
        if len(left) != len(right) or not all(map(np.array_equal, left, right)):
            return False
    return True
