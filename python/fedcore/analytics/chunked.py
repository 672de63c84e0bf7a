"""A small local language, whose functions turn a whole chunk of clients' sequences into arrays.

A pass in it needs no call into TensorFlow for clients whose data is in arrays.
"""

import abc
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import tensorflow as tf

from fedcore.analytics import rows
from fedcore.ir import nodes
from fedcore.runtime import passes, plain
from fedcore.runtime.eager import NUMPY
from fedcore.runtime.language import Body, Buffer, CompiledPass, Function, Language, Values
from fedcore.runtime.plan.scheduling import Pass, bytes_of
from fedcore.runtime.plan.steps import Apply, Block, Slot
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.runtime.values.columns import Column, TensorColumn, host_array
from fedcore.runtime.workers import Stopper
from fedcore.tensorflow import computation, specs
from fedcore.tensorflow.chunks.looping import BlockLoop
from fedcore.tensorflow.local import LocalFunction
from fedcore.tensorflow.typing import Dataset, Tensor
from fedcore.tracing.computation import Computation
from fedcore.tracing.values import Value
from fedcore.types import FunctionType, SequenceType, StructType, TensorType, Type, nests
from fedcore.types.arrays import Array

# A chunk's results should still be in the cache when they are summed.
_CHUNK_BYTES = 4 << 20
_CHUNKS_PER_THREAD = 3


class Encoder(abc.ABC):
    """From a client's sequence of `kind`, through its rows, to tensors of fixed shapes."""

    name: str
    kind: SequenceType
    results: Sequence[TensorType]
    # How many of a client's first elements it reads.
    most: float = math.inf

    @abc.abstractmethod
    def read(self, dataset: Dataset) -> list[Tensor]:
        """In TensorFlow: one client's rows. It fails on whatever `encode` would refuse."""

    @abc.abstractmethod
    def encode(self, found: rows.Rows) -> Sequence[Array]:
        """The results, with the clients on a first axis. Raises ValueError for bad rows."""

    def encode_one(self, *tensors: Array) -> list[Array]:
        return [result[0] for result in self.encode(rows.of_clients([tensors]))]

    def in_chunks(self) -> Value:
        """As a local function. What a map in another language reads of it is kept for it."""
        function = _ChunkFunction(self)
        kind = FunctionType(self.kind, StructType.unnamed(*self.results))
        return Value(nodes.Local(kind, self.name, lambda: function))

    def in_tensorflow(self) -> Computation:
        """As a slower local function, which can share a pass with TensorFlow's maps."""

        def encode(dataset: Dataset) -> tuple[Tensor, ...]:
            dtypes = [kind.dtype for kind in self.results]
            results = tf.numpy_function(self.encode_one, self.read(dataset), dtypes)
            return tuple(map(tf.ensure_shape, results, (kind.shape for kind in self.results)))

        encode.__name__ = self.name
        return computation(encode, self.kind)


class _Chunked(Language):
    name = "Rust"

    def from_formula(
        self, name: str, body: Body, parameters: Sequence[Type], is_pure: bool
    ) -> Function:
        return NUMPY.from_formula(name, body, parameters, is_pure)

    def hold(self, value: Buffer) -> Buffer:
        return value

    def compile_pass(self, step: Pass) -> CompiledPass:
        return _ChunkPass(step)


class _ChunkFunction(Function):
    language = _Chunked()
    is_pure = True

    def __init__(self, encoder: Encoder) -> None:
        self.name, self.parameters, self._encoder = encoder.name, (encoder.kind,), encoder

        def read(variant: Tensor) -> list[Tensor]:
            return encoder.read(specs.to_dataset(variant, encoder.kind))

        self._reader = LocalFunction(self.name, read, self.parameters)
        given, made = (Slot(encoder.kind),), tuple(map(Slot, rows.types_of(encoder.kind)))
        self._loop = BlockLoop(Block.of(given, [Apply(self._reader, given, made, True)], made), 0)

    def run(self, arguments: Sequence[Buffer], client: int | None = None) -> list[Buffer]:
        return self._encoder.encode_one(*map(host_array, self._reader.run(arguments, client)))

    def run_chunk(self, column: Column, clients: range, stopper: Stopper) -> Sequence[Array]:
        with contextlib.suppress(CannotPackError, ValueError):
            return self._encoder.encode(rows.of_column(column, self._encoder.most))
        # The loop reads any dataset, and finds the client at fault.
        read = cast(list[TensorColumn], self._loop.run([], [column], [], clients, stopper)[1])
        each = zip(*(tensors.arrays() for tensors in read), strict=True)
        return self._encoder.encode(rows.of_clients(list(each)))

    def describe(self, column: Column | None) -> Iterator[str]:
        yield f"map {self.name}: in Rust, a chunk at a time"
        if column is None:
            yield "datasets: as arrays if the data allows, which the call's arguments would show"
            return
        for client in range(len(column)):
            try:
                rows.of_column(column.chunk(client, client + 1), self._encoder.most)
            except CannotPackError as error:
                yield f"datasets: some through tf.data. The first is at client {client}: {error}"
                return
        yield "datasets: as packed arrays"


class _ChunkPass(CompiledPass):
    """Each step reads one of the block's parameters, since none gives a sequence."""

    def run(self, values: Values, clients: range, threads: int) -> list[Any]:
        def digest(part: range, stopper: Stopper) -> list[passes.Digested]:
            chunk, made = clients[part.start : part.stop], {}
            for step in self.step.block.steps:
                column = values[step.inputs[0]].chunk(part.start, part.stop)
                arrays = cast(_ChunkFunction, step.function).run_chunk(column, chunk, stopper)
                for slot, array in zip(step.outputs, arrays, strict=True):
                    made[slot] = TensorColumn(cast(TensorType, slot.type), array)
            members = [plain.member_columns(r, made, values, part) for r in self.step.reductions]
            return [passes.digested(self.step, values, members, chunk)]

        every = range(len(clients))
        outputs = (slot for step in self.step.block.steps for slot in step.outputs)
        sizes = passes.input_sizes(self.step, values, every) + sum(map(bytes_of, outputs))
        most = -(-len(every) // (threads * _CHUNKS_PER_THREAD))
        chunks = passes.chunks(every, sizes, most, _CHUNK_BYTES)
        return passes.run_chunks(self.step, values, digest, chunks, threads)

    def describe(self, values: Values, clients: int | None) -> Iterator[str]:
        for step in self.step.block.steps:
            yield from cast(_ChunkFunction, step.function).describe(values.get(step.inputs[0]))


def on_host(name: str, body: Body, parameter: StructType, result: Type) -> Value:
    """A local function in NumPy, from the leaves of one type to those of another."""
    function = NUMPY.each_client(name, body, nests.leaf_types(parameter))
    return Value(nodes.Local(FunctionType(parameter, result), name, lambda: function))
