"""Takes a chunk of small clients through their dataset loops together."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fedcore.runtime import plain
from fedcore.runtime.language import Values
from fedcore.runtime.plan import scheduling
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.sequences.column import DatasetColumn, NeedsPassesError, Reading, passes_of
from fedcore.runtime.sequences.tensors import CannotPackError, TooLargeError
from fedcore.runtime.sequences.turns import Call, Turns
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import Column, TensorColumn
from fedcore.runtime.workers import Stopper, compiling
from fedcore.tensorflow import compile, stopping
from fedcore.tensorflow.chunks import looping
from fedcore.tensorflow.many_clients import together
from fedcore.tensorflow.many_clients.across_clients import ClientFunction
from fedcore.tensorflow.many_clients.stacked import NeedsLoopError
from fedcore.tensorflow.many_clients.together import Together
from fedcore.tensorflow.optimise.dataset_fusion import NeedsRealDatasetError
from fedcore.types import SequenceType
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape
from fedcore.types.tensors import storage_dtype

_T = TypeVar("_T")

MIN_CLIENTS = 16
"""Fewer gain too little to pay for the longer compilation."""
_MIN_CLIENTS_PER_TURN = 3
# A chunk is grouped by itself, so a larger one has larger groups.
_MOST_CLIENTS = 1 << 17
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 32 << 20
# What a chunk holds for a row that it only chooses, and that a call copies when it needs it.
_ROW_NUMBER_BYTES = 32
_KEPT_BYTES = 8 << 20
# A function of fewer counts as having so many, or each would outgrow the cache.
_LEAST_TENSORS = 16
_SAMPLE = 2048


class LockstepPass:
    """The lockstep evaluation of a pass whose block reads sequences."""

    def __init__(self, step: Pass) -> None:
        self._step = step
        made = set(step.block.outputs)
        # These take each group's outputs as they come; the others need the clients' order.
        self._streamed = {
            item
            for item in step.reductions
            if item.reducer.ignores_order and made.issuperset(item.members)
        }
        others = (item for item in step.reductions if item not in self._streamed)
        self._kept = {slot for item in others for slot in item.members if slot in made}
        kinds = [slot.type for slot in step.block.parameters]
        self._position = next(i for i, kind in enumerate(kinds) if isinstance(kind, SequenceType))

    @functools.cached_property
    def _packed(self) -> tuple[ClientFunction, Reading] | str:
        block = self._step.block
        if reason := compile.why_off("lockstep"):
            return reason
        try:
            Together.check_types(*([s.type for s in x] for x in (block.parameters, block.outputs)))
            function, readings = looping.on_packed_sequences(looping.client_function(block, 0))
        except (NeedsLoopError, NeedsRealDatasetError) as error:
            return str(error)
        return function, readings[self._position]

    @functools.cached_property
    def _lifted(self) -> Together | str:
        try:
            return Together(_or_raise(self._packed)[0])
        except NeedsLoopError as error:
            return str(error)

    def _column(self, values: Values) -> Any:
        return values.get(self._step.block.parameters[self._position])

    def why_not(self, values: Values, count: int) -> str | None:
        """Why these clients go one by one; None if their chunks are tried in lockstep."""
        if (column := self._column(values)) is None:
            return "its datasets are made by an earlier step"
        if count < MIN_CLIENTS:
            return f"there are fewer than {MIN_CLIENTS} clients"
        try:
            with compiling:
                _, reading = _or_raise(self._packed)
                if isinstance(column, DatasetColumn):
                    together.check_size(column.chunk(0, _SAMPLE).largest_element(reading))
                _or_raise(self._lifted)
        except NeedsLoopError as error:
            return str(error)
        return None

    def explain(self, values: Values, count: int) -> str | None:
        """As `why_not`, after planning the first chunk."""
        if reason := self.why_not(values, count):
            return reason
        return self._why_not_planned(self._column(values), next(self.chunks(values, count, 1)))

    def _why_not_planned(self, column: Column, rows: range) -> str | None:
        try:
            self._plan(column.chunk(rows.start, rows.stop))
        except NeedsPassesError:
            return "it may read a dataset several times, which changes from pass to pass"
        except CannotPackError as error:
            if parts := halves(rows, error):
                return self._why_not_planned(column, parts[0])
            return "not all its datasets can be packed"
        except NeedsLoopError as error:
            return str(error)
        return None

    def chunks(self, values: Values, count: int, threads: int) -> Iterator[range]:
        sample = self._column(values).chunk(0, _SAMPLE)
        given = [_or_raise(self._packed)[1]] if isinstance(sample, DatasetColumn) else []
        each = int(np.mean(sample.sizes(*given))) + 1
        row = sample.chosen_row_bytes(*given) if given else 0
        budget = int(_MOST_BYTES * max(row / _ROW_NUMBER_BYTES, 1))
        kept = max(sum(map(scheduling.bytes_of, self._kept)), 1)
        most = max(min(_KEPT_BYTES // kept, budget // each, _MOST_CLIENTS), 1)
        # Equal chunks, and equally many for each thread, since each is about as much work.
        pieces = -(-count // (most * threads)) * threads
        size = max(-(-count // pieces), min(most, max(_LEAST_BYTES // each, MIN_CLIENTS)))
        return (range(count)[start : start + size] for start in range(0, count, size))

    def _plan(self, column: Column) -> tuple[Turns, list[Call]]:
        """Raises `CannotPackError` or `NeedsLoopError`."""
        function = _or_raise(self._lifted)
        turns = Turns(passes_of(column, _or_raise(self._packed)[1])[0])
        sizes = function.sizes(turns.most_rows)
        together.check_size(max(sizes, default=0))
        work = max(sum(sizes), _LEAST_TENSORS * max(sizes, default=0))
        calls = turns.calls(work, mixes_groups=not function.why_unmixed)
        steps, count = sum(len(call.members) for call in calls), sum(call.turns for call in calls)
        if steps < count * min(_MIN_CLIENTS_PER_TURN, len(column)):
            if function.why_unmixed:
                raise NeedsLoopError(
                    f"few clients have equally many examples, and {function.why_unmixed}"
                )
            raise NeedsLoopError("few clients have elements of the same shape at the same step")
        if function.why_unmixed and any(len(x.members) != x.turns * len(x.clients) for x in calls):
            raise NeedsLoopError("two kinds of sequence have the same hash")
        return turns, calls

    def digests(self, values: Values, rows: range, first: int, stopper: Stopper) -> list[Any]:
        """Each reduction's digest of a chunk. An error does not say which client is at fault."""
        reductions, block = self._step.reductions, self._step.block
        given = {item: [values[slot] for slot in item.parameters] for item in reductions}
        states = {item: item.reducer.start(given[item]) for item in self._streamed}
        kept = {
            s: np.empty(
                (len(rows), *known_shape(s.tensor_type)), storage_dtype(s.tensor_type.dtype)
            )
            for s in self._kept
        }
        for positions, outputs in self._outputs(values, rows, stopper):
            made = dict(zip(block.outputs, outputs, strict=True))
            for item in self._streamed:
                members = [TensorColumn(slot.tensor_type, made[slot]) for slot in item.members]
                digest = item.reducer.digest(given[item], members, first)
                states[item] = item.reducer.merge(given[item], states[item], digest)
            for slot, array in kept.items():
                array[positions] = made[slot]
        whole = {slot: TensorColumn(slot.tensor_type, array) for slot, array in kept.items()}
        return [
            states[item]
            if item in states
            else item.reducer.digest(
                given[item], plain.member_columns(item, whole, values, rows), first
            )
            for item in reductions
        ]

    def _outputs(
        self, values: Values, rows: range, stopper: Stopper
    ) -> Iterator[tuple[Array, Sequence[Array]]]:
        """Some clients' positions in the chunk, and their outputs."""
        block, function = self._step.block, _or_raise(self._lifted)
        chunks = [values[slot].chunk(rows.start, rows.stop) for slot in block.parameters]
        turns, calls = self._plan(chunks[self._position])
        kinds = _or_raise(self._packed)[1].components
        stacked = [None if i == self._position else x.stacked() for i, x in enumerate(chunks)]
        shared = [values[slot] for slot in block.captured]
        with compiling:
            function.executable  # noqa: B018
        with stopping.progress(stopper) as progress:
            for call in calls:
                inputs = (
                    turns.parts(call, kinds) if x is None else [layouts.take_rows(x, call.clients)]
                    for x in stacked
                )
                given = [part for parts in inputs for part in parts]
                yield call.clients, function(call, given, shared, progress.cancellation)


def halves(rows: range, error: Exception) -> list[range]:
    """The chunks to try after that error; none unless smaller ones may do."""
    half = len(rows) // 2
    may_do = isinstance(error, TooLargeError) and half >= MIN_CLIENTS
    return [rows[:half], rows[half:]] if may_do else []


def _or_raise(found: _T | str) -> _T:
    if isinstance(found, str):
        raise NeedsLoopError(found)
    return found
