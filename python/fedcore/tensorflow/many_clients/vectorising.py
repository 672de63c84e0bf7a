"""Runs a small function for a chunk of clients at once, with the clients on a leading axis."""

import math
from collections.abc import Sequence

import tensorflow as tf

from fedcore.runtime.values import layouts
from fedcore.tensorflow import compile
from fedcore.tensorflow.executable import Executable
from fedcore.tensorflow.graph import graphs, inlining, packing
from fedcore.tensorflow.internals.tensors import array_view, eager_tensor
from fedcore.tensorflow.many_clients.across_clients import ClientFunction
from fedcore.tensorflow.many_clients.lifting import Lifting
from fedcore.tensorflow.many_clients.stacked import MAX_TENSOR_BYTES, NeedsLoopError, Value
from fedcore.tensorflow.typing import Spec, Tensor
from fedcore.types import TensorType
from fedcore.types.arrays import Array
from fedcore.types.core import LeafType


class Vectorised:
    """A function of small, fixed-shape tensors, lifted to a chunk of clients."""

    @staticmethod
    def check_types(kinds: Sequence[LeafType]) -> None:
        """The first test of what differs between clients, which needs no tracing."""
        if reason := compile.why_off("vectorising"):
            raise NeedsLoopError(reason)
        for kind in kinds:
            if not isinstance(kind, TensorType) or not layouts.is_fixed(kind):
                raise NeedsLoopError(f"clients' values of type {kind} can differ in size")

    def __init__(self, function: ClientFunction) -> None:
        self._function = function
        self._graph = graph = inlining.inline(function.graph)
        if len(graph.definitions) > 1:
            op = next(node.op for node in graph.main.node_def if any(graphs.function_attrs(node)))
            raise NeedsLoopError(f"it has control flow ({op})")
        stacked = [packing.part_specs(kind)[0] for kind in function.inputs]
        signature = [tf.TensorSpec([], tf.int32), *stacked, *graph.inputs[len(stacked) :]]
        self.bytes_per_client = 0
        try:
            lifted = graphs.trace(self._lift, signature, "all_clients")
        except (ValueError, TypeError) as error:
            raise NeedsLoopError(f"TensorFlow cannot vectorise it: {error}") from error
        self._executable = Executable(lifted, prefer_sequential=True)

    def __call__(self, count: int, arguments: Sequence[Tensor]) -> list[Array]:
        """Each output with the clients on its first axis, from stacked inputs and shared values."""
        results = self._executable([eager_tensor(count, tf.int32), *arguments])
        return [array_view(result) for result in results]

    def _lift(self, count: Tensor, *arguments: Tensor) -> list[Tensor]:
        tensors = [*arguments, *map(tf.identity, self._graph.captures)]
        values = [Value(x, i < len(self._function.inputs)) for i, x in enumerate(tensors)]
        lifting = Lifting(self._graph, count)
        results = lifting.call(self._graph.main.signature.name, values)
        given = [("input", tf.TensorSpec(v.shape, v.tensor.dtype)) for v in values if v.is_stacked]
        self.bytes_per_client = sum(_small_size(*x) for x in (*given, *lifting.specs.values()))
        return [result.stacked(count) for result in results]


def _small_size(op: str, spec: Spec) -> int:
    if not spec.shape.is_fully_defined():
        raise NeedsLoopError(f"the size of its {op} is not known in advance")
    size = math.prod(spec.shape) * spec.dtype.size
    if size > MAX_TENSOR_BYTES:
        raise NeedsLoopError(f"a client's tensors are large ({size:,} bytes), so a loop is as fast")
    return size
