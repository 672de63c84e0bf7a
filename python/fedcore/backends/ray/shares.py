"""What a worker is sent to run some consecutive clients of a pass."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore.backends.ray import balancing, datasets, parcels
from fedcore.backends.ray.parcels import Call, Parcel
from fedcore.backends.ray.pools import Pool
from fedcore.backends.ray.store import Store, Stored
from fedcore.backends.ray.worker import Task
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Slot
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.runtime.sequences.recipes import Recipes
from fedcore.runtime.values import frozen, layouts
from fedcore.runtime.values.columns import Column, TensorColumn, host_array
from fedcore.types import tensors
from fedcore.types.arrays import Array

# With fewer, a worker's threads would mostly wait for one another at the end of a piece.
_MIN_CLIENTS_PER_THREAD = 2


@dataclasses.dataclass(frozen=True)
class Share:
    clients: range
    # All but the first may be handed over to other workers.
    pieces: Sequence[range]
    # A `Task`.
    task: Parcel
    # What a worker keeps between rounds, and what it uses once.
    needs: Sequence[Stored]
    broadcasts: Sequence[Stored]


# The stored objects inside something that is pickled, by their ids.
_Inside: TypeAlias = dict[int, Stored]
# For some rows of a column: what to pickle.
_Cutter: TypeAlias = Callable[[int, int], tuple[Any, _Inside]]


class Division:
    """A pass as one share for each worker, in the clients' order. Raises `CannotTravelError`."""

    def __init__(
        self,
        step: Pass,
        constants: Mapping[Slot, Any],
        values: Mapping[Slot, Any],
        clients: range,
        pool: Pool,
    ) -> None:
        self._first = clients.start
        self._program = _stored_pass(step, constants, pool.store)
        self._cutters: dict[int, _Cutter] = {}
        measures, singles = [], {}
        for position, slot in enumerate(step.inputs):
            if slot.per_client:
                self._cutters[position], found = _cutter(values[slot], pool)
                measures += found
            elif slot not in constants:
                singles[position] = _unchanging(values[slot])
        places = pool.store.broadcast(list(singles.values()))
        self._broadcasts = list(dict.fromkeys(stored for stored, _ in places))
        self._shared = {
            position: (self._broadcasts.index(stored), index)
            for position, (stored, index) in zip(singles, places, strict=True)
        }
        work = balancing.estimate_work(measures, len(clients))
        rows = balancing.even_shares(work, len(pool.active))
        least = _MIN_CLIENTS_PER_THREAD * pool.threads if len(rows) > 1 else len(clients)
        self.shares = []
        for share in rows:
            own = clients[share.start : share.stop]
            pieces = balancing.shrinking_pieces(work[share.start : share.stop], least)
            self.shares.append(self.share_of([own[piece.start : piece.stop] for piece in pieces]))

    def share_of(self, pieces: Sequence[range]) -> Share:
        clients = range(pieces[0].start, pieces[-1].stop)
        columns, inside = {}, {id(self._program): self._program}
        for position, cut in self._cutters.items():
            columns[position], more = cut(clients.start - self._first, clients.stop - self._first)
            inside.update(more)
        if any(stored.has_state for stored in (*inside.values(), *self._broadcasts)):
            pieces = [clients]
        keys = {identity: stored.key for identity, stored in inside.items()}
        task = Task(self._program.key, pieces, columns, self._shared)
        parcel = parcels.wrap(task, keys, in_place=True)
        return Share(clients, pieces, parcel, list(inside.values()), self._broadcasts)


def _unchanging(value: Any) -> Any:
    """The store knows a value by its identity, and a user's array may change in place."""
    if (
        isinstance(value, Column)
        or frozen.is_frozen(value)
        or tensors.is_tensorflow(value, "Tensor")
    ):
        return value
    return host_array(value).copy()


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
    if not tokens:
        return b""
    from fedcore.backends.ray import functions

    parcel = parcels.wrap(functions.python_functions(tokens))
    digest = hashlib.sha256(parcel.pickled)
    for buffer in parcel.buffers:
        digest.update(buffer.data)
    return digest.digest()


def _cutter(column: Any, pool: Pool) -> tuple[_Cutter, list[Array]]:
    """How to cut `column`, and what it tells of each client's work."""
    store, loaders = pool.store, {}
    if isinstance(column, DatasetColumn):
        # Each holds a whole map-style data set, which a worker keeps and reads for itself.
        for x in column.loaders():
            loaders[id(x)] = (store.find(x) or store.keep(x, store.put(parcels.wrap(x))))[0]
        if not isinstance(column.records, Recipes):
            return _dataset_cutter(column, store, loaders)
    sizes = column.sizes()
    measures = [sizes.astype(float)] if np.ndim(sizes) else []
    lasting = column.lasting_arrays()
    if lasting and sum(array.nbytes for array in lasting) <= pool.max_array_bytes:
        return _lasting_cutter(column, lasting, store, loaders), measures

    def cut(start: int, stop: int) -> tuple[Any, _Inside]:
        part = column.chunk(start, stop)
        if isinstance(part, TensorColumn) and layouts.is_fixed(part.kind):
            part = TensorColumn(part.kind, part.stacked())
        elif isinstance(part, DatasetColumn) and isinstance(part.records, Recipes):
            part = dataclasses.replace(part, records=part.records.trimmed())
        return part, loaders

    return cut, measures


def _dataset_cutter(
    column: DatasetColumn, store: Store, loaders: _Inside
) -> tuple[_Cutter, list[Array]]:
    keys = {identity: stored.key for identity, stored in loaders.items()}

    def put(record: Any) -> tuple[Stored, Any]:
        portable, sizes = datasets.portable(record, column.kind)
        return store.keep(record, store.put(parcels.wrap(portable, keys)), sizes, column.kind)

    entries = [store.find(record, column.kind) or put(record) for record in column.records]

    def cut(start: int, stop: int) -> tuple[Any, _Inside]:
        records = [stored for stored, _ in entries[start:stop]]
        draws = dataclasses.replace(column.draws, first=column.draws.first + start)
        inside = {**loaders, **{id(item): item for item in records}}
        return Call(DatasetColumn, (column.kind, records, draws, column.compiles)), inside

    return cut, list(np.array([sizes for _, sizes in entries], float).T)


def _lasting_cutter(
    column: Any, arrays: Sequence[Array], store: Store, loaders: _Inside
) -> _Cutter:
    """For a column that picks its clients' rows from arrays which every round shares."""

    def put(array: Array) -> tuple[Stored, Any]:
        # NumPy pickles only plain, contiguous arrays without a copy for each worker.
        parcel = parcels.wrap(np.ascontiguousarray(array), in_place=True)
        return store.keep(array, store.put(parcel))

    inside = {id(array): (store.find(array) or put(array))[0] for array in arrays}

    def cut(start: int, stop: int) -> tuple[Any, _Inside]:
        return column.chunk(start, stop), {**loaders, **inside}

    return cut
