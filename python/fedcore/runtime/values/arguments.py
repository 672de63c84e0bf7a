"""Checks the argument of a call against its type, and splits it into leaves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedcore import _core, _providers
from fedcore.runtime.sequences.numpy_datasets import NumpyDataset, column_of
from fedcore.runtime.values import columns, layouts
from fedcore.runtime.values.columns import Column
from fedcore.tracing.computation import Computation, PolymorphicComputation, node_of
from fedcore.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    arrays,
    containers,
    nests,
    tensors,
)
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

MAX_LISTED_ELEMENTS = 10_000_000
"""The length at which a sequence given as a Python iterable is taken to be endless."""


class Arguments:
    """The leaves of an argument: buffers, columns, and the nodes of computations."""

    def __init__(self, value: Any, kind: Type | None, where: Where) -> None:
        self.leaves: list[Any] = []
        self.clients: int | None = None
        # A dataset's generators and resources live only as long as its Python object does.
        self.datasets: list[Any] = []
        # Those at the clients, as they were given.
        self.cohorts: list[columns.Cohort | list[object]] = []
        # For each of those, the position of its leaf, and the place to name in an error.
        self._cohort_leaves: list[tuple[int, Where]] = []
        # For the other sequences at the clients, which object each client was given as.
        self.listed: list[list[int]] = []
        self._counted = where
        # For each sequence that is not at the clients, by its position, a column of one.
        self._single_sequences: dict[int, Column] = {}
        if kind is not None:
            self._read(value, kind, where)

    def counts_passes(self, position: int) -> bool:
        """Whether reading this sequence changes what it gives next, as with a seeded shuffle."""
        column = self._single_sequences.get(position, self.leaves[position])
        return isinstance(column, Column) and column.counts_passes

    def copy_of(self, position: int, clients: int | None) -> Any:
        """Such a sequence, unread: as a column for so many clients, or else as a tensor."""
        single = self._single_sequences.get(position)
        if single is None:
            return self.leaves[position]
        return single.item(0) if clients is None else single.repeated(clients)

    def keep_clients(self, positions: list[int]) -> None:
        """Leaves out all other clients."""
        given: Iterable[tuple[Any, Any]] = zip(self.cohorts, self._cohort_leaves, strict=True)
        self.cohorts, self._cohort_leaves, self.listed, self.clients = [], [], [], len(positions)
        cohorts = {index: (cohort, where) for cohort, (index, where) in given}
        leaves, self.leaves = self.leaves, []
        for index, leaf in enumerate(leaves):
            if index in cohorts:
                cohort, where = cohorts[index]
                is_list = isinstance(cohort, list)
                part = [cohort[at] for at in positions] if is_list else cohort[positions]
                self._read_clients(part, leaf.kind, where)
            elif isinstance(leaf, Column):
                self.leaves.append(columns.from_items(leaf.kind, list(map(leaf.item, positions))))
            else:
                self.leaves.append(leaf)

    def _note_cohort(self, cohort: columns.Cohort | list[object], where: Where) -> None:
        """Call it before the cohort's column joins the leaves."""
        self.cohorts.append(cohort)
        self._cohort_leaves.append((len(self.leaves), where))

    def _read(self, value: Any, kind: Type, where: Where) -> None:
        for item, leaf, place in nests.flatten(value, kind, where):
            if isinstance(leaf, TensorType):
                self.leaves.append(
                    item if _is_on_device(item, leaf) else arrays.to_array(item, leaf, place)
                )
            elif isinstance(leaf, SequenceType):
                column = self._sequences([item], leaf, place, at_clients=False)
                self._single_sequences[len(self.leaves)] = column
                self.leaves.append(column.item(0))
            elif isinstance(leaf, FunctionType):
                self.leaves.append(_function(item, leaf, place))
            elif not isinstance(leaf, FederatedType):
                raise place.mismatch("data or a computation", leaf)
            elif leaf.all_equal or leaf.placement.is_server():
                self._read(item, leaf.member, place)
            else:
                self._read_clients(item, leaf.member, place)

    def _count(self, clients: int, where: Where) -> None:
        if self.clients is None:
            self.clients, self._counted = clients, where
        elif clients != self.clients:
            raise ValueError(
                f"{where}: expected {self.clients} clients, as in {self._counted}; found {clients}."
            )

    def _read_clients(self, value: Any, member: Type, where: Where) -> None:
        is_cohort = isinstance(value, columns.Cohort) and isinstance(member, SequenceType)
        if is_cohort and (column := value.column(member, where)) is not None:
            self._count(len(value), where)
            self._note_cohort(value, where)
            self.datasets.append(value)
            self.leaves.append(column)
        elif arrays.is_array_like(value) and isinstance(member, TensorType) and np.ndim(value):
            self._count(len(value), where)
            self.leaves.append(self._stacked(value, member, where))
        elif _is_struct_of_arrays(value, member):
            for item, leaf, place in nests.flatten(value, member, where):
                self._read_clients(item, leaf, place)
        elif _is_list_of_clients(value):
            members = value if type(value) is list else list(value)
            self._count(len(members), where)
            self._read_members(members, member, where)
        else:
            raise where.mismatch(
                f"a list with one {member} for each client",
                f"a value of type {type(value).__name__}",
            )

    def _stacked(self, value: Any, member: TensorType, where: Where) -> Column:
        shape = None if member.shape is None else (None, *member.shape)
        if layouts.is_fixed(member) and _is_on_device(value, TensorType(member.dtype, shape)):
            return columns.DeviceColumn(member, value)
        try:
            return columns.TensorColumn(
                member, arrays.to_array(value, TensorType(member.dtype, shape), where)
            )
        except TypeError:
            # Client by client: to name the one at fault, or because they differ in shape.
            items = value if isinstance(value, list | np.ndarray) else np.asarray(value)
            return _one_by_one(arrays.rows(items), member, where)

    def _read_members(self, members: list[Any], kind: Type, where: Where) -> None:
        if isinstance(kind, StructType):
            fields = _transpose(members, kind, where)
            for (key, child), field in zip(nests.keyed(kind), fields, strict=True):
                self._read_members(field, child, where.field(key))
        elif isinstance(kind, SequenceType):
            self.leaves.append(self._sequences(members, kind, where, at_clients=True))
        else:
            assert isinstance(kind, TensorType)
            self.leaves.append(self._tensors(members, kind, where))

    def _tensors(self, members: list[Any], kind: TensorType, where: Where) -> Column:
        if members and _core.uniform_arrays(members):
            first = arrays.to_array(members[0], kind, where.at_client(0))
            if first is members[0] and first.dtype != object:
                return columns.TensorColumn(kind, members)
        elif members and layouts.is_fixed(kind) and _are_plain(members):
            return self._stacked(members, kind, where)
        return _one_by_one(members, kind, where)

    def _sequences(
        self, members: list[Any], kind: SequenceType, where: Where, at_clients: bool
    ) -> Column:
        def place(client: int) -> Where:
            return where.at_client(client) if at_clients else where

        def listed(clients: Iterable[int]) -> Column:
            found = [_elements(members[client], kind, place(client)) for client in clients]
            return columns.ListedSequences(kind, found)

        dataset, classes = tensors.tensorflow_class("data.Dataset") or (), set(map(type, members))
        if any(issubclass(found, (dataset, NumpyDataset)) for found in classes):
            self.datasets.append(members)
            if at_clients:
                self._note_cohort(members, where)
        elif at_clients:
            self.listed.append(list(map(id, members)))
        if not any(issubclass(found, dataset) for found in classes):
            column = column_of(members, kind, place) if classes == {NumpyDataset} else None
            return listed(range(len(members))) if column is None else column
        return _providers.datasets().read(members, kind, place, lambda at: listed([at]).item(0))


