"""Inlines calls and drops dead and repeated nodes, so that a loop body is one flat list of kernels.

In a FunctionDef an input is `argument`, `node:output_name:index`, or `^node` for an ordering.
"""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from fedcore.tensorflow.graph import graphs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import FunctionDef, is_stateless_op
from fedcore.tensorflow.typing import Definition, Node

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")


def data_inputs(node: Node) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def control_inputs(node: Node) -> list[str]:
    return [name for name in node.input if name.startswith("^")]


def producer(name: str) -> str:
    return name.lstrip("^").partition(":")[0]


def make_node(name: str, op: str, inputs: Iterable[str]) -> Node:
    return tf.compat.v1.NodeDef(name=name, op=op, input=inputs)


def inline(graph: Graph) -> Graph:
    """`graph` with the plain calls in each of its functions replaced by their bodies."""
    flattened: dict[str, Definition] = {}

    def flatten(name: str) -> Definition:
        if name not in flattened:
            body = Body(graph.definitions[name])
            for node in list(body.nodes.values()):
                callee = (
                    graph.definitions.get(node.attr["f"].func.name) if node.op in CALLS else None
                )
                if callee is not None and not _must_stay_a_call(node, callee):
                    body.expand(node, flatten(callee.signature.name))
            flattened[name] = body.finish(name)
        return flattened[name]

    library = {name: flatten(name) for name in graph.definitions}
    return graphs.replace_library(graph, library)


def _must_stay_a_call(node: Node, callee: Definition) -> bool:
    return any(
        key in holder.attr and holder.attr[key].b
        for holder in (node, callee)
        for key in ("_XlaMustCompile", "_noinline")
    )


class Body:
    """An editable copy of a function's nodes."""

    def __init__(self, definition: Definition) -> None:
        self._definition = graphs.copy_of(definition, definition.signature.name)
        self.nodes = {node.name: node for node in self._definition.node_def}
        # Inputs that now mean something else.
        self.aliases: dict[str, str] = {}
        self._effects = list(definition.control_ret.values())

    def expand(self, call: Node, callee: Definition) -> None:
        """Replaces `call` by the nodes of `callee`, and a NoOp that stands for their end."""
        prefix = f"{call.name}/inlined/"
        parameters = (argument.name for argument in callee.signature.input_arg)
        arguments = dict(zip(parameters, data_inputs(call), strict=True))

        def renamed(name: str) -> str:
            if name.startswith("^"):
                return "^" + producer(renamed(name[1:]))
            return arguments.get(name) or prefix + name

        gate = []
        if control_inputs(call):
            self._add(make_node(prefix + "start", "NoOp", control_inputs(call)))
            gate = [f"^{prefix}start"]
        computed = {node.name for node in callee.node_def if node.op != "Const"}
        for original in callee.node_def:
            node = tf.compat.v1.NodeDef()
            node.CopyFrom(original)
            node.name = prefix + original.name
            node.input[:] = map(renamed, original.input)
            # A lowered loop or branch starts before all its inputs are ready, so they are no gate.
            is_first = computed.isdisjoint(map(producer, original.input))
            if original.name in computed and (is_first or node.op in (*CALLS, *LOOPS, *BRANCHES)):
                node.input.extend(gate)
            node.device = node.device or call.device
            self._add(node)

        results = [renamed(callee.ret[output.name]) for output in callee.signature.output_arg]
        for index, result in enumerate(results):
            self.aliases[f"{call.name}:output:{index}"] = result
        effects = [prefix + name for name in callee.control_ret.values()]
        self._effects += effects
        ends = [f"^{producer(name)}" for name in (*effects, *results)]
        self._add(make_node(call.name, "NoOp", [*gate, *ends]))

    def _add(self, node: Node) -> None:
        self.nodes[node.name] = node

    def resolve(self, name: str) -> str:
        while name in self.aliases:
            name = self.aliases[name]
        return name

    def _skip_copies(self) -> None:
        for node in self.nodes.values():
            if node.op in ("Identity", "IdentityN") and not (control_inputs(node) or node.device):
                for index, name in enumerate(node.input):
                    self.aliases[f"{node.name}:output:{index}"] = name
        for node in self.nodes.values():
            if node.op == "OptionalGetValue" and len(node.input) == 1:
                source = self.nodes.get(producer(self.resolve(node.input[0])))
                if source is not None and source.op == "OptionalFromValue":
                    for index, name in enumerate(data_inputs(source)):
                        self.aliases[f"{node.name}:components:{index}"] = name

    def finish(self, name: str) -> Definition:
        """The edited function, with only the nodes that it needs, each after its inputs."""
        self._skip_copies()
        for node in self.nodes.values():
            # An argument is no node, so nothing can wait for it.
            waits = [wait for wait in control_inputs(node) if wait[1:] in self.nodes]
            node.input[:] = [*map(self.resolve, data_inputs(node)), *dict.fromkeys(waits)]
            if "_class" in node.attr:
                del node.attr["_class"]
        source = self._definition
        result = FunctionDef(attr=source.attr, arg_attr=source.arg_attr)
        result.signature.CopyFrom(source.signature)
        result.signature.name = name
        effects = list(dict.fromkeys(self._effects))
        outputs = {
            item.name: self.resolve(source.ret[item.name]) for item in result.signature.output_arg
        }
        nodes, twins = _without_repeats(self._in_order([*effects, *outputs.values()]), set(effects))
        result.node_def.extend(nodes)
        effects = list(dict.fromkeys(twins.get(effect, effect) for effect in effects))
        result.signature.control_output[:] = effects
        result.control_ret.update({effect: effect for effect in effects})
        result.ret.update({key: _redirected(value, twins) for key, value in outputs.items()})
        return result

    def as_main_of(self, graph: Graph) -> Graph:
        name = graph.main.signature.name
        return graphs.replace_library(graph, {**graph.library, name: self.finish(name)})

    def _in_order(self, roots: Sequence[str]) -> list[Node]:
        ordered = []
        seen = set()
        pending = [(producer(root), False) for root in reversed(roots)]
        while pending:
            name, is_ready = pending.pop()
            if is_ready:
                ordered.append(self.nodes[name])
            elif name in self.nodes and name not in seen:
                seen.add(name)
                pending.append((name, True))
                pending.extend((producer(item), False) for item in self.nodes[name].input)
        return ordered


def _without_repeats(nodes: Iterable[Node], effects: set[str]) -> tuple[list[Node], dict[str, str]]:
    """Keeps the first of the nodes that compute the same thing, and maps the others to it."""
    kept = []
    firsts: dict[bytes, str] = {}
    twins: dict[str, str] = {}
    for node in nodes:
        node.input[:] = [_redirected(name, twins) for name in node.input]
        # Two reads that wait for the same nodes might as well happen at the same moment.
        if node.op == "ReadVariableOp" or (
            node.name not in effects and "Dataset" not in node.op and is_stateless_op(node.op)
        ):
            essence = tf.compat.v1.NodeDef(
                op=node.op, input=node.input, device=node.device, attr=node.attr
            )
            first = firsts.setdefault(essence.SerializeToString(deterministic=True), node.name)
            if first != node.name:
                twins[node.name] = first
                continue
        kept.append(node)
    return kept, twins


def _redirected(name: str, twins: Mapping[str, str]) -> str:
    node = producer(name)
    return name.replace(node, twins[node], 1) if node in twins else name
