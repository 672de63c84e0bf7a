"""Tells clients apart: for their ids, and so that one that is given twice can count once."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedcore import _providers, checks
from fedcore.runtime.plan.plans import Plan
from fedcore.runtime.plan.steps import Apply, Slot
from fedcore.runtime.sequences.numpy_datasets import NumpyDataset
from fedcore.runtime.values.arguments import Arguments
from fedcore.runtime.values.columns import CLIENT_MARK, DATA_MARK, INDEX_MARK, Cohort, TensorColumn
from fedcore.runtime.warning import warn_at_caller
from fedcore.types import SequenceType, TensorType, tensors


def leave_out(plan: Plan, arguments: Arguments) -> list[int] | None:
    """Keeps each client's first place. If any had more, gives each old place's new one."""
    if (found := _distinct(plan, arguments)) is None:
        return None
    kept, places = found
    warn_at_caller(
        f"A private round was given the same client more than once, and counts it once "
        f"({len(places) - len(kept)} of its {len(places)} clients are repeats). For full cohorts, "
        "use `poisson_selection_fn`, or give the data source `replace=False`."
    )
    arguments.keep_clients(kept)
    return places


def first_places(plan: Plan, arguments: Arguments, clients: int) -> dict[Slot, Any]:
    """What a quorum counts: 1 at each client's first place, and 0 at its others."""
    if (slot := plan.first_places) is None:
        return {}
    found, flags = _distinct(plan, arguments), np.zeros(clients, np.int64)
    flags[slice(None) if found is None else found[0]] = 1
    return {slot: TensorColumn(slot.tensor_type, flags)}


def _distinct(plan: Plan, arguments: Arguments) -> tuple[list[int], list[int]] | None:
    """Each client's first place, and which of those each place has. None without repeats."""
    rosters = list(map(identities, arguments.cohorts))
    if not rosters and (ids := _id_slots(plan)):
        rosters = [found for slot, found in _scalars(plan, arguments) if slot in ids]
    rosters += arguments.listed
    sizes = [len(set(roster)) for roster in rosters]
    # A dataset that all clients are given beside their own is no client's.
    rosters = [
        roster
        for roster, size in zip(rosters, sizes, strict=True)
        if size < len(roster) and (size > 1 or max(sizes) == 1)
    ]
    if not rosters:
        return None
    for cohort in arguments.cohorts:
        _refuse_namesakes(cohort)
    kept: list[int] = []
    places: list[int] = []
    seen: dict[tuple[int, object], int] = {}
    for client, names in enumerate(zip(*rosters, strict=True)):
        keys = list(enumerate(names))
        places.append(next((seen[key] for key in keys if key in seen), len(kept)))
        if places[-1] == len(kept):
            kept.append(client)
            seen.update(dict.fromkeys(keys, places[-1]))
    return kept, places


def _refuse_namesakes(cohort: Sequence[Any]) -> None:
    """To merge two people would lose one, and to count one twice would spend more privacy."""
    if isinstance(cohort, Cohort):
        return
    seen: dict[object, tuple[int, object]] = {}
    for place, (name, dataset) in enumerate(zip(identities(cohort), cohort, strict=True)):
        if (data := _mark_of(dataset, DATA_MARK)) is not None:
            first, known = seen.setdefault(name, (place, data))
            if known is not data:
                raise ValueError(
                    f"Clients {first} and {place} of a round have the id {name!r}, in two "
                    "`ClientData`. If they are two people, give them different ids. If they are "
                    "one, put that person's rows in one `ClientData`."
                )


def rosters_of(plan: Plan, arguments: Arguments) -> Iterator[Sequence[object]]:
    """The `identities` of each part of the argument that could name the clients."""
    yield from map(identities, arguments.cohorts)
    yield from (found for _, found in _scalars(plan, arguments))


