"""Follows variables, tables and other resources through a graph, to the ops that use them.

TensorFlow's own analysis takes every variable that a dataset op closes over for written.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from fedcore.tensorflow.graph import calls, graphs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import LOOPS, data_inputs
from fedcore.tensorflow.typing import Node

# The position of one of the graph's captures, or the function and the node that make a table.
Resource: TypeAlias = int | tuple[str, str]

_VARIABLE_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
)
# Stands for a tensor that is the same in every call.
_CONSTANT = "constant"
_Known: TypeAlias = Resource | str | None


@dataclasses.dataclass(frozen=True)
class Use:
    """An op that takes a resource, under the name `handle`, in `function`."""

    resource: Resource
    function: str
    handle: str
    op: str
    node: Node = dataclasses.field(compare=False)
    # Whether the op's other inputs are the same in every call.
    is_constant: bool
    # The functions that are running then, `function` among them.
    within: frozenset[str]

    @property
    def may_write_variable(self) -> bool:
        """Unknown ops are taken to write."""
        return self.op not in _VARIABLE_READS


def uses(graph: Graph) -> Mapping[Resource, Sequence[Use]]:
    """The uses of each resource that the graph captures, and of each static table that it makes."""
    captures = [
        index if tensor.dtype == tf.resource else _CONSTANT
        for index, tensor in enumerate(graph.captures)
    ]
    found = collections.defaultdict(list)
    for use in _Walk(graph).enter(graph.main.signature.name, captures)[0]:
        found[use.resource].append(use)
    return found


class _Walk:
    def __init__(self, graph: Graph) -> None:
        self._definitions = graph.definitions
        self._done: dict[object, tuple[list[Use], list[_Known]]] = {}

    def enter(self, name: str, last: Sequence[_Known]) -> tuple[list[Use], list[_Known]]:
        """A function's uses and what is known of its results, given its `last` arguments."""
        if (key := (name, *last)) not in self._done:
            function = self._definitions[name]
            arguments = [argument.name for argument in function.signature.input_arg]
            known = dict(zip(reversed(arguments), reversed(last), strict=False))
            found = [use for node in function.node_def for use in self._visit(name, node, known)]
            found = [dataclasses.replace(use, within=use.within | {name}) for use in found]
            results = [known.get(function.ret[item.name]) for item in function.signature.output_arg]
            self._done[key] = list(dict.fromkeys(found)), results
        return self._done[key]

    def _visit(self, function: str, node: Node, known: dict[str, _Known]) -> list[Use]:
        names = data_inputs(node)
        inputs = [known.get(name) for name in names]
        found: list[Use] = []
        outputs: Sequence[_Known] = ()
        followed: set[int] = set()
        if node.op == "Const":
            outputs = [_CONSTANT]
        elif node.op == "AnonymousHashTable":
            known[f"{node.name}:table_handle:0"] = (function, node.name)
        elif node.op in ("Identity", "IdentityN"):
            outputs, followed = inputs, set(range(len(inputs)))
        elif any(graphs.function_attrs(node)):
            if node.op in LOOPS:
                kept = calls.loop_invariants(self._definitions[node.attr["body"].func.name])
                given = [item if i in kept else None for i, item in enumerate(inputs)]
            else:
                given = inputs
            results = []
            for callee in calls.callees(node):
                inner, returned = self.enter(callee.name, [given[i] for i in callee.inputs])
                found += inner
                results.append(returned)
                followed.update(i for i in callee.inputs if given[i] is not None)
            if node.op in LOOPS:
                outputs = given
            elif calls.is_control_flow(node):
                outputs = [r[0] if len(set(r)) == 1 else None for r in zip(*results, strict=True)]
            # A resource that comes out where it cannot be told from another is lost to the walk.
            lost = {item for returned in results for item in returned}.difference(outputs)
            followed = {i for i in followed if inputs[i] not in lost}
        known.update((f"{node.name}:output:{index}", item) for index, item in enumerate(outputs))
        for index, item in enumerate(inputs):
            if isinstance(item, int | tuple) and index not in followed:
                fixed = inputs.count(_CONSTANT) == len(inputs) - 1
                found.append(Use(item, function, names[index], node.op, node, fixed, frozenset()))
        return found
