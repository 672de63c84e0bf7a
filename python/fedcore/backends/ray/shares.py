"""Cuts a pass into one share of consecutive clients for each worker."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore.backends.ray import datasets, functions, parcels
from fedcore.backends.ray.parcels import Call, Parcel
from fedcore.backends.ray.store import Store, Stored
from fedcore.backends.ray.worker import Task
from fedcore.runtime.columns import DatasetColumn, TensorColumn
from fedcore.runtime.program import Slot
from fedcore.runtime.scheduling import Pass
from fedcore.tensorflow import packing
from fedcore.types.arrays import Array

# The part of a round's work that is taken to be the same for every client, however small.
_FIXED_COST = 0.05


@dataclasses.dataclass(frozen=True)
class Share:
    clients: range
    # A `Task`.
    task: Parcel
    # What a worker keeps between rounds, and what it uses once.
    needs: Sequence[Stored]
    broadcasts: Sequence[Stored]


# For some rows of a column: what to pickle, and the stored objects inside that, by their ids.
_Cutter: TypeAlias = Callable[[int, int], tuple[Any, dict[int, Stored]]]


def balance(measures: Sequence[Array], clients: int, workers: int) -> list[range]:
    """At most `workers` ranges of about equal work. A measure has a size or NaN for each client."""
    work = np.full(clients, _FIXED_COST / clients)
    for measure in measures:
        is_known = ~np.isnan(measure)
        if measure[is_known].any():
            sizes = np.where(is_known, measure, measure[is_known].mean())
            work += sizes / sizes.sum()
    ends = np.cumsum(work)
    middles = ends - work / 2
    cuts = [0]
    for left in range(workers, 1, -1):
        # Aiming at a part of what is left keeps the others busy beside one huge client.
        done = ends[cuts[-1] - 1] if cuts[-1] else 0
        cut = int(np.searchsorted(middles, done + (ends[-1] - done) / left))
        cuts.append(min(max(min(cut, clients - left + 1), cuts[-1] + 1), clients))
    return [range(*pair) for pair in itertools.pairwise([*cuts, clients]) if pair[0] < pair[1]]


def divide(
    step: Pass,
    constants: Mapping[Slot, Any],
    values: Mapping[Slot, Any],
    clients: range,
    workers: int,
    store: Store,
    max_array_bytes: float,
) -> Iterator[Share]:
    """The shares in the clients' order. Raises `CannotTravelError`."""
    program = _stored_pass(step, constants, store)
    cutters, measures, singles = {}, [], {}
    for position, slot in enumerate(step.inputs):
        if slot.per_client:
            cutters[position], found = _cutter(values[slot], store, max_array_bytes)
            measures += found
        elif slot not in constants:
            singles[position] = values[slot]
    places = store.broadcast(list(singles.values()))
    broadcasts = list(dict.fromkeys(stored for stored, _ in places))
    shared = {
        position: (broadcasts.index(stored), index)
        for position, (stored, index) in zip(singles, places, strict=True)
    }
    for rows in balance(measures, len(clients), workers):
        columns, inside = {}, {id(program): program}
        for position, cut in cutters.items():
            columns[position], more = cut(rows.start, rows.stop)
            inside.update(more)
        own = clients[rows.start : rows.stop]
        keys = {identity: stored.key for identity, stored in inside.items()}
        task = parcels.wrap(Task(program.key, own, columns, shared), keys, in_place=True)
        yield Share(own, task, list(inside.values()), broadcasts)


def _stored_pass(step: Pass, constants: Mapping[Slot, Any], store: Store) -> Stored:
    found = store.find(step)
    if found:
        stored, (tokens, digest) = found
        # A Python function may close over values that have changed since it was sent.
        if not tokens or _digest(tokens) == digest:
            return stored
    used = {slot: constants[slot] for slot in step.inputs if slot in constants}
    parcel = parcels.wrap((step, used))
    return store.keep(step, store.put(parcel), (parcel.tokens, _digest(parcel.tokens)))[0]


def _digest(tokens: Sequence[bytes]) -> bytes:
    parcel = parcels.wrap(functions.python_functions(tokens))
    digest = hashlib.sha256(parcel.pickled)
    for buffer in parcel.buffers:
        digest.update(buffer.data)
    return digest.digest()


def _cutter(column: Any, store: Store, max_array_bytes: float) -> tuple[_Cutter, list[Array]]:
    """How to cut `column`, and what it tells of each client's work."""
    if isinstance(column, DatasetColumn):
        return _dataset_cutter(column, store)
    sizes = column.sizes()
    measures = [sizes.astype(float)] if np.ndim(sizes) else []
    lasting = column.lasting_arrays()
    if lasting and sum(array.nbytes for array in lasting) <= max_array_bytes:
        return _lasting_cutter(column, lasting, store), measures

    def cut(start: int, stop: int) -> tuple[Any, dict[int, Stored]]:
        part = column.chunk(start, stop)
        if isinstance(part, TensorColumn) and packing.is_fixed(part.kind):
            part = TensorColumn(part.kind, part.stacked())
        return part, {}

    return cut, measures


def _dataset_cutter(column: DatasetColumn, store: Store) -> tuple[_Cutter, list[Array]]:
    def put(record: Any) -> tuple[Stored, Any]:
        portable, sizes = datasets.portable(record, column.kind)
        return store.keep(record.variant, store.put(parcels.wrap(portable)), sizes, column.kind)

    entries = [store.find(record.variant, column.kind) or put(record) for record in column.records]

    def cut(start: int, stop: int) -> tuple[Any, dict[int, Stored]]:
        records = [stored for stored, _ in entries[start:stop]]
        return Call(DatasetColumn, (column.kind, records)), {id(item): item for item in records}

    return cut, list(np.array([sizes for _, sizes in entries], float).T)


def _lasting_cutter(column: Any, arrays: Sequence[Array], store: Store) -> _Cutter:
    """For a dataclass that picks its clients' rows from arrays which every round shares."""

    def put(array: Array) -> tuple[Stored, Any]:
        # NumPy pickles only plain, contiguous arrays without a copy for each worker.
        parcel = parcels.wrap(np.ascontiguousarray(array), in_place=True)
        return store.keep(array, store.put(parcel))

    inside = {id(array): (store.find(array) or put(array))[0] for array in arrays}

    def cut(start: int, stop: int) -> tuple[Any, dict[int, Stored]]:
        part = column.chunk(start, stop)
        fields = tuple(getattr(part, field.name) for field in dataclasses.fields(part))
        return Call(type(part), fields), inside

    return cut
