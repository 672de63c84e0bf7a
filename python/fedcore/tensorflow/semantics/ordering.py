"""Runs ops that have state in the order in which they were written.

TensorFlow orders the ops that take one variable. It does not see a variable inside a dataset or
an iterator, that two arguments of a function are the same variable, or that each pass over a
shuffled dataset changes the next.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from fedcore.tensorflow.graph import calls, effects, graphs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import is_stateless_op
from fedcore.tensorflow.typing import Definition, Node

PASSES = ("ReduceDataset", "MakeIterator", "DatasetToSingleElement")
"""The ops that start to read a dataset."""


def around_datasets(graph: Graph) -> Graph:
    """`graph` with its passes in order; and all state, if a dataset closes over a resource."""
    if any(map(_holds_resource, graph.nodes())):
        return graph.rewritten(functools.partial(_chain, _has_state))
    reading = graph.reaching(_reads_dataset)
    if not reading:
        return graph
    library = {**graph.library}

    def reads(node: Node) -> bool:
        return _reads_dataset(node) or any(f.name in reading for f in graphs.function_attrs(node))

    for name in reading:
        library[name] = graphs.copy_of(graph.definitions[name], name)
        _chain(reads, library[name])
    return graphs.replace_library(graph, library)


def traced_in_order(graph: Graph) -> Graph:
    """`graph` in program order, except within the functions that it calls."""
    library = dict(graph.library)
    pending = [graph.main.signature.name]
    while pending:
        name = pending.pop()
        library[name] = copy = graphs.copy_of(graph.definitions[name], name)
        _chain(_has_state, copy)
        for node in copy.node_def:
            if node.op in ("While", "If"):
                pending += [attr.name for attr in graphs.function_attrs(node)]
    return graphs.replace_library(graph, library)


def _reads_dataset(node: Node) -> bool:
    return node.op in PASSES or node.op.startswith("IteratorGetNext")


def _holds_resource(node: Node) -> bool:
    if "Dataset" not in node.op or node.op in PASSES:
        return False
    types = (node.attr[function.types].list.type for function in calls.callees(node))
    return any(tf.resource.as_datatype_enum in held for held in types)


def _has_state(node: Node) -> bool:
    if is_stateless_op(node.op) or effects.takes_seed_attrs(node.op):
        return False
    # An op that only makes a handle or a dataset reads nothing yet.
    return node.op in PASSES or (bool(node.input) and "Dataset" not in node.op)


def _chain(is_ordered: Callable[[Node], bool], definition: Definition) -> None:
    """Makes each such node of a function, as it was traced, wait for the one before."""
    last = None
    for node in filter(is_ordered, definition.node_def):
        if last is not None and f"^{last}" not in node.input:
            node.input.append(f"^{last}")
        last = node.name
