"""A check that a dataset ends, which costs nothing where the dataset is packed."""

from collections.abc import Collection

import tensorflow as tf

from fedcore.tensorflow import failures
from fedcore.tensorflow.graph import inlining
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.typing import Dataset, Node, Operation

_SCOPE = "fedcore_ends"


def require_end(dataset: Dataset) -> Operation:
    """An op that fails with a ValueError if the dataset is known to be endless."""
    with tf.name_scope(_SCOPE):
        ends = tf.not_equal(dataset.cardinality(), tf.data.INFINITE_CARDINALITY)
        message = "dataset: expected one that ends, found it endless. Give repeat a count, or take."
        return failures.require(ends, ValueError, message)


def without_checks(graph: Graph, packed: Collection[int]) -> Graph:
    """An inlined graph without the checks of what comes from the datasets at these positions."""
    sources = {graph.main.signature.input_arg[position].name for position in packed}
    body = inlining.Body(graph.main)
    scopes = tuple(
        node.name.rpartition("/")[0] + "/"
        for node in body.nodes.values()
        if node.op == "DatasetCardinality"
        and _SCOPE in node.name
        and _source(node, body) in sources
    )
    if not scopes:
        return graph
    for name, node in list(body.nodes.items()):
        # Its constants may serve other nodes too.
        if name.startswith(scopes) and node.op != "Const":
            body.nodes[name] = inlining.make_node(name, "NoOp", inlining.control_inputs(node))
    return body.as_main_of(graph)


def _source(node: Node, body: inlining.Body) -> str:
    name = node.input[0]
    while (step := body.nodes.get(inlining.producer(name))) and "Dataset" in step.op and step.input:
        name = step.input[0]
    return name
