"""Finds the steps that a function applies to a client's dataset before it reads it.

Those with constant settings can be followed on the host, like the dataset's own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore.runtime.sequences import steps
from fedcore.runtime.sequences.column import Reading
from fedcore.tensorflow.graph import inlining
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import data_inputs, producer
from fedcore.tensorflow.semantics.ordering import PASSES
from fedcore.tensorflow.typing import Definition, Node
from fedcore.types import SequenceType

# Makes a `Link` of a dataset op, given the values of its other inputs; or else None.
LinkReader: TypeAlias = Callable[[Node, Sequence[Any], Graph], Any]

# A loop in the graph does these itself, and a reduction filters too.
_FUSED = (steps.Map, steps.Take, steps.Prefetch)


def hoist(
    graph: Graph, position: int, kind: SequenceType, link_of: LinkReader
) -> tuple[Graph, Reading]:
    """An inlined graph without its first steps on the dataset at `position`, and those steps."""
    argument = graph.main.signature.input_arg[position].name
    chain = _chain(graph.main, argument)
    is_one_pass = not chain or chain[-1].op in PASSES
    nodes = {node.name: node for node in graph.main.node_def}
    found: list[Any] = []
    for node in chain:
        try:
            values = [_constant(name, nodes) for name in data_inputs(node)[1:]]
        except KeyError:
            break
        if (link := link_of(node, values, graph)) is None:
            break
        found.append(link)
    most = math.inf
    is_reduced = bool(chain) and chain[-1].op == "ReduceDataset"
    while found and isinstance(found[-1].step, (*_FUSED, steps.Filter) if is_reduced else _FUSED):
        last, _, numbers = found.pop()
        if isinstance(last, steps.Take) and numbers[0] >= 0:
            most = min(most, float(numbers[0]))
        elif isinstance(last, steps.Filter):
            most = math.inf
    if not found:
        return graph, Reading(kind, (), is_one_pass, most)
    body = inlining.Body(graph.main)
    for node in chain[: len(found)]:
        body.aliases[f"{node.name}:handle:0"] = argument
        body.nodes[node.name] = inlining.make_node(node.name, "NoOp", inlining.control_inputs(node))
    for node in [node for node in body.nodes.values() if node.op.startswith("Dummy")]:
        if not any(
            producer(name) == node.name for n in body.nodes.values() for name in data_inputs(n)
        ):
            body.nodes[node.name] = inlining.make_node(node.name, "NoOp", node.input)
    return body.as_main_of(graph), Reading(
        found[-1].form.flat_kind, tuple(found), is_one_pass, most
    )


def _chain(function: Definition, name: str) -> list[Node]:
    """The ops that a dataset goes through, each taking what the last gave, until two take one."""
    chain: list[Node] = []
    while not chain or chain[-1].op not in PASSES:
        users = [node for node in function.node_def for given in node.input if given == name]
        if len(users) != 1 or users[0].input[0] != name:
            return [*chain, inlining.make_node("", "NoOp", [])] if users else chain
        chain += users
        name = f"{users[0].name}:handle:0"
    return chain


def _constant(name: str, nodes: Mapping[str, Node]) -> Any:
    """The value of a tensor that depends on no argument. Raises KeyError for any other."""
    node = nodes[producer(name)]
    if node.op == "Const":
        value = node.attr["value"].tensor
        # `make_ndarray` fails for no strings.
        is_empty = not all(dim.size for dim in value.tensor_shape.dim)
        if is_empty and value.dtype == tf.string.as_datatype_enum:
            raise KeyError(name)
        return tf.make_ndarray(value)
    # Seeds go through these.
    return _SCALAR_OPS[node.op](*(_constant(item, nodes) for item in data_inputs(node)))


_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "Equal": lambda a, b: a == b,
    "LogicalAnd": lambda a, b: a & b,
    "SelectV2": lambda condition, a, b: a if condition.item() else b,
    "DummySeedGenerator": lambda: None,
    "DummyMemoryCache": lambda: None,
}
