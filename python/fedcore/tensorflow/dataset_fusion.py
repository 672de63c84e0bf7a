"""Rewrites a function's passes over datasets into plain loops over packed arrays.

`dataset.reduce` is a ReduceDataset op, and `for batch in dataset` is a ScanDataset, a
TakeWhileDataset if the loop can break, and a ReduceDataset. Each such chain becomes one While.
The rewrite is on the traced graph, so the user's Python runs only once.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from fedcore.tensorflow import graphs, inlining, packing, specs
from fedcore.tensorflow.graphs import Graph
from fedcore.tensorflow.inlining import control_inputs, data_inputs
from fedcore.types import SequenceType

_PASS_THROUGH = ("Identity", "OptionsDataset", "PrefetchDataset")
_MAPS = ("MapDataset", "ParallelMapDatasetV2")
_STAGES = (*_MAPS, "ScanDataset", "TakeWhileDataset", "FilterDataset", "TakeDataset")
_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")


class NeedsRealDatasetError(Exception):
    """The function asks more of a dataset than packed arrays offer. The message says what."""


def fuse(graph: Graph, packed: Mapping[int, SequenceType]) -> Graph:
    """`graph`, taking a `packing.bundle` in place of the dataset at each of these positions."""
    flat = inlining.inline(graph)
    library = dict(flat.library)
    main = _Rewrite(flat.main, packed, library).finish(may_return=False)
    return dataclasses.replace(flat, main=main, library=library)


@dataclasses.dataclass(frozen=True)
class _Pipeline:
    """A packed sequence and the dataset ops that have been applied to it."""

    source: str
    kind: SequenceType
    stages: tuple[Any, ...] = ()
    waits: tuple[str, ...] = ()


class _Rewrite:
    """The rewrite of one function. New functions are added to `library`."""

    def __init__(self, definition: Any, packed: Mapping[int, SequenceType], library: Any) -> None:
        self._definition = definition
        self._library = library
        self._body = inlining.Body(definition)
        arguments = [argument.name for argument in definition.signature.input_arg]
        self._pipelines = {
            arguments[i]: _Pipeline(arguments[i], kind) for i, kind in packed.items()
        }
        self._loop_invariants = {index: arguments[index] for index in packed}
        for node in list(self._body.nodes.values()):
            if not self._pipelines.keys().isdisjoint(node.input):
                node.ClearField("experimental_type")
                self._rewrite(node)

    def finish(self, may_return: bool) -> Any:
        """The new function. Only a loop's body `may_return` a dataset: the one it was given."""
        for index, output in enumerate(self._definition.signature.output_arg):
            returned = self._pipelines.get(self._definition.ret[output.name])
            expected = self._loop_invariants.get(index) if may_return else None
            if (returned and returned.source) != expected or (returned and returned.stages):
                raise NeedsRealDatasetError("it returns a dataset, or changes one in a loop")
        result = self._body.finish(graphs.unique_name(self._definition.signature.name))
        for argument in (*result.signature.input_arg, *result.signature.output_arg):
            argument.ClearField("experimental_full_type")
        self._library[result.signature.name] = result
        return result

    def _rewrite(self, node: Any) -> None:
        inputs = data_inputs(node)
        if node.op in _LOOPS:
            packed = self._bare(inputs)
            self._descend(node.attr["cond"].func, packed)
            self._descend(node.attr["body"].func, packed, may_return=True)
            for index in packed:
                self._pipelines[f"{node.name}:output:{index}"] = self._pipelines[inputs[index]]
        elif node.op in _BRANCHES:
            for branch in graphs.function_attrs(node):
                self._descend(branch, self._bare(inputs[1:]))
        elif (
            node.op in (*_PASS_THROUGH, *_STAGES, "ReduceDataset") and inputs[0] in self._pipelines
        ):
            self._extend(node, self._pipelines[inputs[0]])
        else:
            raise NeedsRealDatasetError(f"it applies {node.op} to a dataset")

    def _bare(self, inputs: Sequence[str]) -> dict[int, SequenceType]:
        """The positions of the packed sequences among the inputs of a nested function."""
        found = {
            i: self._pipelines[name] for i, name in enumerate(inputs) if name in self._pipelines
        }
        if any(pipeline.stages for pipeline in found.values()):
            raise NeedsRealDatasetError("it takes a transformed dataset into a loop or a branch")
        return {index: pipeline.kind for index, pipeline in found.items()}

    def _descend(self, attr: Any, packed: Mapping[int, Any], may_return: bool = False) -> None:
        rewrite = _Rewrite(self._library[attr.name], packed, self._library)
        attr.name = rewrite.finish(may_return).signature.name

    def _extend(self, node: Any, pipeline: _Pipeline) -> None:
        waits = (*pipeline.waits, *control_inputs(node))
        stages = pipeline.stages
        if node.op not in _PASS_THROUGH:
            operands = _operands(node)
            if packed := self._bare(operands):
                # The function's last arguments are the tensors that it closes over.
                (attr,) = graphs.function_attrs(node)
                shift = len(self._library[attr.name].signature.input_arg) - len(operands)
                if min(packed) < _state_size(node):
                    raise NeedsRealDatasetError("it carries a dataset as a loop's state")
                self._descend(attr, {index + shift: kind for index, kind in packed.items()})
            stages += (node,)
        if node.op == "ReduceDataset":
            self._replace_by_loop(node, _Pipeline(pipeline.source, pipeline.kind, stages, waits))
            return
        output = f"{node.name}:{'output' if node.op == 'Identity' else 'handle'}:0"
        self._pipelines[output] = _Pipeline(pipeline.source, pipeline.kind, stages, waits)
        self._body.aliases[output] = pipeline.source
        self._body.nodes[node.name] = inlining.make_node(node.name, "NoOp", waits)

    def _replace_by_loop(self, reduce: Any, pipeline: _Pipeline) -> None:
        loop = inlining.inline(_trace_loop(pipeline, self._library))
        self._library.update(loop.definitions)
        operands = [name for stage in pipeline.stages for name in _operands(stage)]
        inputs = [pipeline.source, *operands, *pipeline.waits]
        self._body.expand(inlining.make_node(reduce.name, "PartitionedCall", inputs), loop.main)
        for index in range(_state_size(reduce)):
            self._body.aliases[f"{reduce.name}:components:{index}"] = (
                f"{reduce.name}:output:{index}"
            )


