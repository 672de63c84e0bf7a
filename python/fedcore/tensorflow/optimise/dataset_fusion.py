"""Rewrites a function's passes over datasets into plain loops, over packed arrays if it can.

`dataset.reduce` is a ReduceDataset op, and `for batch in dataset` is a ScanDataset, a
TakeWhileDataset if the loop can break, and a ReduceDataset. Each such chain becomes one While.
`iter(dataset)` becomes a variable that holds a position.
The rewrite is on the traced graph, so the user's Python runs only once.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.graph import graphs, inlining
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import control_inputs, data_inputs
from fedcore.tensorflow.optimise import dataset_iterators
from fedcore.tensorflow.optimise.dataset_iterators import PackedIterator
from fedcore.tensorflow.optimise.dataset_loops import operands, read_stage, state_size, trace_loop
from fedcore.tensorflow.typing import Definition, Node
from fedcore.types import SequenceType

_PASS_THROUGH = ("Identity", "OptionsDataset", "PrefetchDataset")
_SERIAL_STAGES = ("MapDataset", "ScanDataset", "TakeWhileDataset", "FilterDataset")
_STAGES = (*_SERIAL_STAGES, "ParallelMapDatasetV2", "TakeDataset")
# The ops that read from an iterator, and the name of their outputs.
_READS = {"IteratorGetNext": "components", "IteratorGetNextAsOptional": "optional"}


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
    """A sequence and the dataset ops that have been applied to it."""

    source: str
    # The source's type if it is packed, or the `PackedIterator` that it is the variable of.
    kind: Any
    stages: tuple[Node, ...] = ()
    waits: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[str]:
        given = [operand for stage in self.stages for operand in operands(stage)]
        return [self.source, *given, *self.waits]


class _Rewrite:
    """The rewrite of one function. New functions are added to `library`."""

    def __init__(
        self, definition: Definition, packed: Mapping[int, Any], library: dict[str, Definition]
    ) -> None:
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
                if node.op in (*inlining.LOOPS, *inlining.BRANCHES):
                    placement.pin(node)
                self._rewrite(node)

    def finish(self, may_return: bool) -> Definition:
        """The new function. Only a loop's body `may_return` a dataset: the one it was given."""
        for index, output in enumerate(self._definition.signature.output_arg):
            returned = self._pipelines.get(self._definition.ret[output.name])
            expected = self._loop_invariants.get(index) if may_return else None
            if (returned and returned.source) != expected or (returned and returned.stages):
                raise NeedsRealDatasetError("it returns a dataset, or changes one in a loop")
        result = self._body.finish(graphs.unique_name(self._definition.signature.name))
        for argument in (*result.signature.input_arg, *result.signature.output_arg):
            argument.ClearField("experimental_full_type")
        for index in self._loop_invariants:
            result.signature.input_arg[index].ClearField("handle_data")
        self._library[result.signature.name] = result
        return result

    def _rewrite(self, node: Node) -> None:
        inputs = data_inputs(node)
        if node.op in inlining.LOOPS:
            packed = self._bare(inputs)
            self._descend(node.attr["cond"].func, packed)
            self._descend(node.attr["body"].func, packed, may_return=True)
            for index in packed:
                self._pipelines[f"{node.name}:output:{index}"] = self._pipelines[inputs[index]]
        elif node.op in inlining.BRANCHES:
            for branch in graphs.function_attrs(node):
                self._descend(branch, self._bare(inputs[1:]))
        elif node.op == "MakeIterator" and inputs[1] not in self._pipelines:
            self._start_iterator(node, self._pipelines[inputs[0]], inputs[1])
        elif node.op in _READS:
            read = self._pipelines[inputs[0]].kind.trace_next(_READS[node.op] == "optional")
            _replace_by_call(self._body, node.name, read, node.input, self._library)
            _rename_outputs(self._body, node.name, _READS[node.op], read)
        elif (
            node.op in (*_PASS_THROUGH, *_STAGES, "ReduceDataset") and inputs[0] in self._pipelines
        ):
            self._extend(node, self._pipelines[inputs[0]])
        else:
            raise NeedsRealDatasetError(f"it applies {node.op} to a dataset")

    def _start_iterator(self, node: Node, pipeline: _Pipeline, handle: str) -> None:
        for stage in pipeline.stages:
            if stage.op not in dataset_iterators.STAGES or self._bare(operands(stage)):
                raise NeedsRealDatasetError(f"it takes an iterator after {stage.op}")
        maker = self._body.nodes.get(inlining.producer(handle))
        first_user = next(other for other in self._body.nodes.values() if handle in other.input)
        if maker is None or maker.op != "AnonymousIteratorV3" or first_user is not node:
            raise NeedsRealDatasetError("it reuses an iterator")
        variable = inlining.make_node(maker.name, "VarHandleOp", maker.input)
        variable.attr["dtype"].type = tf.variant.as_datatype_enum
        variable.attr["shape"].shape.SetInParent()
        placement.pin(variable)
        self._body.nodes[maker.name] = variable
        self._body.aliases[handle] = f"{maker.name}:resource:0"
        stages = [read_stage(stage, self._library) for stage in pipeline.stages]
        iterator = PackedIterator(pipeline.kind, stages)
        self._pipelines[handle] = _Pipeline(handle, iterator)
        inputs = [handle, *pipeline.inputs, *control_inputs(node)]
        _replace_by_call(self._body, node.name, iterator.trace_start(), inputs, self._library)

    def _bare(self, inputs: Sequence[str]) -> dict[int, Any]:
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

    def _extend(self, node: Node, pipeline: _Pipeline) -> None:
        waits = (*pipeline.waits, *control_inputs(node))
        stages = pipeline.stages
        if node.op not in _PASS_THROUGH:
            given = operands(node)
            if packed := self._bare(given):
                # The function's last arguments are the tensors that it closes over.
                (attr,) = graphs.function_attrs(node)
                shift = len(self._library[attr.name].signature.input_arg) - len(given)
                if min(packed) < state_size(node):
                    raise NeedsRealDatasetError("it carries a dataset as a loop's state")
                self._descend(attr, {index + shift: kind for index, kind in packed.items()})
            stages += (node,)
        if node.op == "ReduceDataset":
            _replace_by_loop(
                self._body, _Pipeline(pipeline.source, pipeline.kind, stages, waits), self._library
            )
            return
        output = f"{node.name}:{'output' if node.op == 'Identity' else 'handle'}:0"
        self._pipelines[output] = _Pipeline(pipeline.source, pipeline.kind, stages, waits)
        self._body.aliases[output] = pipeline.source
        self._body.nodes[node.name] = inlining.make_node(node.name, "NoOp", waits)


