"""Runs a function for a whole chunk of clients in one TensorFlow call."""

import dataclasses
import enum
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime.values import layouts
from fedcore.tensorflow import compile, placement, specs
from fedcore.tensorflow.executable import Executable
from fedcore.tensorflow.graph import graphs, packing
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.wiring import Wiring
from fedcore.tensorflow.internals.tensors import array_view, eager_tensor
from fedcore.tensorflow.stopping import STOP, Progress
from fedcore.tensorflow.typing import Spec, Tensor, Variable
from fedcore.types import SequenceType, TensorType
from fedcore.types.core import LeafType

_HANDLE = tf.TensorSpec([], tf.resource)
_VARIANTS = tf.TensorSpec([None], tf.variant)


class Feeding(enum.Enum):
    """How a chunk of one input reaches the graph."""

    TENSORS = "the parts of `layouts.pack`"
    DATASETS = "a vector of datasets"
    ARRAYS = "the starts, stops and parts of a `layouts.PackedSequences`"
    PASSES = "the same, with a start and a stop for each pass"


@dataclasses.dataclass(frozen=True)
class ClientFunction:
    """One client's work: `graph(*carried, *inputs, *shared)` gives `[*carried, *outputs]`."""

    graph: Graph
    carried: int
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]


class ClientLoop:
    """A graph that loops over the clients of a chunk. Its size is not part of the graph."""

    def __init__(
        self, function: ClientFunction, forms: Sequence[Feeding], takes_bundles: bool
    ) -> None:
        self._function = function
        first_shared = function.carried + len(function.inputs)
        looped = compile.for_client_loop(function.graph, function.carried, first_shared)
        self._for_client, self._for_chunk, self._overwritten = looped
        self._forms = forms
        self._takes_bundles = takes_bundles
        self._feed_specs = [
            _feed_specs(kind, form) for kind, form in zip(function.inputs, forms, strict=True)
        ]
        self._written_specs = [spec for kind in function.outputs for spec in _written_specs(kind)]
        self._executable = Executable(
            compile.with_plain_loops(self._loop()), prefer_sequential=True
        )

    def __call__(
        self, count: int, arguments: Sequence[Tensor], progress: Progress
    ) -> tuple[list[Tensor], list[Any]]:
        """The last carried values, and each output for all clients.

        `arguments` are the first carried values, the tensors of each input, and the shared values.
        """
        inputs = [progress.handle, eager_tensor(count, tf.int64), *arguments]
        results = self._executable(inputs, progress.cancellation)
        progress.finished += count
        remaining = iter(results[self._function.carried :])
        outputs = [_read_output(kind, remaining) for kind in self._function.outputs]
        return results[: self._function.carried], outputs

    def _loop(self) -> Graph:
        """A function of the progress, the count, and the arguments of `__call__`."""
        function = self._function
        inputs, fed = function.graph.inputs, list(itertools.chain(*self._feed_specs))
        signature = [*inputs[: function.carried], *fed]
        signature += inputs[function.carried + len(function.inputs) :]
        wiring = Wiring("for_each_client", [_HANDLE, specs.INT64, *signature])
        progress, count, *arguments = wiring.inputs
        shared = arguments[function.carried + len(fed) :]
        arguments += wiring.captured(function.graph)
        if self._for_chunk is not None and self._for_chunk.outputs:
            arguments += wiring.call(self._for_chunk, shared)
        for position in self._overwritten:
            (arguments[position],) = wiring.trace(_own_copy, [arguments[position]])
        index, *lists = wiring.trace(self._start, [count])
        state = [index, count, progress, *lists, *arguments]
        state_specs = [wire.spec for wire in state]

        test = Wiring("has_more_clients", state_specs)
        condition = test.finish(test.trace(lambda done, count: [done < count], test.inputs[:2]))
        _, _, _, *last = wiring.loop(condition, self._step(state_specs, fed), state)
        outputs = wiring.trace(self._join, last[: len(lists)]) if lists else []
        return wiring.finish([*last[len(lists) :][: function.carried], *outputs])

    def _step(self, state: Sequence[Spec], fed: Sequence[Spec]) -> Graph:
        wiring = Wiring("next_client", state)
        index, count, progress, *rest = wiring.inputs
        remaining = iter(rest)
        sizes = len(self._written_specs), self._function.carried, len(fed)
        lists, carried, feeds = (list(itertools.islice(remaining, size)) for size in sizes)
        shared = list(remaining)
        with placement.on_host():
            # An example, not a spec: the counting op must know the variable's dtype and shape.
            counter = tf.Variable(0, dtype=tf.int64)
        wiring.call(graphs.trace(_count_client, [counter], "count_client"), [progress])
        inputs = wiring.trace(self._fetch, [index, *feeds]) if feeds else []
        results = wiring.call(self._for_client, [*carried, *inputs, *shared], waits=True)
        index, *lists = wiring.trace(self._store, [index, *lists, *results[len(carried) :]])
        after = [index, count, progress, *lists, *results[: len(carried)], *feeds, *shared]
        return wiring.finish(after, held=1)

    def _start(self, count: Tensor) -> list[Tensor]:
        size = tf.cast(count, tf.int32)
        lists = (
            tf.raw_ops.TensorListReserve(
                element_shape=_element_shape(spec), num_elements=size, element_dtype=spec.dtype
            )
            for spec in self._written_specs
        )
        return [tf.constant(0, tf.int64), *lists]

    def _fetch(self, index: Tensor, *tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        feeds = [[next(remaining) for _ in feed] for feed in self._feed_specs]
        return [
            self._client_input(feed, index, kind, form)
            for feed, kind, form in zip(feeds, self._function.inputs, self._forms, strict=True)
        ]

    def _store(self, index: Tensor, *tensors: Tensor) -> list[Tensor]:
        lists, results = tensors[: len(self._written_specs)], tensors[len(self._written_specs) :]
        written = itertools.chain(*map(_written, self._function.outputs, results))
        position = tf.cast(index, tf.int32)
        return [index + 1] + [
            tf.raw_ops.TensorListSetItem(input_handle=items, index=position, item=part)
            for items, part in zip(lists, written, strict=True)
        ]

    def _join(self, *lists: Tensor) -> list[Tensor]:
        return list(map(_joined, lists, self._written_specs))

    def _client_input(
        self, feed: Sequence[Tensor], index: Tensor, kind: Any, form: Feeding
    ) -> Tensor:
        if form is Feeding.TENSORS:
            return packing.item(feed, index, kind)
        if form is Feeding.DATASETS:
            return tf.gather(feed[0], index)
        starts, stops, *parts = feed
        bundle = packing.bundle(parts, tf.gather(starts, index), tf.gather(stops, index))
        return bundle if self._takes_bundles else packing.Elements(bundle, kind).as_dataset()


def _count_client(progress: Variable) -> list[Tensor]:
    # One op records the client for error messages, and fails once the loop is stopped.
    return [tf.raw_ops.ResourceCountUpTo(resource=progress.handle, limit=STOP, T=tf.int64)]


def _own_copy(tensor: Tensor) -> list[Tensor]:
    return [tf.raw_ops.DeepCopy(x=tensor)]


def _element_shape(spec: Spec) -> Tensor:
    return tf.constant([-1 if size is None else size for size in spec.shape], tf.int32)


def _joined(items: Tensor, spec: Spec) -> Tensor:
    given = {"element_shape": _element_shape(spec), "element_dtype": spec.dtype}
    if spec.shape.is_fully_defined():
        return tf.raw_ops.TensorListStack(input_handle=items, **given)
    unknown = tf.zeros([0], tf.int64)
    return tf.raw_ops.TensorListConcatV2(input_handle=items, leading_dims=unknown, **given).tensor


def _feed_specs(kind: Any, form: Feeding) -> list[Spec]:
    if form is Feeding.TENSORS:
        return packing.part_specs(kind)
    if form is Feeding.DATASETS:
        return [_VARIANTS]
    return packing.sequences_specs(kind, in_passes=form is Feeding.PASSES)


def _is_ragged(kind: LeafType) -> bool:
    return isinstance(kind, TensorType) and not layouts.is_fixed(kind)


def _written_specs(kind: Any) -> list[Spec]:
    if not _is_ragged(kind):
        return [specs.leaf_spec(kind)]
    return [
        tf.TensorSpec([None], specs.tf_dtype(kind.dtype)),
        tf.TensorSpec([None], tf.int64),
        specs.INT64,
    ]


def _written(kind: LeafType, tensor: Tensor) -> list[Tensor]:
    if not _is_ragged(kind):
        return [tensor]
    shape = tf.shape(tensor, tf.int64)
    return [tf.reshape(tensor, [-1]), shape, tf.size(shape, tf.int64)]


def _read_output(kind: Any, results: Any) -> Any:
    """An array with the clients on its first axis, or a list with an item for each."""
    if isinstance(kind, SequenceType):
        with placement.on_host():
            return tf.unstack(next(results))
    if not _is_ragged(kind):
        return array_view(next(results))
    flat, sizes, ranks = (array_view(next(results)) for _ in range(3))
    items, start = [], 0
    for shape in np.split(sizes, np.cumsum(ranks)[:-1]):
        stop = start + int(shape.prod())
        items.append(flat[start:stop].reshape(shape))
        start = stop
    return items