def _operands(stage: Any) -> list[str]:
    """A stage's first state, then the tensors that its function closes over."""
    inputs = data_inputs(stage)[1:]
    return inputs[:-1] if stage.op == "ParallelMapDatasetV2" else inputs


def _state_size(stage: Any) -> int:
    if stage.op == "TakeDataset":
        return 1
    return len(stage.attr["Tstate"].list.type) if "Tstate" in stage.attr else 0


@dataclasses.dataclass(frozen=True)
class _Stage:
    op: str
    function: Any
    state_specs: Sequence[Any]
    capture_specs: Sequence[Any]


def _read_stage(node: Any, library: graphs.Library) -> _Stage:
    if node.op == "TakeDataset":
        return _Stage(node.op, None, [tf.TensorSpec([], tf.int64)], [])
    (attr,) = graphs.function_attrs(node)
    function = graphs.from_definition(library[attr.name], library)
    size = _state_size(node)
    first_capture = len(function.inputs) - (len(_operands(node)) - size)
    return _Stage(node.op, function, function.inputs[:size], function.inputs[first_capture:])


def _trace_loop(pipeline: _Pipeline, library: graphs.Library) -> Graph:
    """A function of a bundle and every stage's operands, giving the reduction's last state."""
    stages = [_read_stage(node, library) for node in pipeline.stages]
    can_stop = any(stage.op == "TakeWhileDataset" for stage in stages)

    def loop(variant: Any, *operands: Any) -> list[Any]:
        elements = packing.Elements(variant, pipeline.kind)
        remaining = iter(operands)
        first_states, captures = [], []
        for stage in stages:
            first_states.append([next(remaining) for _ in stage.state_specs])
            captures.append([next(remaining) for _ in stage.capture_specs])

        def has_more(index: Any, alive: list[Any], states: list[Any]) -> Any:
            counts = [s[0] for s, stage in zip(states, stages, strict=True) if not stage.function]
            going = index < elements.stop
            for condition in (*alive, *(tf.not_equal(count, 0) for count in counts)):
                going = tf.logical_and(going, condition)
            return going

        def step(index: Any, alive: list[Any], states: list[Any]) -> Any:
            return index + 1, *_push(elements.at(index), stages, captures, alive, states)

        first = (elements.start, [tf.constant(True)] if can_stop else [], first_states)
        return tf.while_loop(has_more, step, first, parallel_iterations=1)[2][-1]

    operand_specs = [
        spec for stage in stages for spec in (*stage.state_specs, *stage.capture_specs)
    ]
    return graphs.trace(loop, [specs.VARIANT, *operand_specs], "for_each_element")


def _push(
    element: list[Any], stages: Sequence[_Stage], captures: Any, alive: list[Any], states: list[Any]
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

    def onward(passed: list[Any]) -> Callable[[], Any]:
        return lambda: _push(passed, stages[1:], captures[1:], alive, states[1:])

    if stage.op in ("FilterDataset", "TakeWhileDataset"):
        after_refusal = alive if stage.op == "FilterDataset" else [tf.constant(False)]
        alive, later = tf.cond(output[0], onward(element), lambda: (after_refusal, states[1:]))
    else:
        alive, later = onward(output)()
    return alive, [new_state, *later]
