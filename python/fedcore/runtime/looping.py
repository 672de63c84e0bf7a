"""A block of local steps as a loop over a chunk of clients, compiled for the data it meets."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.runtime import columns
from fedcore.runtime.columns import Column
from fedcore.runtime.program import Block
from fedcore.runtime.workers import Stopper
from fedcore.tensorflow import failures, graphs, packing, specs
from fedcore.tensorflow.across_clients import ClientFunction, ClientLoop, Form
from fedcore.tensorflow.dataset_fusion import NeedsRealDatasetError
from fedcore.types import SequenceType

# Tracing is Python, so threads gain nothing by doing it at once, and would do it twice.
compiling = threading.RLock()


def client_function(block: Block, carried: int) -> ClientFunction:
    inputs = specs.leaf_specs(slot.type for slot in block.inputs)
    return ClientFunction(
        graphs.trace(lambda *values: block.embed(values), inputs, "client"),
        carried,
        tuple(slot.type for slot in block.parameters[carried:]),
        tuple(slot.type for slot in block.outputs[carried:]),
    )


class BlockLoop:
    """The block's first `carried` outputs are its first parameters for the next client."""

    def __init__(self, block: Block, carried: int, name: str | None = None) -> None:
        self._block = block
        self._carried = carried
        self._name = name or block.name
        self._loops: dict[tuple[Form, ...], ClientLoop] = {}
        self._unused_rewrite: ClientFunction | None = None
        self._sequences = [
            index
            for index, slot in enumerate(block.parameters[carried:])
            if isinstance(slot.type, SequenceType)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockLoop, (self._block, self._carried, self._name)

    @property
    def reads_sequences(self) -> bool:
        return bool(self._sequences)

    @functools.cached_property
    def why_real_datasets(self) -> str | None:
        """Why the block cannot run on packed sequences; None if it can."""
        for index in self._sequences:
            if not packing.can_pack(self._block.parameters[self._carried + index].type):
                return "its elements hold ragged or sparse tensors"
        try:
            self._unused_rewrite = self._rewrite()
        except NeedsRealDatasetError as error:
            return str(error)
        return None

    def _rewrite(self) -> ClientFunction:
        return client_function(self._block, self._carried).on_packed_sequences()

    def _feed(self, members: Sequence[Column]) -> tuple[ClientLoop, list[Any]]:
        with compiling:
            takes_bundles = self.reads_sequences and self.why_real_datasets is None
        feeds = [column.feed(takes_bundles) for column in members]
        if takes_bundles and any(form is Form.DATASETS for form, _ in feeds):
            takes_bundles = False
            feeds = [
                column.feed(False) if feed[0] is Form.BUNDLES else feed
                for column, feed in zip(members, feeds, strict=True)
            ]
        forms = tuple(form for form, _ in feeds)
        with compiling:
            if forms not in self._loops:
                if takes_bundles:
                    # Each compiled copy needs its own random streams, so a rewrite serves once.
                    function, self._unused_rewrite = self._unused_rewrite or self._rewrite(), None
                else:
                    function = client_function(self._block, self._carried)
                self._loops[forms] = ClientLoop(function, forms, takes_bundles)
        return self._loops[forms], [tensor for _, tensors in feeds for tensor in tensors]

    def run(
        self,
        carried: Sequence[Any],
        members: Sequence[Column],
        shared: Sequence[Any],
        clients: range,
        stopper: Stopper,
    ) -> tuple[list[Any], list[Column]]:
        """The carried tensors after the last client, and a column for each other output."""
        loop, fed = self._feed(members)
        with stopper.progress() as progress:
            try:
                carried, outputs = loop(len(clients), [*carried, *fed, *shared], progress)
            except tf.errors.OpError as error:
                client = clients.start + progress.current_client
                raise failures.explain(error, self._name, client) from None
        kinds = [slot.type for slot in self._block.outputs[self._carried :]]
        return carried, list(map(columns.from_loop, kinds, outputs))
