"""Drops an assignment that is overwritten before anything can read it, with the ops behind it.

A model that is made inside a computation usually gets the server's weights at once, so that its
initialisers would run for nothing, for every client.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.graph import effects, graphs, inlining
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import data_inputs, producer
from fedcore.tensorflow.typing import Definition, Node

_ASSIGN = "AssignVariableOp"
# Other ops might hand the variable on, to be read later under another name.
_DIRECT_USES = (_ASSIGN, "AssignAddVariableOp", "AssignSubVariableOp", "ReadVariableOp")


def removed(graph: Graph) -> Graph:
    """An inlined graph without such assignments to the variables that its functions make."""
    library = {name: _without_overwritten(item) for name, item in graph.definitions.items()}
    return graphs.replace_library(graph, library)


def _without_overwritten(definition: Definition) -> Definition:
    found = list(_overwritten(definition))
    if not found:
        return definition
    body = inlining.Body(definition)
    _drop(definition, body, {name for name, _, _ in found})
    for _, successor, shape in found:
        _keep_shape_check(body, body.nodes[successor], shape)
    return body.finish(definition.signature.name)


def _overwritten(definition: Definition) -> Iterator[tuple[str, str, Any]]:
    """The names of each needless assignment and of the next one, and their variable's shape."""
    nodes = definition.node_def
    variables = {f"{node.name}:resource:0": node for node in nodes if node.op == "VarHandleOp"}
    # After a Switch, a node may not run at all.
    if not variables or any("Switch" in node.op for node in nodes):
        return
    uses = collections.defaultdict(list)
    for node in nodes:
        for handle in variables.keys() & node.input:
            uses[handle].append(node)
    order = _Order(nodes, [node for group in uses.values() for node in group])
    for handle, group in uses.items():
        shape = tf.TensorShape(variables[handle].attr["shape"].shape)
        for index, (first, second) in enumerate(itertools.pairwise(group)):
            if first.op not in _DIRECT_USES:
                break
            if (
                first.op == second.op == _ASSIGN
                and not _checks_shape(first)
                and (shape.is_fully_defined() or not _checks_shape(second))
                and all(order.holds(earlier, first) for earlier in group[:index])
                and order.holds(first, second)
                and all(order.holds(second, later) for later in group[index + 2 :])
            ):
                yield first.name, second.name, shape


class _Order:
    """Which of some `marked` nodes must run before which others. `nodes` follow their inputs."""

    def __init__(self, nodes: Sequence[Node], marked: Sequence[Node]) -> None:
        self._bits = {node.name: 1 << index for index, node in enumerate(marked)}
        self._done: dict[str, int] = {}
        for node in nodes:
            done = self._bits.get(node.name, 0)
            for name in node.input:
                done |= self._done.get(producer(name), 0)
            self._done[node.name] = done

    def holds(self, earlier: Node, later: Node) -> bool:
        return bool(self._done[later.name] & self._bits[earlier.name])


def _checks_shape(node: Node) -> bool:
    return "validate_shape" in node.attr and node.attr["validate_shape"].b


def _keep_shape_check(body: inlining.Body, assignment: Node, shape: Any) -> None:
    """An assignment compares shapes with the value before it, which there no longer is."""
    if _checks_shape(assignment):
        name = f"{assignment.name}/of_variable_shape"
        check = body.nodes[name] = inlining.make_node(name, "EnsureShape", assignment.input[1:2])
        check.attr["T"].type = assignment.attr["dtype"].type
        check.attr["shape"].shape.CopyFrom(shape.as_proto())
        assignment.input[1] = f"{name}:output:0"
        assignment.attr["validate_shape"].b = False


def _drop(definition: Definition, body: inlining.Body, assignments: set[str]) -> None:
    """Each node that goes leaves a NoOp, so that what ran before and after it stays in order."""
    dead = _only_for(definition, assignments)
    waits: dict[str, Mapping[str, None]] = {}
    for node in (node for node in definition.node_def if node.name in dead):
        sources = (name for name in map(producer, node.input) if name in body.nodes)
        waits[node.name] = dict.fromkeys(
            wait for source in sources for wait in waits.get(source, [f"^{source}"])
        )
        body.nodes[node.name] = inlining.make_node(node.name, "NoOp", waits[node.name])


def _only_for(definition: Definition, assignments: set[str]) -> set[str]:
    """The assignments, and the nodes that do nothing but compute their values."""
    dead = set(assignments)
    needed = set(map(producer, definition.ret.values()))
    must_run = set(definition.control_ret.values())
    offered: set[str] = set()
    for node in reversed(definition.node_def):
        # A random op's stream lives in its own kernel, so no other op's numbers change.
        is_droppable = effects.takes_seed_attrs(node.op) or (
            effects.is_pure_op(node.op) and node.name not in must_run
        )
        if node.name in offered and node.name not in needed and is_droppable:
            dead.add(node.name)
        (offered if node.name in dead else needed).update(map(producer, data_inputs(node)))
    return dead
