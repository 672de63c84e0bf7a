"""An iterator over a packed sequence: a variable that holds the sequence and a position in it."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from fedcore.tensorflow import failures, specs
from fedcore.tensorflow.graph import graphs, packing
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.optimise.dataset_loops import Stage
from fedcore.tensorflow.semantics import ordering
from fedcore.tensorflow.typing import Tensor
from fedcore.types import SequenceType

STAGES = ("MapDataset", "ParallelMapDatasetV2", "TakeDataset")
"""The ops after which the nth element still comes from the source's nth."""

_HANDLE = tf.TensorSpec([], tf.resource)


@dataclasses.dataclass(frozen=True)
class PackedIterator:
    """Traces the functions that stand in for an iterator's ops. Each takes the variable first."""

    kind: SequenceType
    stages: Sequence[Stage]

    def trace_start(self) -> Graph:
        """A function that also takes the bundle and every stage's operands."""

        def start(handle: Tensor, bundle: Tensor, *operands: Tensor) -> list[Tensor]:
            elements = packing.Elements(bundle, self.kind)
            count, remaining, captures = elements.stop - elements.start, iter(operands), []
            for stage in self.stages:
                if stage.op == "TakeDataset":
                    most = next(remaining)
                    count = tf.where(most < 0, count, tf.minimum(count, most))
                captures += [next(remaining) for _ in stage.capture_specs]
            _store(handle, elements.start, elements.start + count, bundle, *captures)
            return []

        given = [spec for stage in self.stages for spec in stage.operand_specs]
        return graphs.trace(start, [_HANDLE, specs.VARIANT, *given], "make_iterator")

    def trace_next(self, as_optional: bool) -> Graph:
        """A function that gives the next element, as an optional or else as its tensors."""

        def read(handle: Tensor) -> list[Tensor]:
            position, stop, bundle, *captures = self._load(handle)

            def advance() -> list[Tensor]:
                _store(handle, position + 1, stop, bundle, *captures)
                return self._mapped(packing.Elements(bundle, self.kind).at(position), captures)

            if as_optional:
                found = tf.cond(
                    position < stop,
                    lambda: tf.raw_ops.OptionalFromValue(components=advance()),
                    lambda: tf.raw_ops.OptionalNone(),
                )
                return [found]
            check = failures.require(position < stop, tf.errors.OutOfRangeError, "End of sequence")
            with tf.control_dependencies([check]):
                return advance()

        return ordering.traced_in_order(graphs.trace(read, [_HANDLE], "next_element"))

    def _load(self, handle: Tensor) -> list[Tensor]:
        captures = [spec for stage in self.stages for spec in stage.capture_specs]
        state = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.variant)
        return packing.held_tensors(state, [specs.INT64, specs.INT64, specs.VARIANT, *captures])

    def _mapped(self, element: list[Tensor], captures: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(captures)
        for stage in self.stages:
            if stage.function:
                element = stage.function(*element, *(next(remaining) for _ in stage.capture_specs))
        return element


def _store(handle: Tensor, *state: Tensor) -> None:
    value = tf.raw_ops.OptionalFromValue(components=state)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