def _is_on_device(value: Any, kind: TensorType) -> bool:
    """Whether this is an array such as JAX's, which fits as it is and need not leave its device."""
    if type(value) is np.ndarray or not hasattr(value, "devices"):
        return False
    return value.dtype == kind.dtype and tensors.shape_accepts(kind.shape, value.shape)


def _function(value: Any, kind: FunctionType, where: Where) -> Any:
    if isinstance(value, PolymorphicComputation):
        value = value.fn_for_argument_type(kind.parameter)
    if not isinstance(value, Computation):
        raise where.mismatch(kind, f"a value of type {type(value).__name__}")
    nests.check_assignable(kind, value.type_signature, where)
    return node_of(value)


def _is_list_of_clients(value: Any) -> bool:
    is_sized = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return is_sized and not isinstance(value, str | bytes) and not hasattr(value, "_fields")


def _is_struct_of_arrays(value: Any, member: Type) -> bool:
    """A list or a plain tuple always lists clients; other containers hold one array a field."""
    if not isinstance(member, StructType) or _is_list_of_clients(value):
        return False
    pending, found_any = [value], False
    while pending:
        item = pending.pop()
        if arrays.is_array_like(item) or isinstance(item, columns.Cohort):
            found_any = True
        elif (fields := containers.fields(item)) is None:
            return False
        else:
            pending += fields[1]
    return found_any and not arrays.is_array_like(value)


