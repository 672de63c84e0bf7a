"""A block of local steps as a loop over a chunk of clients, compiled for the data it meets."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

import tensorflow as tf

from fedcore.runtime.language import Buffer
from fedcore.runtime.plan.steps import Block
from fedcore.runtime.sequences.column import DatasetColumn, NeedsPassesError, Reading
from fedcore.runtime.sequences.tensors import CannotPackError, TooLargeError
from fedcore.runtime.values import columns
from fedcore.runtime.values.columns import Column
from fedcore.runtime.workers import Stopper, compiling
from fedcore.tensorflow import compile, failures, specs, stopping
from fedcore.tensorflow.chunks import feeds
from fedcore.tensorflow.chunks.feeds import Feed
from fedcore.tensorflow.data import graph_steps
from fedcore.tensorflow.graph import effects
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.packing import InPasses
from fedcore.tensorflow.graph.wiring import Wiring
from fedcore.tensorflow.local import LocalFunction
from fedcore.tensorflow.many_clients.across_clients import ClientFunction, ClientLoop, Feeding
from fedcore.tensorflow.optimise.dataset_fusion import NeedsRealDatasetError
from fedcore.tensorflow.typing import Tensor
from fedcore.types import SequenceType

_MAX_PASSES = 128


def client_function(block: Block, carried: int) -> ClientFunction:
    wiring = Wiring("client", specs.leaf_specs(slot.type for slot in block.inputs))
    return ClientFunction(
        wiring.finish(
            block.replay(wiring.inputs, lambda f, x: wiring.call(f.graph_to_compile(), x))
        ),
        carried,
        tuple(slot.type for slot in block.parameters[carried:]),
        tuple(slot.type for slot in block.outputs[carried:]),
    )


def on_packed_sequences(
    function: ClientFunction, in_passes: Collection[int] = ()
) -> tuple[ClientFunction, dict[int, Reading]]:
    """`compile.on_packed_sequences`, by the positions of the inputs."""
    first, inputs = function.carried, list(function.inputs)
    kinds = {first + i: kind for i, kind in enumerate(inputs) if isinstance(kind, SequenceType)}
    counted = [first + index for index in in_passes]
    graph, found = compile.on_packed_sequences(function.graph, kinds, graph_steps.link_of, counted)
    readings = {position - first: reading for position, reading in found.items()}
    inputs = [readings[i].kind if i in readings else kind for i, kind in enumerate(inputs)]
    return dataclasses.replace(function, graph=graph, inputs=tuple(inputs)), readings


def graphs_of(block: Block) -> list[Graph]:
    return [cast(LocalFunction, step.function).graph for step in block.steps]


class BlockLoop:
    """The block's first `carried` outputs are its first parameters for the next client."""

    def __init__(self, block: Block, carried: int, name: str | None = None) -> None:
        self._block = block
        self._carried = carried
        self._name = name or block.name
        self._loops: dict[tuple[bool, tuple[Feeding, ...]], ClientLoop] = {}
        # How many passes over a changing dataset are packed. It grows until it is enough.
        self._passes = 2
        self._unused_rewrite: ClientFunction | None = None
        self._sequences = [
            index
            for index, slot in enumerate(block.parameters[carried:])
            if isinstance(slot.type, SequenceType)
        ]

    def __reduce__(self) -> tuple[object, ...]:
        return BlockLoop, (self._block, self._carried, self._name)

    @property
    def reads_sequences(self) -> bool:
        return bool(self._sequences)

    @functools.cached_property
    def readings(self) -> dict[int, Reading] | str:
        """What the block takes for each packed sequence, or why it needs real datasets."""
        try:
            self._unused_rewrite, readings = self._rewrite()
        except NeedsRealDatasetError as error:
            return str(error)
        return readings

    def _rewrite(
        self, in_passes: Collection[int] = ()
    ) -> tuple[ClientFunction, dict[int, Reading]]:
        return on_packed_sequences(client_function(self._block, self._carried), in_passes)

    def packed(self, column: Column, reading: Reading) -> Feed:
        """A column as the block reads it. See `feeds.packed`."""
        try:
            return feeds.packed(column, reading)
        except NeedsPassesError:
            # With too few passes a chunk is run again, which Python's effects would show.
            if any(map(effects.calls_python, graphs_of(self._block))):
                raise
        if self._passes > _MAX_PASSES:
            raise CannotPackError(f"it changes from pass to pass, and has over {_MAX_PASSES}")
        return feeds.packed(column, dataclasses.replace(reading, passes=self._passes))

    def _packed_feeds(self, members: Sequence[Column]) -> dict[int, Feed]:
        """None of them, unless all can be packed. Raises `TooLargeError` if fewer may be."""
        with compiling:
            readings = self.readings if self.reads_sequences else {}
        if isinstance(readings, str):
            return {}
        try:
            return {i: self.packed(members[i], reading) for i, reading in readings.items()}
        except CannotPackError as error:
            if isinstance(error, TooLargeError) and len(members[0]) > 1:
                raise
            return {}

    def sizes(self, members: Sequence[Column]) -> Any:
        """The bytes that each client's inputs take, with the steps that the block applies."""
        readings = self.readings if self.reads_sequences else {}
        known = {} if isinstance(readings, str) else readings
        return sum(
            x.sizes(known.get(index)) if isinstance(x, DatasetColumn) else x.sizes()
            for index, x in enumerate(members)
        )

    def _feed(self, members: Sequence[Column]) -> tuple[ClientLoop, list[Tensor]]:
        packed = self._packed_feeds(members)
        fed = [packed.get(index) or feeds.feed(item) for index, item in enumerate(members)]
        forms = tuple(form for form, _ in fed)
        in_passes = [index for index, form in enumerate(forms) if form is Feeding.PASSES]
        with compiling:
            if (key := (bool(packed), forms)) not in self._loops:
                if not packed:
                    function = client_function(self._block, self._carried)
                elif in_passes or self._unused_rewrite is None:
                    function = self._rewrite(in_passes)[0]
                else:
                    # Each compiled copy needs its own random streams, so a rewrite serves once.
                    function, self._unused_rewrite = self._unused_rewrite, None
                self._loops[key] = ClientLoop(function, forms, bool(packed))
        return self._loops[key], [tensor for _, tensors in fed for tensor in tensors]

    def fold(
        self,
        state: Sequence[Buffer],
        members: Sequence[Column],
        shared: Sequence[Buffer],
        clients: range,
        stopper: Stopper,
    ) -> list[Tensor]:
        held = [list(map(specs.held, values)) for values in (state, shared)]
        return self.run(held[0], members, held[1], clients, stopper)[0]

    def describe(self, members: Sequence[Column | None]) -> Iterator[str]:
        """Lines for `explain` on how it reads these clients' datasets."""
        if not self.reads_sequences:
            return
        if isinstance(self.readings, str):
            yield f"datasets: through tf.data, because {self.readings}"
            return
        pairs = [(members[index], reading) for index, reading in self.readings.items()]
        slow = [line for x, reading in pairs if x for line in self._unpacked(x, reading)]
        if slow:
            yield from slow
        elif any(column is None for column, _ in pairs):
            yield (
                "datasets: as packed arrays if the data allows, which the call's arguments would "
                "show"
            )
        else:
            yield "datasets: as packed arrays"

    def _unpacked(self, column: Column, reading: Reading) -> Iterator[str]:
        """A line for each reason why some of the clients' sequences cannot be packed."""
        if not isinstance(column, DatasetColumn) and not reading.links:
            return
        reasons = collections.defaultdict(list)
        pending = [range(len(column))]
        while pending:
            clients = pending.pop()
            try:
                self.packed(column.chunk(clients.start, clients.stop), reading)
            except CannotPackError as error:
                if len(clients) == 1:
                    reasons[str(error)].append(clients.start)
                else:
                    pending += clients[len(clients) // 2 :], clients[: len(clients) // 2]
        for reason, slow in reasons.items():
            yield (
                f"{len(slow)} of {len(column)} datasets go through tf.data, with the rest of "
                f"their chunks. The first is at client {slow[0]}: {reason}"
            )

    def run(
        self,
        carried: Sequence[Tensor],
        members: Sequence[Column],
        shared: Sequence[Tensor],
        clients: range,
        stopper: Stopper,
    ) -> tuple[list[Tensor], list[Column]]:
        """The carried tensors after the last client, and a column for each other output."""
        passes, kinds = self._passes, [slot.type for slot in self._block.outputs[self._carried :]]
        try:
            loop, fed = self._feed(members)
        except TooLargeError:
            loop = None
        if loop is None:
            halves = []
            for rows in (slice(0, len(clients) // 2), slice(len(clients) // 2, len(clients))):
                half = [column.chunk(rows.start, rows.stop) for column in members]
                carried, outputs = self.run(carried, half, shared, clients[rows], stopper)
                halves.append(outputs)
            return [*carried], list(map(columns.concatenate, kinds, zip(*halves, strict=True)))
        try:
            with stopping.progress(stopper) as progress:
                last, outputs = loop(len(clients), [*carried, *fed, *shared], progress)
        except tf.errors.OpError as error:
            if InPasses.TOO_FEW not in error.message:
                client = clients.start + progress.current_client
                raise failures.explain(error, self._name, client) from None
            self._passes = max(self._passes, 2 * passes)
            return self.run(carried, members, shared, clients, stopper)
        return last, list(map(feeds.from_loop, kinds, outputs))
