"""The fast evaluation of a pass: chunks of clients, one TensorFlow call each, on all cores."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from fedcore.arrays import stacks
from fedcore.runtime import passes, plain, workers
from fedcore.runtime.language import CompiledPass, Values
from fedcore.runtime.plan import scheduling
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Apply, Block, Reduce, Slot, unique
from fedcore.runtime.reducers.elementwise import Elementwise
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.runtime.values import columns
from fedcore.runtime.values.columns import TensorColumn
from fedcore.tensorflow import compile, specs, stopping
from fedcore.tensorflow.chunks import looping
from fedcore.tensorflow.chunks.lockstep import LockstepPass, halves
from fedcore.tensorflow.data import records
from fedcore.tensorflow.data.trailing_maps import Maps
from fedcore.tensorflow.graph import effects
from fedcore.tensorflow.local import LocalFunction
from fedcore.tensorflow.many_clients.stacked import NeedsLoopError
from fedcore.tensorflow.many_clients.vectorising import Vectorised
from fedcore.tensorflow.typing import Tensor
from fedcore.types import SequenceType

# What a chunk may copy in and stack up. With the window of waiting chunks, this bounds memory.
_CHUNK_BYTES = 8 << 20
_MAX_LOOPED_CLIENTS = 2048
_MIN_VECTORISED_CLIENTS = 4096
_MAX_VECTORISED_CLIENTS = 1 << 17
# Spare chunks let a thread that drew quick clients take work from the others.
_CHUNKS_PER_THREAD = 3
# How many different preprocessings of its datasets a pass stays compiled for.
_MAX_VARIANTS = 8
# One that closes over tensors keeps them alive, and may be made anew for each round.
_MAX_VARIANTS_WITH_TENSORS = 2


class FusedPass(CompiledPass):
    def __init__(self, step: Pass) -> None:
        super().__init__(step)
        self._with_maps = [
            functools.lru_cache(most)(functools.partial(_with_maps, step))
            for most in (_MAX_VARIANTS, _MAX_VARIANTS_WITH_TENSORS)
        ]
        made = set(step.block.outputs)
        # These are reduced inside the loop, so their inputs are never stacked.
        self._carried: list[Any] = [
            item
            for item in step.reductions
            if isinstance(item.reducer, Elementwise) and item.members[0] in made
        ]
        carried = set(self._carried)
        others = (item for item in step.reductions if item not in carried)
        self._stacked = unique(slot for item in others for slot in item.members if slot in made)

    @functools.cached_property
    def vectorised(self) -> Vectorised | str:
        """The block lifted to whole chunks, or the reason why it is looped."""
        try:
            Vectorised.check_types([slot.type for slot in self._varying_slots()])
            return Vectorised(looping.client_function(self.step.block, carried=0))
        except NeedsLoopError as error:
            return str(error)

    @property
    def is_looped(self) -> bool:
        return not isinstance(self.vectorised, Vectorised)

    @functools.cached_property
    def lockstep(self) -> LockstepPass | None:
        kinds = (slot.type for slot in self.step.block.parameters)
        reads_sequences = any(isinstance(kind, SequenceType) for kind in kinds)
        return LockstepPass(self.step) if reads_sequences else None

    def _varying_slots(self) -> tuple[Slot, ...]:
        return self.step.block.parameters + self.step.block.outputs

    @functools.cached_property
    def loop(self) -> looping.BlockLoop:
        block = self.step.block
        carried = [(item, kind) for item in self._carried for kind in item.reducer.carried_types]
        reducers = [item.reducer for item, _ in carried]
        before = tuple(Slot(kind) for _, kind in carried)
        after = tuple(Slot(kind) for _, kind in carried)
        inputs = (*before, *(item.members[0] for item, _ in carried))

        def combine(*leaves: Tensor) -> list[Tensor]:
            return _combine_all(reducers, leaves[: len(before)], leaves[len(before) :])

        combiner = LocalFunction("aggregate", combine, [slot.type for slot in inputs])
        steps = (*block.steps, *([Apply(combiner, inputs, after, True)] if reducers else []))
        whole = Block(before + block.parameters, block.captured, steps, after + self._stacked)
        return looping.BlockLoop(whole, len(before), block.name)

    @functools.cached_property
    def _neutral_values(self) -> list[Tensor]:
        return [specs.to_tensor(x) for item in self._carried for x in item.reducer.first_carried()]

    @functools.cached_property
    def _why_ordered(self) -> str | None:
        traced = looping.graphs_of(self.step.block)
        if any(map(effects.has_seeded_randomness, traced)):
            return "seeded random ops must see the clients in order"
        if any(map(effects.calls_python, traced)):
            return "it calls Python, which may not be safe on several"
        return None

    @functools.cached_property
    def _chunks_per_thread(self) -> int:
        """With a table that clients change by rows, each chunk's passes over it cost the most."""
        has_table = any(map(compile.may_keep_sparse, looping.graphs_of(self.step.block)))
        return 1 if has_table else _CHUNKS_PER_THREAD

    def why_one_thread(self, values: Values) -> str | None:
        given = (values.get(slot) for slot in self.step.block.parameters)
        if any(isinstance(column, DatasetColumn) and column.writes_variables for column in given):
            return "a dataset's function changes a variable or a generator"
        return self._why_ordered

    def for_data(self, values: Values) -> tuple["FusedPass", Values]:
        """The pass and its inputs, after taking in the maps that its datasets end in."""
        found = {
            slot: split
            for slot in self.step.block.parameters
            if isinstance(column := values.get(slot), DatasetColumn)
            and (split := records.before_maps(column))
        }
        if not found or not compile.is_on("trailing_maps"):
            return self, values
        with_maps = self._with_maps[any(maps.closes_over_tensors for _, maps in found.values())]
        variant, sources = with_maps(*((slot, maps) for slot, (_, maps) in found.items()))
        return variant, {**values, **{sources[slot]: split[0] for slot, split in found.items()}}

    def run(self, values: Values, clients: range, threads: int) -> list[Any]:
        shared = {slot: specs.held(values[slot]) for slot in self.step.block.captured}
        variant, values = self.for_data({**values, **shared})
        return variant._run(values, clients, threads)

    def describe(self, values: Values, clients: int | None) -> Iterator[str]:
        variant, values = self.for_data(values)
        block, vectorised = variant.step.block, variant.vectorised
        reason = vectorised if isinstance(vectorised, str) else None
        if reason and variant.lockstep and clients is not None:
            reason = variant.lockstep.explain(values, clients)
        if reason:
            yield f"map {block.name}: looped in one graph, because {reason}"
            yield from variant.loop.describe([values.get(slot) for slot in block.parameters])
        elif variant.is_looped:
            yield f"map {block.name}: in lockstep, unless the clients' loops go different ways"
        else:
            yield f"map {block.name}: vectorised"
        if reason := variant.why_one_thread(values):
            yield f"on one thread, because {reason}"

    def _run(self, values: Values, clients: range, threads: int) -> list[Any]:
        def digest(rows: range, stopper: workers.Stopper) -> list[passes.Digested]:
            stopping.share_cores()
            chunk = clients[rows.start : rows.stop]
            return [passes.Digested(chunk, self._digests(values, rows, chunk, stopper))]

        def in_lockstep(rows: range, stopper: workers.Stopper) -> list[passes.Digested]:
            assert self.lockstep is not None
            stopping.share_cores()
            chunk = clients[rows.start : rows.stop]
            try:
                digests = self.lockstep.digests(values, rows, chunk.start, stopper)
            except (tf.errors.OpError, ValueError, CannotPackError, NeedsLoopError) as error:
                if parts := halves(rows, error):
                    return [found for part in parts for found in in_lockstep(part, stopper)]
                # The loop takes clients that go different ways, and finds the one at fault.
                parts = list(self._chunks(values, rows, threads=1))
                return [found for part in parts for found in digest(part, stopper)]
            return [passes.Digested(chunk, digests)]

        if not clients:
            return passes.run_chunks(self.step, values, digest, [], threads)
        with workers.compiling:
            # Compiled here, where Ctrl-C can reach it.
            self.vectorised, self.loop  # noqa: B018
            threads = 1 if self.why_one_thread(values) else threads
        if self.lockstep and not self.lockstep.why_not(values, len(clients)):
            work, chunks = in_lockstep, self.lockstep.chunks(values, len(clients), threads)
        else:
            work, chunks = digest, self._chunks(values, range(len(clients)), threads)
        return passes.run_chunks(self.step, values, work, chunks, threads)

    def _chunks(self, values: Values, rows: range, threads: int) -> Iterator[range]:
        least = threads * self._chunks_per_thread if threads > 1 else 0
        share = -(-len(rows) // (least or 1))
        if isinstance(self.vectorised, Vectorised):
            most = min(max(share, _MIN_VECTORISED_CLIENTS), _MAX_VECTORISED_CLIENTS)
            sizes = passes.input_sizes(self.step, values, rows) + self.vectorised.bytes_per_client
        else:
            most = min(share, _MAX_LOOPED_CLIENTS)
            read = self.step.block.parameters
            others = (slot for slot in self.step.inputs if slot.per_client and slot not in read)
            with workers.compiling:
                sizes = self.loop.sizes(
                    [values[slot].chunk(rows.start, rows.stop) for slot in (*read, *others)]
                )
            sizes = sizes + sum(map(scheduling.bytes_of, self._stacked))
        return passes.chunks(rows, sizes, most, _CHUNK_BYTES, least)

    def _digests(
        self, values: Values, rows: range, clients: range, stopper: workers.Stopper
    ) -> list[Any]:
        """Each reduction's digest of one chunk."""
        block = self.step.block
        inputs = [values[slot].chunk(rows.start, rows.stop) for slot in block.parameters]
        shared = [values[slot] for slot in block.captured]
        made = self._vectorised_outputs(inputs, shared, len(rows))
        reduced: dict[Reduce, Any] = {}
        if made is None:
            totals, outputs = self.loop.run(self._neutral_values, inputs, shared, clients, stopper)
            made = dict(zip(self._stacked, outputs, strict=True))
            arrays = map(specs.to_array, totals)
            for item in self._carried:
                own = [next(arrays) for _ in item.reducer.carried_types]
                reduced[item] = item.reducer.digest_carried(own)
        pairs = zip(self.step.reductions, passes.parameters(self.step, values), strict=True)
        return [
            reduced[item]
            if item in reduced
            else item.reducer.digest(
                given, plain.member_columns(item, made, values, rows), clients.start
            )
            for item, given in pairs
        ]

    def _vectorised_outputs(
        self, inputs: Sequence[Any], shared: Sequence[Tensor], count: int
    ) -> dict[Slot, columns.Column] | None:
        if not isinstance(self.vectorised, Vectorised):
            return None
        stacked = [specs.to_tensor(column.stacked()) for column in inputs]
        try:
            results = self.vectorised(count, [*stacked, *shared])
        except tf.errors.OpError:
            # The loop finds the client at fault.
            return None
        outputs = self.step.block.outputs
        return {s: TensorColumn(s.tensor_type, r) for s, r in zip(outputs, results, strict=True)}


def _combine_all(
    reducers: Sequence[Elementwise], carried: Sequence[Tensor], values: Sequence[Tensor]
) -> list[Tensor]:
    """In a graph: each reducer's carried value after one more client."""
    combined: dict[int, Tensor] = {}
    for ufunc in dict.fromkeys(reducer.ufunc for reducer in reducers):
        chosen = [index for index, reducer in enumerate(reducers) if reducer.ufunc is ufunc]
        both = ([column[index] for index in chosen] for column in (carried, values))
        results = stacks.map_tensors(functools.partial(_combine, ufunc.__name__), *both)
        combined.update(zip(chosen, results, strict=True))
    return [combined[index] for index in range(len(reducers))]


def _combine(name: str, carried: Tensor, value: Tensor) -> Tensor:
    return getattr(tf, name)(carried, tf.cast(value, carried.dtype))


def _with_maps(step: Pass, *mapped: tuple[Slot, Maps]) -> tuple[FusedPass, dict[Slot, Slot]]:
    """A pass that makes these slots itself, and the slot of the source that it takes for each."""
    block = step.block
    sources = {slot: Slot(maps.source, per_client=True) for slot, maps in mapped}
    first = tuple(Apply(maps.function, (sources[slot],), (slot,), True) for slot, maps in mapped)
    parameters = tuple(sources.get(slot, slot) for slot in block.parameters)
    whole = Block(parameters, block.captured, first + block.steps, block.outputs)
    return FusedPass(Pass(whole, step.reductions)), sources
