"""A function of one client's packed sequence, compiled for many clients that take turns."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.runtime.sequences.turns import Call
from fedcore.runtime.values import layouts
from fedcore.tensorflow import compile, specs
from fedcore.tensorflow.executable import Executable
from fedcore.tensorflow.graph import graphs, packing
from fedcore.tensorflow.internals.running import Cancellation
from fedcore.tensorflow.internals.tensors import array_view, eager_tensor
from fedcore.tensorflow.many_clients import lifting
from fedcore.tensorflow.many_clients.across_clients import ClientFunction
from fedcore.tensorflow.many_clients.stacked import MAX_TENSOR_BYTES, NeedsLoopError, Value
from fedcore.tensorflow.many_clients.turns import InTurns
from fedcore.tensorflow.typing import Spec, Tensor
from fedcore.types import SequenceType, TensorType
from fedcore.types.arrays import Array
from fedcore.types.core import LeafType

_INDICES = tf.TensorSpec([None], tf.int64)


def check_size(size: float) -> None:
    if size > MAX_TENSOR_BYTES:
        raise NeedsLoopError(
            f"a client's tensors are large ({size:,.0f} bytes), so a loop is as fast"
        )


class Together:
    @staticmethod
    def check_types(inputs: Sequence[LeafType], outputs: Sequence[LeafType]) -> None:
        """The first test of what differs between clients, which needs no tracing."""
        sequences = [kind for kind in inputs if isinstance(kind, SequenceType)]
        if len(sequences) != 1:
            raise NeedsLoopError("each client has several datasets")
        for kind in (*outputs, *(kind for kind in inputs if kind is not sequences[0])):
            if not isinstance(kind, TensorType) or not layouts.is_fixed(kind):
                raise NeedsLoopError(f"clients' values of type {kind} can differ in size")
            check_size(layouts.fixed_size(kind))

    def __init__(self, function: ClientFunction) -> None:
        self._function = function
        self._graph = compile.for_lifting(function.graph)
        # For each tensor: its bytes without its unknown sizes, and the number of those.
        self._made: list[tuple[int, int]] = []
        # Why only clients whose sequences have the same shapes can share a call, if that is so.
        self.why_unmixed: str | None = None
        try:
            self._lifted = self._trace()
        except NeedsLoopError as error:
            self.why_unmixed = str(error)
            self._lifted = self._trace()

    def _trace(self) -> graphs.Graph:
        signature = [
            *(tf.TensorSpec([], tf.int32), _INDICES, _INDICES),
            *(spec for kind in self._function.inputs for spec, _ in _fed_specs(kind)),
            *self._graph.inputs[len(self._function.inputs) :],
        ]
        try:
            return graphs.trace(self._lift, signature, "in_lockstep")
        except (ValueError, TypeError) as error:
            raise NeedsLoopError(f"TensorFlow cannot vectorise it: {error}") from error

    @functools.cached_property
    def executable(self) -> Executable:
        return Executable(self._lifted, prefer_sequential=True)

    def sizes(self, rows: int) -> list[int]:
        """About how many bytes each tensor takes for one client, with batches of so many rows."""
        return [size * rows**unknown for size, unknown in self._made]

    def __call__(
        self,
        call: Call,
        inputs: Sequence[Array],
        shared: Sequence[Tensor],
        cancel: Cancellation | None,
    ) -> list[Array]:
        """Each output with the clients on its first axis. A sequence's `inputs` are its parts."""
        count = eager_tensor(len(call.clients), tf.int32)
        tensors = [count, *map(specs.lent, (call.members, call.edges, *inputs)), *shared]
        return list(map(array_view, self.executable(tensors, cancel)))

    def _lift(
        self, count: Tensor, members: Tensor, edges: Tensor, *arguments: Tensor
    ) -> list[Tensor]:
        remaining, values = iter(arguments), []
        for kind in self._function.inputs:
            if isinstance(kind, TensorType):
                values.append(Value(next(remaining), is_stacked=True))
                continue
            ends = tf.constant(0, tf.int64), tf.size(edges, tf.int64) - 1
            parts = (Value(next(remaining), is_in_turns=is_data) for _, is_data in _fed_specs(kind))
            values.append(lifting.optional([*map(Value, ends), *parts]))
        values += map(Value, (*remaining, *map(tf.identity, self._graph.captures)))
        lifter = InTurns(self._graph, count, members, edges, mixes_groups=not self.why_unmixed)
        results = lifter.call(self._graph.main.signature.name, values)
        made = (spec for _, spec in lifter.specs.values() if spec.shape.rank is not None)
        self._made = [
            (x.dtype.size * math.prod(n for n in x.shape if n is not None), [*x.shape].count(None))
            for x in made
        ]
        return [result.stacked(count) for result in results]


def _fed_specs(kind: Any) -> list[tuple[Spec, bool]]:
    """The tensors that stand for one input, and whether each holds the clients' data."""
    kinds = [kind] if isinstance(kind, TensorType) else layouts.component_types(kind)
    return [(spec, not i) for part in kinds for i, spec in enumerate(packing.part_specs(part))]