def client_ids(plan: Plan, arguments: Arguments) -> list[int | str] | None:
    """The ids of all whose data a call reads, or None if any has none.

    A dataset's identity will not do: another round may build a new one from the same rows.
    """
    found: list[Any] = []
    for cohort in arguments.cohorts:
        is_named = isinstance(cohort, Cohort)
        found += identities(cohort) if is_named else [_mark_of(x, CLIENT_MARK) for x in cohort]
    if slots := _id_slots(plan) if not found else ():
        found = [x for slot, ids in _scalars(plan, arguments) if slot in slots for x in ids]
    found = list(map(_text, found))
    is_known = found and not arguments.listed and all(isinstance(x, int | str) for x in found)
    return found if is_known else None


def identities(cohort: Sequence[Any]) -> Sequence[object]:
    """For each dataset or id of a cohort, something that is equal only for the same client."""
    if isinstance(cohort, Cohort):
        return cohort.identities()
    dataset = tensors.tensorflow_class("data.Dataset") or ()
    if any(issubclass(kind, (dataset, NumpyDataset)) for kind in set(map(type, cohort))):
        marks = ((item, _mark_of(item, CLIENT_MARK)) for item in cohort)
        return [id(item) if mark is None else mark for item, mark in marks]
    return cohort


def _mark_of(dataset: object, mark: str) -> object:
    if isinstance(dataset, NumpyDataset):
        return vars(dataset)[mark] if mark in vars(dataset) else _mark_of(dataset._source, mark)
    is_real = tensors.is_tensorflow(dataset, "data.Dataset")
    return _providers.datasets().mark_of(dataset, mark) if is_real else None


def _scalars(plan: Plan, arguments: Arguments) -> Iterator[tuple[Slot, list[object]]]:
    for slot, column in zip(plan.parameters, arguments.leaves, strict=False):
        kind = slot.type if slot and slot.per_client else None
        if slot and isinstance(kind, TensorType) and kind.shape == () and kind.dtype.kind in "iuUO":
            items = np.asarray(column.stacked()).tolist()
            yield slot, items if kind.dtype.kind in "iu" else list(map(_text, items))


def _text(item: object) -> object:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item


def _id_slots(plan: Plan) -> set[Slot]:
    """A value from which alone a client's dataset is made is its id."""
    passes = (item for item in plan.order if not isinstance(item, Apply))
    origins = {slot: {slot} for slot in plan.parameters if slot and slot.per_client}
    found = set()
    for step in (step for item in passes for step in item.block.steps):
        read = set().union(*(origins.get(slot, ()) for slot in step.inputs))
        origins.update(dict.fromkeys(step.outputs, read))
        if len(read) == 1 and any(isinstance(slot.type, SequenceType) for slot in step.outputs):
            found |= read
    return found


def spelt_ids(plan: Plan, arguments: Arguments, clients: int) -> dict[Slot, Any]:
    """The values of `federated_client_ids`."""
    if not plan.client_ids:
        return {}
    ids = client_ids(plan, arguments) or _indices(arguments, clients)
    spelt = [json.dumps(each).encode() for each in ids[:clients]]
    edges = np.cumsum([0, *map(len, spelt)], dtype=np.int64)
    spans, text = plan.client_ids
    return {
        spans: TensorColumn(spans.tensor_type, np.stack([edges[:-1], edges[1:]], axis=1)),
        text: np.frombuffer(b"".join(spelt), np.uint8),
    }


def _indices(arguments: Arguments, clients: int) -> Sequence[object]:
    """A place will do for plain values. Datasets are mostly a sample, in which it is nobody's."""
    if not clients or not (arguments.cohorts or arguments.listed):
        return range(clients)
    for cohort in arguments.cohorts:
        found = [_mark_of(dataset, INDEX_MARK) for dataset in cohort]
        if all(isinstance(index, int) for index in found):
            return found
    raise checks.invalid(
        "transforming_factory",
        "a cohort whose clients have ids",
        "datasets without them",
        "Take them from a ClientData, or list each once in one `program.DatasetDataSource`, whose "
        "indices then serve.",
    )
