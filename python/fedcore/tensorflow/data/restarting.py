"""Makes copies of a dataset that has no recipe, whose seeded streams start afresh.

A shuffle counts its passes, so what a computation read from it would depend on earlier rounds. A
seeded op in a function does the opposite, and would give every client the same numbers.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.data import dataset_graphs
from fedcore.tensorflow.data.lazy import RECIPE, LazyDataset
from fedcore.tensorflow.graph import calls, effects, graphs
from fedcore.tensorflow.internals.datasets import (
    dataset_class,
    dataset_functions,
    dataset_inputs,
    dataset_seeds,
)
from fedcore.tensorflow.internals.running import ANONYMOUS
from fedcore.tensorflow.optimise import untuned_datasets
from fedcore.tensorflow.semantics import streams
from fedcore.tensorflow.typing import Concrete, Dataset, Node, Tensor

_SEED_GENERATOR_INPUTS = {"ShuffleDatasetV3": 4, "RandomDatasetV2": 2, "GlobalShuffleDataset": 3}
_SOURCES = frozenset(
    {
        "TensorSliceDataset",
        "TensorDataset",
        "RangeDataset",
        "SparseTensorSliceDataset",
        "TFRecordDatasetV2",
        "TextLineDatasetV2",
        "FixedLengthRecordDatasetV2",
    }
)


def steps(dataset: Dataset) -> Iterator[Dataset]:
    """A dataset, and all that it is made of."""
    pending = [dataset]
    while pending:
        yield (step := pending.pop())
        pending += dataset_inputs(step)


def _functions(step: Dataset) -> list[Concrete]:
    """The concrete functions of one step, or of a whole recipe."""
    if not isinstance(step, LazyDataset):
        return dataset_functions(step)
    own = vars(step)[RECIPE].chain.steps if step.link is None else [step.link.step]
    return [item.function.concrete for item in own if hasattr(item, "function")]


def may_count_passes(dataset: Dataset) -> bool:
    """Whether a step is seeded, or hides what it is made of, as the result of a function does."""
    return any(map(_may_count_passes, steps(dataset)))


def _may_count_passes(step: Dataset) -> bool:
    if isinstance(step, LazyDataset):
        return (vars(step)[RECIPE].chain if step.link is None else step.link.step).changes
    is_known = dataset_inputs(step) or dataset_class(step) in _SOURCES
    drawing = (effects.has_seeded_randomness(graphs.from_concrete(f)) for f in _functions(step))
    return any(dataset_seeds(step)) or not is_known or any(drawing)


def writes_variables(dataset: Dataset) -> bool:
    """Whether reading it changes a variable or a generator, which other datasets may share."""
    return any(
        any(tensor.dtype == tf.resource for tensor in function.captured_inputs)
        and effects.writes_variables(graphs.from_concrete(function))
        for step in steps(dataset)
        for function in _functions(step)
    )


def captures_of(dataset: Dataset) -> dict[str, Sequence[Tensor]]:
    """The tensors that each of a dataset's functions closes over, by the function's name."""
    found = (function for step in steps(dataset) for function in _functions(step))
    return {item.function_def.signature.name: item.captured_inputs for item in found}


class Restarter:
    """A copy uses the variables and tables among `captures` themselves."""

    def __init__(self, variant: Tensor, captures: Mapping[str, Sequence[Tensor]]) -> None:
        self._variant, self._captures = variant, captures
        self._graph = self._describe()

    def fresh(self, seed: object) -> Tensor:
        if self._graph is None:
            return self._variant
        graph = self._graph
        if any(node.op == "VarHandleOp" or "Mutable" in node.op for node in graph.node):
            # The graph holds the values that they had.
            graph = self._describe()
        if dataset_graphs.draws(graph):
            graph = _with_streams(graph, streams.seeds_from(seed)[0])
        with placement.on_host():
            return tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())

    def _describe(self) -> Any:
        """None if a copy would be no different."""
        try:
            graph = dataset_graphs.parse(self._variant)
        except ValueError:
            # Then it is read as it is, as eager TensorFlow would read it.
            return None
        nodes = {node.name: node for node in graph.node}
        counting = [node for node in graph.node if _counts_passes(node, nodes)]
        if not counting and not dataset_graphs.draws(graph):
            return None
        for node in (node for node in counting if node.op in _SEED_GENERATOR_INPUTS):
            generator = nodes[node.input[_SEED_GENERATOR_INPUTS[node.op]]]
            generator.op = "DummySeedGenerator"
            generator.ClearField("attr")
        for node in list(graph.node):
            self._use_originals(graph, node)
            untuned_datasets.join_shuffle_and_repeat(node, nodes)
        for node in (node for node in graph.node if node.op == "VarHandleOp"):
            node.attr["shared_name"].s = ANONYMOUS.encode()
        (last,) = (node.name for node in graph.node if node.op == "_Retval")
        needed = tf.compat.v1.GraphDef(library=graph.library, versions=graph.versions)
        needed.node.extend(_behind(last, {node.name: node for node in graph.node}))
        return needed

    def _use_originals(self, graph: Any, node: Node) -> None:
        for callee in calls.callees(node):
            for index, tensor in zip(
                callee.inputs, self._captures.get(callee.name, ()), strict=False
            ):
                if tensor.dtype == tf.resource:
                    handle = graph.node.add(name=f"{node.name}/original{index}", op="Const")
                    handle.attr["dtype"].type = tf.resource.as_datatype_enum
                    handle.attr["value"].tensor.ParseFromString(
                        tf.io.serialize_tensor(tensor).numpy()
                    )
                    node.input[index] = handle.name


def _behind(last: str, nodes: Mapping[str, Node]) -> list[Node]:
    found, pending = {}, [last]
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = nodes[name]
            pending += (item.lstrip("^").partition(":")[0] for item in nodes[name].input)
    return list(found.values())


def _with_streams(graph: Any, salt: int) -> Any:
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph)
    for function in copy.library.function:
        effects.reseed(function, salt)
    return copy


def _counts_passes(node: Node, nodes: Mapping[str, Node]) -> bool:
    if node.op not in effects.SEED_INPUTS or not dataset_graphs.has_seeds(node, nodes):
        return False
    flags = [key for key in node.attr if key.endswith("_each_iteration")]
    return all(node.attr[key].b for key in flags)