def _are_plain(members: list[Any]) -> bool:
    """Whether the members are scalars and lists, which one conversion can check all at once."""
    return all(
        issubclass(kind, np.generic) or not hasattr(kind, "__array__")
        for kind in set(map(type, members))
    )


def _one_by_one(members: Iterable[Any], kind: TensorType, where: Where) -> Column:
    items = []
    for client, member in enumerate(members):
        try:
            items.append(arrays.to_array(member, kind, where))
        except TypeError:
            # Naming the client costs more than the check, so it waits for a failure.
            arrays.to_array(member, kind, where.at_client(client))
            raise
    return columns.TensorColumn(kind, items)


def _transpose(members: list[Any], kind: StructType, where: Where) -> list[list[Any]]:
    """For each field of `kind`, its value at every client."""
    names = nests.names_of(kind)
    classes = set(map(type, members))
    if members and len(classes) == 1 and set(map(_length, members)) == {len(names)}:
        if isinstance(members[0], dict) and None not in names:
            if all(all(name in member for member in members) for name in names):
                return [[member[name] for member in members] for name in names]
        elif classes <= {tuple, list}:
            return [[member[index] for member in members] for index in range(len(names))]
    if not any(names):
        _check_one_order(members, where)
    rows = [nests.split(item, kind, where.at_client(i)) for i, item in enumerate(members)]
    return [[row[index] for row in rows] for index in range(len(names))]


def _check_one_order(members: list[Any], where: Where) -> None:
    """A type without names takes a mapping's fields as they come, which must not swap any."""
    first = None
    for client, member in enumerate(members):
        if isinstance(member, Mapping):
            keys = list(member)
            first = first or keys
            if keys != first:
                advice = "The type has no names to match them by."
                raise where.at_client(client).mismatch(f"the keys {first}, in order", keys, advice)


def _length(member: Any) -> int | None:
    return len(member) if isinstance(member, dict | list | tuple) else None


def _elements(value: Any, kind: SequenceType, where: Where) -> list[list[Array]]:
    """A sequence that is no dataset, as the arrays of each element in a dataset's order."""
    is_scalar = arrays.is_array_like(value) and not np.ndim(value)
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping) or is_scalar:
        raise where.mismatch(
            f"a dataset or a list for {kind}", f"a value of type {type(value).__name__}"
        )
    if not layouts.can_pack(kind):
        raise where.mismatch(f"a tf.data.Dataset for {kind}", f"a {type(value).__name__}")
    order = layouts.component_order(kind)
    elements = []
    for index, element in enumerate(arrays.rows(value)):
        if index == MAX_LISTED_ELEMENTS:
            raise ValueError(
                f"{where}: expected at most {MAX_LISTED_ELEMENTS:,} elements, found more. "
                "Pass a longer or endless sequence as a tf.data.Dataset."
            )
        found = nests.flatten(element, kind.element, where.field(index))
        leaves = [arrays.to_array(*leaf) for leaf in found]
        elements.append([leaves[position] for position in order])
    return elements
