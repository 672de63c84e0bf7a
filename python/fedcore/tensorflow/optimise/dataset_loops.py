"""A chain of dataset ops that ends in a reduction, as one loop over its source's elements."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow import specs
from fedcore.tensorflow.graph import graphs, packing
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import data_inputs
from fedcore.tensorflow.semantics import ordering
from fedcore.tensorflow.typing import Node, Spec, Tensor
from fedcore.types import SequenceType

OVER_PACKED = "fedcore_elements"
"""How the name of a loop over packed elements ends. Its state begins with the cursor."""


def operands(stage: Node) -> list[str]:
    """A stage's first state, then the tensors that its function closes over."""
    inputs = data_inputs(stage)[1:]
    return inputs[:-1] if stage.op == "ParallelMapDatasetV2" else inputs


def state_size(stage: Node) -> int:
    if stage.op == "TakeDataset":
        return 1
    return len(stage.attr["Tstate"].list.type) if "Tstate" in stage.attr else 0


@dataclasses.dataclass(frozen=True)
class Stage:
    """One dataset op of a chain."""

    op: str
    function: Any
    state_specs: Sequence[Spec]
    element_specs: Sequence[Spec]
    capture_specs: Sequence[Spec]

    @property
    def operand_specs(self) -> list[Spec]:
        return [*self.state_specs, *self.capture_specs]


def read_stage(node: Node, library: graphs.Library) -> Stage:
    if node.op == "TakeDataset":
        return Stage(node.op, None, [specs.INT64], [], [])
    (attr,) = graphs.function_attrs(node)
    function = graphs.from_definition(library[attr.name], library)
    size = state_size(node)
    first_capture = len(function.inputs) - (len(operands(node)) - size)
    inputs = function.inputs
    return Stage(
        node.op, function, inputs[:size], inputs[size:first_capture], inputs[first_capture:]
    )


class _PackedSource:
    """A `packing.bundle`. The cursor is an element's index."""

    def __init__(self, variant: Tensor, kind: SequenceType) -> None:
        self._elements = packing.Elements(variant, kind)
        self.first = self._elements.start

    def has(self, cursor: Tensor) -> Tensor:
        return cursor < self._elements.stop

    def read(self, cursor: Tensor) -> list[Tensor]:
        return self._elements.at(cursor)

    def advance(self, cursor: Tensor, alive: Sequence[Tensor]) -> Tensor:
        return cursor + 1


class _IteratedSource:
    """A real dataset. The cursor is an optional element."""

    def __init__(self, variant: Tensor, element: Sequence[Spec]) -> None:
        self._attrs = {
            "output_types": [spec.dtype for spec in element],
            "output_shapes": [spec.shape for spec in element],
        }
        self._iterator = tf.raw_ops.AnonymousIteratorV3(**self._attrs)
        tf.raw_ops.MakeIterator(dataset=variant, iterator=self._iterator)
        self.first = self._next()

    def _next(self) -> Tensor:
        return tf.raw_ops.IteratorGetNextAsOptional(iterator=self._iterator, **self._attrs)

    def has(self, cursor: Tensor) -> Tensor:
        return tf.raw_ops.OptionalHasValue(optional=cursor)

    def read(self, cursor: Tensor) -> list[Tensor]:
        return list(tf.raw_ops.OptionalGetValue(optional=cursor, **self._attrs))

    def advance(self, cursor: Tensor, alive: Sequence[Tensor]) -> Tensor:
        # After a break, reading on would take an element from a generator for nothing.
        return tf.cond(alive[0], self._next, lambda: cursor) if alive else self._next()


def trace_loop(
    chain: Sequence[Node], packed: SequenceType | None, library: graphs.Library
) -> Graph:
    """A function of the source and every stage's operands, giving the reduction's last state.

    The source is a bundle of the type `packed`, or else a real dataset.
    """
    stages = [read_stage(node, library) for node in chain]
    can_stop = any(stage.op == "TakeWhileDataset" for stage in stages)

    def loop(variant: Tensor, *given: Tensor) -> list[Tensor]:
        source = (
            _IteratedSource(variant, stages[0].element_specs)
            if packed is None
            else _PackedSource(variant, packed)
        )
        remaining = iter(given)
        first_states, captures = [], []
        for stage in stages:
            first_states.append([next(remaining) for _ in stage.state_specs])
            captures.append([next(remaining) for _ in stage.capture_specs])

        def has_more(cursor: Tensor, alive: list[Tensor], states: list[list[Tensor]]) -> Tensor:
            counts = [s[0] for s, stage in zip(states, stages, strict=True) if not stage.function]
            going = source.has(cursor)
            for condition in (*alive, *(tf.not_equal(count, 0) for count in counts)):
                going = tf.logical_and(going, condition)
            return going

        def step(cursor: Tensor, alive: list[Tensor], states: list[list[Tensor]]) -> object:
            alive, states = _push(source.read(cursor), stages, captures, alive, states)
            return source.advance(cursor, alive), alive, states

        first = (source.first, [tf.constant(True)] if can_stop else [], first_states)
        name = None if packed is None else OVER_PACKED
        return tf.while_loop(has_more, step, first, parallel_iterations=1, name=name)[2][-1]

    given_specs = [spec for stage in stages for spec in stage.operand_specs]
    traced = graphs.trace(loop, [specs.VARIANT, *given_specs], "for_each_element")
    return ordering.traced_in_order(traced)


def _push(
    element: list[Tensor],
    stages: Sequence[Stage],
    captures: list[list[Tensor]],
    alive: list[Tensor],
    states: list[list[Tensor]],
) -> tuple[list[Any], list[Any]]:
    """Sends an element through the stages. Gives whether to go on, and their new states."""
    if not stages:
        return alive, []
    stage, state = stages[0], states[0]
    if stage.op == "TakeDataset":
        results = [state[0] - 1, *element]
    else:
        results = stage.function(*state, *element, *captures[0])
    new_state, output = results[: len(state)], results[len(state) :]
    for tensor, spec in zip(new_state, stage.state_specs, strict=True):
        tensor.set_shape(spec.shape)

    def onward(passed: list[Tensor]) -> Callable[[], Any]:
        return lambda: _push(passed, stages[1:], captures[1:], alive, states[1:])

    if stage.op in ("FilterDataset", "TakeWhileDataset"):
        after_refusal = alive if stage.op == "FilterDataset" else [tf.constant(False)]
        alive, later = tf.cond(output[0], onward(element), lambda: (after_refusal, states[1:]))
    else:
        alive, later = onward(output)()
    return alive, [new_state, *later]
