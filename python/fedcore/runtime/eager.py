"""Languages without a compiler, such as NumPy. A function runs once for a whole chunk."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedcore.arrays import namespace, namespace_of, using
from fedcore.arrays.namespace import Namespace
from fedcore.arrays.stacked import Stacked, StackedNamespace
from fedcore.runtime import passes, plain, workers
from fedcore.runtime.language import Body, Buffer, CompiledPass, Function, Language, Values
from fedcore.runtime.plan.scheduling import Pass, bytes_of
from fedcore.runtime.plan.steps import Reduce, Slot
from fedcore.runtime.reducers.elementwise import Sum
from fedcore.runtime.values import columns, layouts
from fedcore.runtime.values.columns import Column, TensorColumn, host_array
from fedcore.types import SequenceType, TensorType, Type

# One leaf of a chunk's clients: a tensor or a sequence.
Leaf: TypeAlias = Stacked | Column

# Without a map nothing is stacked, and the kernels do best on long runs.
_UNMAPPED_CHUNK_BYTES = 64 << 20
# Spare chunks let a thread that drew quick clients take work from the others. Clients with equal
# sizes of data need none.
_LOOPED_CHUNKS_PER_THREAD = 4


class Pace(NamedTuple):
    """How a function goes through a chunk."""

    # For `explain`.
    path: str = "vectorised"
    # What a chunk's inputs and the results of its steps may take. By default they stay in cache.
    chunk_bytes: int = 8 << 20
    is_looped: bool = False


class EagerLanguage(Language):
    def __init__(self, name: str, library: Namespace) -> None:
        self.name, self.library = name, library

    def from_formula(
        self, name: str, body: Body, parameters: Sequence[Type], is_pure: bool = True
    ) -> Function:
        return EagerFunction(self, name, body, tuple(parameters), is_pure)

    def each_client(
        self, name: str, function: Body, parameters: Sequence[Type], is_pure: bool = True
    ) -> Function:
        """For a `function` of the library's own tensors, which is called for one client."""
        body, pace = functools.partial(_one_by_one, self.library, function), Pace("looped")
        return EagerFunction(self, name, body, tuple(parameters), is_pure, pace)

    def hold(self, value: Buffer) -> Buffer:
        return value

    def compile_pass(self, step: Pass) -> CompiledPass:
        return EagerPass(step, self.library)


class _NumPy(EagerLanguage):
    def __reduce__(self) -> str:
        return "NUMPY"


NUMPY = _NumPy("NumPy", namespace.NUMPY)


@dataclasses.dataclass(eq=False)
class EagerFunction(Function):
    """`body` maps `Leaf`s to a list of them."""

    language: EagerLanguage
    name: str
    body: Body
    parameters: tuple[Type, ...]
    is_pure: bool = True
    pace: Pace = dataclasses.field(default_factory=Pace)

    def run_stacked(self, space: StackedNamespace, leaves: Sequence[Leaf]) -> list[Leaf]:
        with using(space), np.errstate(all="ignore"):
            return [x if isinstance(x, Column) else space.asarray(x) for x in self.body(*leaves)]

    def run(self, arguments: Sequence[Buffer], client: int | None = None) -> list[Buffer]:
        space = StackedNamespace(self.language.library, 1)
        pairs = zip(arguments, self.parameters, strict=True)
        given = [shared_leaf(space, *pair) for pair in pairs]
        handed_on = dict(zip(map(id, given), arguments, strict=True))

        def buffer(leaf: Leaf) -> Buffer:
            if isinstance(leaf, Column):
                return leaf.item(0)
            if id(leaf) in handed_on:
                return handed_on[id(leaf)]
            return space.library.to_host(leaf.data)[0, ...]

        return list(map(buffer, self.run_stacked(space, given)))


def shared_leaf(space: StackedNamespace, buffer: Buffer, kind: Type) -> Leaf:
    if isinstance(kind, SequenceType):
        return columns.repeated(kind, buffer, space.count)
    return space.from_host(host_array(buffer))


def _one_by_one(library: Namespace, function: Body, *leaves: Stacked) -> list[Stacked]:
    space = namespace_of()
    assert isinstance(space, StackedNamespace)
    given, rows = [leaf.for_all() for leaf in leaves], []
    with using(library):
        for client in range(space.count):
            workers.check_stopped()
            rows.append(list(map(library.asarray, function(*(x[client, ...] for x in given)))))
    return [Stacked(space, library.stack(each)) for each in zip(*rows, strict=True)]


