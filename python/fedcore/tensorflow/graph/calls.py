"""How a node hands its inputs to the functions that it runs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fedcore.tensorflow.graph import graphs
from fedcore.tensorflow.graph.inlining import BRANCHES, CALLS, LOOPS, data_inputs, producer
from fedcore.tensorflow.internals.graphs import op_definition
from fedcore.tensorflow.typing import Definition, Node


class Callee(NamedTuple):
    """A function whose last arguments are the node's inputs at the positions `inputs`."""

    name: str
    inputs: range
    # The node's attribute that lists the dtypes of those inputs.
    types: str


def is_control_flow(node: Node) -> bool:
    """Whether the node's outputs are those of the function that it runs."""
    return node.op in (*CALLS, *LOOPS, *BRANCHES)


def callees(node: Node) -> list[Callee]:
    """The functions of a call, a loop, a branch or a dataset op."""
    if not is_control_flow(node):
        return list(_dataset_functions(node)) if any(graphs.function_attrs(node)) else []
    inputs = range(int(node.op in BRANCHES), len(data_inputs(node)))
    types = "T" if node.op in LOOPS else "Tin"
    return [Callee(attr.name, inputs, types) for attr in graphs.function_attrs(node)]


def width(node: Node, argument: Any) -> int:
    """How many tensors one argument of its op's definition stands for."""
    if argument.type_list_attr:
        return len(node.attr[argument.type_list_attr].list.type)
    return node.attr[argument.number_attr].i if argument.number_attr else 1


def _dataset_functions(node: Node) -> Iterator[Callee]:
    definition = op_definition(node.op)
    start = 0
    for argument in definition.input_arg if definition else ():
        types, count = argument.type_list_attr, width(node, argument)
        # The tensors that a function closes over are `other_arguments`, or `key_func_other_args`.
        owner, is_closure, _ = argument.name.partition("other_arg")
        for key in sorted(node.attr) if is_closure else ():
            if node.attr[key].HasField("func") and owner in ("", f"{key}_"):
                yield Callee(node.attr[key].func.name, range(start, start + count), types)
        start += count


def add_input(node: Node, callee: Callee, tensor: str, dtype: Any) -> None:
    """Hands `tensor` to the callee as one more argument, after all its others."""
    node.input.insert(callee.inputs.stop, tensor)
    node.attr[callee.types].list.type.append(dtype.as_datatype_enum)
    node.ClearField("experimental_type")
    for key in ("output_shapes", "_output_shapes") if node.op in LOOPS else ():
        if key in node.attr and node.attr[key].list.shape:
            node.attr[key].list.shape.add(unknown_rank=True)


def loop_invariants(body: Definition) -> set[int]:
    """The positions at which a loop's body returns what it was given."""
    copies = {node.name: node.input[0] for node in body.node_def if node.op == "Identity"}
    kept = set()
    pairs = zip(body.signature.input_arg, body.signature.output_arg, strict=True)
    for index, (argument, output) in enumerate(pairs):
        returned = body.ret[output.name]
        while producer(returned) in copies:
            returned = copies[producer(returned)]
        if returned == argument.name:
            kept.add(index)
    return kept
