"""Values at the clients. Each leaf of a value is one column, with an item for each client."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from fedcore import _providers
from fedcore.runtime.language import Buffer
from fedcore.runtime.values import layouts
from fedcore.types import SequenceType, TensorType, arrays
from fedcore.types.arrays import Array
from fedcore.types.core import LeafType
from fedcore.types.nests import Where

_T = TypeVar("_T")
CLIENT_MARK = "_fedcore_client"
"""The attribute in which a `ClientData` notes whose dataset it has made."""
DATA_MARK = "_fedcore_client_data"
# Its place in a `DatasetDataSource`, or `...` if it has had several.
INDEX_MARK = "_fedcore_client_index"
"""The one that stands for that `ClientData`, since an id names a client only within it."""


def mark_client(dataset: _T, client_id: object, data: object = None) -> _T:
    vars(dataset)[CLIENT_MARK] = client_id
    if data is not None:
        vars(dataset).setdefault(DATA_MARK, vars(data).setdefault(DATA_MARK, object()))
    return dataset


def host_array(value: Buffer) -> Array:
    """Any language's tensor as an array, uncopied where it can be. It must not be written to."""
    return value if type(value) is np.ndarray else arrays.unwrap(value)


class Column(abc.ABC):
    """One leaf of a value at the clients, of type `kind`."""

    kind: LeafType

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def chunk(self, start: int, stop: int) -> Column:
        """Some consecutive clients. This copies none of their data."""

    @abc.abstractmethod
    def sizes(self) -> Array | int:
        """The bytes that each client takes when a chunk is put together."""

    @abc.abstractmethod
    def item(self, client: int) -> Buffer:
        """One client's tensor or sequence. A sequence of no language is a column of one."""

    def stacked(self) -> Array:
        """For a column of tensors of one shape: one array, with the clients on its first axis."""
        raise NotImplementedError

    @property
    def counts_passes(self) -> bool:
        """Whether reading an item changes what it gives next, as with a seeded shuffle."""
        return False

    def repeated(self, count: int) -> Column:
        """For a column of one dataset: so many copies, each unread."""
        raise NotImplementedError

    @classmethod
    def joined(cls, kind: SequenceType, items: Sequence[Any]) -> Column:
        """The column of sequences that are each a column of this class."""
        raise NotImplementedError

    def lasting_arrays(self) -> list[Array]:
        """The arrays that all rounds share, which a backend may send to its workers once."""
        return []


class TensorColumn(Column):
    """One array with the clients on its first axis, or the arrays as the user gave them."""

    kind: TensorType

    def __init__(self, kind: TensorType, items: Array | list[Array]) -> None:
        self.kind = kind
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def chunk(self, start: int, stop: int) -> TensorColumn:
        return TensorColumn(self.kind, self.items[start:stop])

    def sizes(self) -> Array | int:
        if layouts.is_fixed(self.kind):
            return layouts.fixed_size(self.kind)
        if isinstance(self.items, np.ndarray):
            return self.items[:1].nbytes
        return np.fromiter((item.nbytes for item in self.items), np.int64, len(self))

    def stacked(self) -> Array:
        return layouts.pack(self.items, self.kind)[0]

    def arrays(self) -> list[Array]:
        if isinstance(self.items, np.ndarray):
            return [self.items[client, ...] for client in range(len(self))]
        return self.items

    def item(self, client: int) -> Array:
        return self.items[client, ...] if isinstance(self.items, np.ndarray) else self.items[client]


class DeviceColumn(TensorColumn):
    """A language's own array of all clients. It comes to the host only if something there asks."""

    def __init__(self, kind: TensorType, buffer: Buffer) -> None:
        self.kind = kind
        self.buffer = buffer

    @functools.cached_property
    def items(self) -> Array:  # type: ignore[override]
        return host_array(self.buffer)

    def __len__(self) -> int:
        return len(self.buffer)


class PackedColumn(Column):
    """Sequences that are held as arrays, with no `tf.data` object for any client."""

    kind: SequenceType

    @abc.abstractmethod
    def chunk(self, start: int, stop: int) -> PackedColumn: ...

    @abc.abstractmethod
    def pack(self) -> layouts.PackedSequences:
        """All of this column's clients; the runtime calls it on one chunk at a time."""

    def item(self, client: int) -> Buffer:
        return self.chunk(client, client + 1)


@dataclasses.dataclass(frozen=True)
class ListedSequences(PackedColumn):
    """Sequences that came as Python lists. An element is its arrays, in a dataset's order."""

    kind: SequenceType
    clients: list[list[list[Array]]]

    def __len__(self) -> int:
        return len(self.clients)

    def chunk(self, start: int, stop: int) -> ListedSequences:
        return ListedSequences(self.kind, self.clients[start:stop])

    def sizes(self) -> Array:
        sizes = (sum(a.nbytes for element in client for a in element) for client in self.clients)
        return np.fromiter(sizes, np.int64, len(self))

    def repeated(self, count: int) -> ListedSequences:
        return ListedSequences(self.kind, self.clients * count)

    @classmethod
    def joined(cls, kind: SequenceType, items: Sequence[Any]) -> ListedSequences:
        return cls(kind, [client for item in items for client in item.clients])

    def pack(self) -> layouts.PackedSequences:
        return layouts.pack_sequences(self.clients, self.kind)


class Cohort(Sequence[Any]):
    """Clients' datasets that can hand themselves to the runtime as one column."""

    @abc.abstractmethod
    def column(self, kind: SequenceType, where: Where) -> Column | None:
        """The clients as sequences of `kind`; None if they are to be read as a list.

        Raises a TypeError if they are not of that kind.
        """

    @abc.abstractmethod
    def identities(self) -> list[object]:
        """For each client, something that is equal only for the same client."""


def from_items(kind: Any, items: Sequence[Buffer]) -> Column:
    if isinstance(kind, SequenceType):
        if not items:
            return ListedSequences(kind, [])
        if len(set(map(type, items))) == 1 and isinstance(items[0], Column):
            return items[0].joined(kind, items)
        return _providers.datasets().column(kind, items)
    return TensorColumn(kind, list(map(host_array, items)))


def repeated(kind: Any, item: Buffer, count: int) -> Column:
    """The column in which every client has the same item."""
    if isinstance(kind, SequenceType):
        return from_items(kind, [item]).repeated(count)
    array = host_array(item)
    return TensorColumn(kind, np.broadcast_to(array, (count, *array.shape)))


def concatenate(kind: Any, chunks: Sequence[Any]) -> Column:
    if isinstance(kind, SequenceType):
        return from_items(kind, [chunk.item(at) for chunk in chunks for at in range(len(chunk))])
    if chunks and layouts.is_fixed(kind):
        return TensorColumn(kind, np.concatenate([chunk.stacked() for chunk in chunks]))
    return TensorColumn(kind, [item for chunk in chunks for item in chunk.arrays()])