class EagerPass(CompiledPass):
    def __init__(self, step: Pass, library: Namespace) -> None:
        super().__init__(step)
        self._library = library
        self._functions: list[Any] = [item.function for item in step.block.steps]
        made = [slot for item in step.block.steps for slot in item.outputs]
        self._made_bytes = sum(map(bytes_of, made))
        # Tensors of different shapes cannot be stacked.
        kinds = (slot.type for slot in (*step.block.parameters, *made))
        self._is_ragged = any(isinstance(x, TensorType) and not layouts.is_fixed(x) for x in kinds)

    @property
    def is_looped(self) -> bool:
        return any(function.pace.is_looped for function in self._functions)

    def run(self, values: Values, clients: range, threads: int) -> list[Any]:
        def work(rows: range, stopper: workers.Stopper) -> list[passes.Digested]:
            with stopper.installed():
                made = self._outputs(values, rows)
            chunk = clients[rows.start : rows.stop]
            pairs = zip(self.step.reductions, passes.parameters(self.step, values), strict=True)
            digests = [self._digest(*pair, made, values, rows, chunk) for pair in pairs]
            return [passes.Digested(chunk, digests)]

        return passes.run_chunks(
            self.step, values, work, self._chunks(values, len(clients), threads), threads
        )

    def _chunks(self, values: Values, count: int, threads: int) -> Iterator[range]:
        rows = range(count)
        sizes = passes.input_sizes(self.step, values, rows) + self._made_bytes
        budget = max((x.pace.chunk_bytes for x in self._functions), default=_UNMAPPED_CHUNK_BYTES)
        if not self._functions and not any(x.reducer.wants_split for x in self.step.reductions):
            return passes.chunks(rows, sizes, count, budget)
        # Each thread gets as many chunks, so that none is left to finish alone.
        total = np.sum(sizes) if np.ndim(sizes) else sizes * count
        each = -(-int(total) // (budget * threads))
        is_uneven = self.is_looped and (not np.ndim(sizes) or np.any(sizes != np.ravel(sizes)[:1]))
        least = threads * max(each, _LOOPED_CHUNKS_PER_THREAD if is_uneven else 1)
        most = 1 if self._is_ragged else -(-count // least)
        return passes.chunks(rows, sizes, most, budget, least)

    def _outputs(self, values: Values, rows: range) -> dict[Slot, Leaf]:
        block, space = self.step.block, StackedNamespace(self._library, len(rows))

        def leaf(slot: Slot) -> Leaf:
            if not slot.per_client:
                return shared_leaf(space, values[slot], slot.type)
            column = values[slot].chunk(rows.start, rows.stop)
            if isinstance(slot.type, SequenceType):
                return column
            stacked = column.item(0)[None] if self._is_ragged else column.stacked()
            return Stacked(space, self._library.from_host(stacked))

        inputs = list(map(leaf, block.inputs))
        results = block.replay(inputs, lambda function, given: function.run_stacked(space, given))
        return dict(zip(block.outputs, results, strict=True))

    def _digest(
        self,
        item: Reduce,
        given: list[Buffer],
        made: dict[Slot, Leaf],
        values: Values,
        rows: range,
        chunk: range,
    ) -> Any:
        library, reducer = self._library, item.reducer
        if type(reducer) is Sum and isinstance(member := made.get(item.members[0]), Stacked):
            # Only the chunk's total leaves the device.
            with np.errstate(all="ignore"):
                total = library.sum(member.for_all(), 0, dtype=reducer.carried_types[0].dtype)
            return library.to_host(total)
        own = {
            slot: TensorColumn(slot.tensor_type, library.to_host(leaf.for_all()))
            if isinstance(leaf := made[slot], Stacked)
            else leaf
            for slot in item.members
            if slot in made
        }
        return reducer.digest(given, plain.member_columns(item, own, values, rows), chunk.start)

    def describe(self, values: Values, clients: int | None) -> Iterator[str]:
        if self._functions:
            paths = (x.pace.path for x in self._functions if x.pace.path != Pace().path)
            usual = "looped, because shapes are not fixed" if self._is_ragged else Pace().path
            yield f"map {self.step.block.name}: {'; '.join(dict.fromkeys(paths)) or usual}"
