"""What each client keeps between rounds."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.program.checkpoints.growing import GrowingState
from fedcore.runtime.values.arguments import Arguments
from fedcore.types import CLIENTS, FederatedType, TensorType, Type, arrays, nests, tensors
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape
from fedcore.types.nests import Where

ClientId: TypeAlias = int | str
# Of its fields in a checkpoint.
_VERSION = 1


class ClientStates(GrowingState):
    """A value for each client, which is `default` until another is put.

    Memory grows with the clients that have been put, whatever the population. As part of a
    program's state it goes into checkpoints, and is loaded at any size.

    `get` gives arrays with the clients on their first axis, in the containers of `default`. `put`
    takes those, or a computation's list. Ids are all integers or all strings, such as a cohort's
    `client_ids`. A state is a nest of numbers and arrays; hold several in a dict, since a
    computation reads a list or a tuple as its clients.

    `put` changes the store in place. `copy()` gives one that shares its memory and changes apart
    from it. A client takes the bytes of its state and about 100 more, and saving takes as much
    again for a moment.

    Args:
        default: One client's first state: a nest of numbers and arrays.

    Examples:
        >>> states = tff.simulation.ClientStates({"visits": 0})
        >>> states.put(["al"], {"visits": [3]})
        >>> states.get(["bo", "al"])["visits"].tolist()
        [0, 3]
    """

    def __init__(self, default: object) -> None:
        where = Where("default")
        self._type = arrays.infer_type(default, where)
        leaves = []
        for value, kind, place in nests.flatten(default, self._type, where):
            if not isinstance(kind, TensorType) or kind.dtype == tensors.STRING:
                raise place.mismatch("numbers or booleans", kind)
            leaves.append(arrays.to_array(value, kind, place)[None])
        self._kinds: list[TensorType] = nests.leaf_types(self._type)
        self._ends = list(itertools.accumulate((leaf.nbytes for leaf in leaves), initial=0))
        (self._default,) = self._packed(leaves, 1)
        # Bytes cannot change, so copies of the store share them.
        self._rows: dict[ClientId, bytes] = {}

    @property
    def member_type(self) -> Type:
        """The type of one client's state."""
        return self._type

    @property
    def client_ids(self) -> list[ClientId]:
        """The clients that have been put, in the order of their first `put`."""
        return list(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<ClientStates of {len(self):,} clients: {self._type}>"

    def get(self, ids: Iterable[object]) -> Any:
        """Returns a nest like `default`, whose arrays have these clients on a first axis.

        A computation takes it as a value at the clients. For that, `default` must not be a list or
        a plain tuple, which would be read as a list of clients: put those in a dict.

        Args:
            ids: Integers or strings, such as a cohort's `client_ids`.
        """
        rows = [self._rows.get(key, self._default) for key in self._keys(ids)]
        return nests.pack(self._type, (leaf.copy() for leaf in self._unpacked(rows)))

    def put(self, ids: Iterable[object], values: object) -> None:
        """Replaces the states of these clients, or of none if it raises.

        Args:
            ids: Distinct integers or strings.
            values: Stacked arrays, as `get` gives; or a list with a state for each client, as a
                computation gives.
        """
        keys = self._keys(ids)
        if len(set(keys)) < len(keys):
            ((twice, _),) = collections.Counter(keys).most_common(1)
            advice = "Give the data source `replace=False`."
            raise checks.invalid("ids", "distinct clients", f"{twice!r} twice", advice)
        if (
            keys
            and isinstance(keys[0], int)
            and not -(2**63) <= int(min(keys)) <= int(max(keys)) < 2**63
        ):
            raise checks.invalid("ids", "integers that fit int64", f"{min(keys)} to {max(keys)}")
        given = self._stacked(values)
        for leaf in given:
            if len(leaf) != len(keys):
                raise checks.invalid("values", f"{len(keys)} clients, as in ids", len(leaf))
        self._rows.update(zip(keys, self._packed(given, len(keys)), strict=True))

    def copy(self) -> ClientStates:
        """Returns a store that `put` changes apart from this one. The two share their memory."""
        return self._with_rows(self._rows.copy())

    __copy__ = copy

    def _with_rows(self, rows: dict[ClientId, bytes]) -> ClientStates:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _rows=rows)
        return other

    def _keys(self, ids: Iterable[object]) -> list[ClientId]:
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
            raise checks.mismatch("ids", "a list of ids", checks.brief(ids))
        listed: list[Any] = np.asarray(ids).tolist() if hasattr(ids, "__array__") else list(ids)
        if not set(map(type, listed)) <= {int, str}:
            listed = [_plain_id(item, index) for index, item in enumerate(listed)]
        # The id 7 and the id "7" would be two clients.
        first = next(itertools.chain(self._rows, listed), None)
        if set(map(type, listed)) - {type(first)}:
            index = next(i for i, key in enumerate(listed) if type(key) is not type(first))
            raise checks.mismatch(f"ids[{index}]", f"an id like {first!r}", repr(listed[index]))
        return listed

    def _stacked(self, values: object) -> list[Array]:
        where = Where("values")
        is_listed = type(values) is list and not self._is_stacked(values)
        if is_listed:
            read = Arguments(values, FederatedType(self._type, CLIENTS), where)
            return [column.stacked() for column in read.leaves]
        return [
            arrays.to_array(value, TensorType(kind.dtype, (None, *known_shape(kind))), place)
            for value, kind, place in nests.flatten(values, self._type, where)
        ]

    def _is_stacked(self, values: list[object]) -> bool:
        """Whether a list is that of a `default` list's fields, and not one of clients."""
        if getattr(self._type, "python_container", None) is not list:
            return False
        return not all(isinstance(item, list | tuple) for item in values)

    def _packed(self, leaves: list[Array], count: int) -> list[bytes]:
        table = np.empty((count, self._ends[-1]), np.uint8)
        for leaf, (start, stop) in zip(leaves, itertools.pairwise(self._ends), strict=True):
            flat = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
            table[:, start:stop] = flat.reshape(count, stop - start)
        return [row.tobytes() for row in table]

    def _unpacked(self, rows: list[bytes]) -> list[Array]:
        """Read-only views of one joined copy."""
        table = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), self._ends[-1])
        return [
            table[:, start:stop].view(kind.dtype).reshape(len(rows), *known_shape(kind))
            for kind, (start, stop) in zip(self._kinds, itertools.pairwise(self._ends), strict=True)
        ]

    def _fields(
        self, integer_ids: object, string_ids: object, leaves: Iterable[object]
    ) -> dict[str, object]:
        states = nests.skeleton(self._type, iter(leaves))
        return {
            "version": _VERSION,
            "integer_ids": integer_ids,
            "string_ids": string_ids,
            "states": states,
        }

    def _stored_fields(self) -> Mapping[str, object]:
        integers = np.array([key for key in self._rows if isinstance(key, int)], np.int64)
        strings = np.array([key for key in self._rows if isinstance(key, str)], object)
        return self._fields(integers, strings, self._unpacked(list(self._rows.values())))

    def _expected_fields(self) -> Mapping[str, object]:
        kinds = (TensorType(kind.dtype, (None, *known_shape(kind))) for kind in self._kinds)
        return self._fields(TensorType(np.int64, [None]), TensorType(np.str_, [None]), kinds)

    def _restored(self, fields: Mapping[str, Any]) -> ClientStates:
        if fields["version"] != _VERSION:
            advice = "A newer fedcore wrote it."
            raise checks.invalid("ClientStates", f"version {_VERSION}", fields["version"], advice)
        restored = self._with_rows({})
        restored.put([*fields["integer_ids"].tolist(), *fields["string_ids"]], fields["states"])
        return restored


def ids_of(cohort: object, client_ids: Iterable[object] | None) -> list[object]:
    """Those that a user gave, or else the cohort's own."""
    ids = getattr(cohort, "client_ids", None) if client_ids is None else client_ids
    if ids is None:
        advice = "Pass their ids too, or take the cohort from a ClientData's data source."
        raise checks.mismatch("cohort", "one with client_ids", type(cohort).__name__, advice)
    return list(ids)


def _plain_id(item: object, index: int) -> ClientId:
    value = item.numpy() if hasattr(item, "numpy") else item
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | np.integer):
        raise checks.mismatch(f"ids[{index}]", "an integer or a string", checks.brief(item))
    return int(value)