def _replace_by_loop(
    body: inlining.Body, pipeline: _Pipeline, library: dict[str, Definition]
) -> None:
    loop, name = trace_loop(pipeline.stages, pipeline.kind, library), pipeline.stages[-1].name
    _replace_by_call(body, name, loop, pipeline.inputs, library)
    _rename_outputs(body, name, "components", loop)


def _replace_by_call(
    body: inlining.Body,
    name: str,
    callee: Graph,
    inputs: Sequence[str],
    library: dict[str, Definition],
) -> None:
    callee = inlining.inline(callee)
    library.update(callee.definitions)
    body.expand(inlining.make_node(name, "PartitionedCall", inputs), callee.main)


def _rename_outputs(body: inlining.Body, name: str, old_name: str, callee: Graph) -> None:
    for index in range(len(callee.outputs)):
        body.aliases[f"{name}:{old_name}:{index}"] = f"{name}:output:{index}"


def iterate_in_place(graph: Graph) -> Graph:
    """`graph`, with each reduction of a real dataset as a loop that reads from an iterator.

    tf.data compiles a reduction's functions again for every dataset, which takes milliseconds.
    """
    flat = inlining.inline(graph)
    # Functions that the new loops call are rewritten first, since the loops inline them.
    library = dict(flat.library)
    done = set()

    def rewrite(name: str) -> None:
        if name in done:
            return
        done.add(name)
        body = inlining.Body(library[name])
        for node in list(body.nodes.values()):
            for attr in graphs.function_attrs(node):
                rewrite(attr.name)
            if node.op == "ReduceDataset":
                _replace_by_loop(body, _chain_ending_in(node, body), library)
        library[name] = body.finish(name)

    rewrite(name := flat.main.signature.name)
    return dataclasses.replace(flat, main=library[name], library=library)


def _chain_ending_in(reduce: Node, body: inlining.Body) -> _Pipeline:
    stages = [reduce]
    while (before := body.nodes.get(inlining.producer(stages[0].input[0]))) is not None:
        if before.op not in _SERIAL_STAGES:
            break
        stages.insert(0, before)
    waits = tuple(wait for stage in stages for wait in control_inputs(stage))
    return _Pipeline(stages[0].input[0], None, tuple(stages), waits)
