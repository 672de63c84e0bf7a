"""In a graph: the tensors and elements that `runtime.values.layouts` has packed."""

import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from fedcore.runtime.values import layouts
from fedcore.runtime.values.layouts import is_fixed, is_rows
from fedcore.tensorflow import placement, specs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.wiring import Wiring
from fedcore.tensorflow.typing import Spec, Tensor
from fedcore.types import SequenceType, TensorType

# A trailing axis of 1, because slicing takes vectors.
_OFFSETS = tf.TensorSpec([None, 1], tf.int64)
_VECTOR = tf.TensorSpec([None], tf.int64)
_HANDLE = tf.TensorSpec([], tf.resource)


def part_specs(kind: TensorType) -> list[Spec]:
    dtype = specs.tf_dtype(kind.dtype)
    if is_fixed(kind):
        return [tf.TensorSpec([None, *(kind.shape or ())], dtype)]
    if is_rows(kind):
        return [tf.TensorSpec(kind.shape, dtype), _OFFSETS, _OFFSETS]
    flat = [tf.TensorSpec([None], dtype), _OFFSETS, _OFFSETS]
    return [*flat, tf.TensorSpec([None], tf.int64), _OFFSETS, _OFFSETS]


def item(parts: Sequence[Tensor], index: Tensor, kind: TensorType) -> Tensor:
    """In a graph: one of the packed tensors."""
    if is_fixed(kind):
        return _gather(parts[0], index)
    found = _slice(parts[:3], index)
    if not is_rows(kind):
        # An op, since lifting forgets a shape that was only set.
        return tf.ensure_shape(tf.reshape(found, _slice(parts[3:], index)), kind.shape)
    found.set_shape(kind.shape)
    return found


def _gather(tensor: Tensor, index: Tensor) -> Tensor:
    return tf.raw_ops.GatherV2(params=tensor, indices=index, axis=0)


def _slice(parts: Sequence[Tensor], index: Tensor) -> Tensor:
    rows, starts, stops = parts
    return tf.raw_ops.StridedSlice(
        input=rows,
        begin=_gather(starts, index),
        end=_gather(stops, index),
        strides=tf.ones([1], tf.int64),
    )


def sequence_part_specs(kind: SequenceType) -> list[Spec]:
    return [spec for component in layouts.component_types(kind) for spec in part_specs(component)]


def sequences_specs(kind: SequenceType, in_passes: bool = False) -> list[Spec]:
    """The specs of the starts, the stops and the parts of a `PackedSequences`."""
    ends = tf.TensorSpec([None, None], tf.int64) if in_passes else _VECTOR
    return [ends, ends, *sequence_part_specs(kind)]


def bundle(parts: Sequence[Tensor], start: Tensor, stop: Tensor) -> Tensor:
    """One client's packed sequence as a scalar variant, which can stand in for its dataset.

    The variant refers to the tensors and copies nothing.
    """
    with placement.on_host():
        return tf.raw_ops.OptionalFromValue(components=[start, stop, *parts])


def held_tensors(optional: Tensor, held: Sequence[Spec]) -> list[Tensor]:
    """The tensors in an optional, given their specs."""
    types, shapes = [spec.dtype for spec in held], [spec.shape for spec in held]
    return tf.raw_ops.OptionalGetValue(optional=optional, output_types=types, output_shapes=shapes)


class InPasses(SequenceType):
    """The type of a bundle that has a start and a stop for each pass, and counts its passes."""

    TOO_FEW = "fedcore packed too few passes"

    def with_counter(self, variant: Tensor) -> list[Tensor]:
        """In a graph: such a bundle, from one whose start and stop are vectors."""
        held = held_tensors(variant, [_VECTOR, _VECTOR, *sequence_part_specs(self)])
        counter = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[])
        zero = tf.raw_ops.AssignVariableOp(resource=counter, value=tf.constant(0, tf.int64))
        with tf.control_dependencies([zero]):
            return [tf.raw_ops.OptionalFromValue(components=[counter, *held])]


def counting_passes(graph: Graph, kinds: Mapping[int, InPasses]) -> Graph:
    """`graph`, which itself gives the bundles at these positions their counters."""
    if not kinds:
        return graph
    wiring = Wiring("counting_passes", graph.inputs)
    given = list(wiring.inputs)
    for position, kind in kinds.items():
        (given[position],) = wiring.trace(kind.with_counter, [given[position]])
    return wiring.finish(wiring.call(graph, given))


class Elements:
    """The elements in a `bundle`. Asking for their `start` or `stop` begins a pass."""

    def __init__(self, variant: Tensor, kind: SequenceType) -> None:
        self._kind = kind
        ends = [_HANDLE, _VECTOR, _VECTOR] if isinstance(kind, InPasses) else [specs.INT64] * 2
        held = held_tensors(variant, [*ends, *sequence_part_specs(kind)])
        self._ends, self.parts = held[: len(ends)], held[len(ends) :]

    @property
    def start(self) -> Tensor:
        return self._of_this_pass[0]

    @property
    def stop(self) -> Tensor:
        return self._of_this_pass[1]

    @functools.cached_property
    def _of_this_pass(self) -> Sequence[Tensor]:
        if not isinstance(self._kind, InPasses):
            return self._ends
        counter, starts, stops = self._ends
        number = tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int64)
        number.set_shape([])
        is_packed = number < tf.size(starts, tf.int64)
        check = tf.raw_ops.Assert(condition=is_packed, data=[InPasses.TOO_FEW])
        counted = tf.raw_ops.AssignVariableOp(resource=counter, value=number + 1)
        with tf.control_dependencies([check, counted]):
            return _gather(starts, number), _gather(stops, number)

    def at(self, index: Tensor) -> list[Tensor]:
        """The tensors of an element, in a dataset's order."""
        parts = iter(self.parts)
        return [
            item([next(parts) for _ in part_specs(component)], index, component)
            for component in layouts.component_types(self._kind)
        ]

    def as_dataset(self) -> Tensor:
        """The variant of a real dataset of the elements."""
        element = tf.autograph.experimental.do_not_convert(lambda index: tuple(self.at(index)))
        dataset = tf.data.Dataset.range(self.start, self.stop).map(element)
        return specs.to_variant(dataset)
