"""Fits graphs to TensorFlow's single-threaded executor.

That executor may occupy a thread of the inter-op pool. A kernel that waits for the same pool would
deadlock once every thread holds such a graph, so only graphs without those kernels may use it.
"""

import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.graph import effects, graphs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import Body, control_inputs, data_inputs, producer
from fedcore.tensorflow.internals.graphs import FunctionDef
from fedcore.tensorflow.typing import Definition, Node

_LOOP_FOR = {"If": "While", "StatelessIf": "StatelessWhile"}
_BOOL = tf.bool.as_datatype_enum


def is_possible(graph: Graph) -> bool:
    """Whether an inlined graph can run on that executor, once `adapt` has been applied."""
    # It cannot pass tensors between devices.
    if placement.has_accelerator() or effects.calls_python(graph):
        return False
    return not any(_may_wait(node, graph) for node in graph.nodes())


def _may_wait(node: Node, graph: Graph) -> bool:
    if node.op in _LOOP_FOR:
        return tf.resource.as_datatype_enum in node.attr["Tout"].list.type
    if node.op in _LOOP_FOR.values():
        return False
    calls = node.op in graph.library or any(graphs.function_attrs(node))
    return calls or any(word in node.op for word in ("Dataset", "Iterator", "Queue", "Switch"))


def adapt(graph: Graph) -> Graph:
    """Keeps loops as single kernels, and turns each branch, which would wait, into two loops."""
    library = {name: _returning_at_once(item) for name, item in graph.definitions.items()}
    if any(node.op in effects.CHECKS for node in graph.nodes()):
        # In the main function, TensorFlow's optimiser drops a check that no result waits for.
        main = graph.main.signature.name
        library[main] = graphs.copy_of(graph.main, main)
    branches = [(item, node) for item in library.values() for node in item.node_def]
    wrappers = []
    for definition, node in branches:
        if "_lower_using_switch_merge" in node.attr:
            del node.attr["_lower_using_switch_merge"]
        if node.op in _LOOP_FOR:
            wrappers += _branch_as_loops(definition, node)
    # Only now are the branches' own nested branches all rewritten.
    for name, branch_name, output_types in wrappers:
        library[name], library[name + "_cond"] = _run_once(name, library[branch_name], output_types)
    return graphs.replace_library(graph, library)


def _returning_at_once(definition: Definition) -> Definition:
    """A copy without the Identity ops that hold results back until the function's effects are done.

    This executor runs all of a function's nodes before it returns anyway.
    """
    copy = graphs.copy_of(definition, definition.signature.name)
    copies = {node.name: node for node in copy.node_def if node.op == "Identity"}
    for key in sorted(copy.ret):
        while (node := copies.get(producer(copy.ret[key]))) is not None:
            copy.ret[key] = node.input[0]
            copy.control_ret.update({wait[1:]: wait[1:] for wait in control_inputs(node)})
    return Body(copy).finish(copy.signature.name)


def _branch_as_loops(definition: Definition, node: Node) -> list[tuple[str, str, list[int]]]:
    """One loop runs the first branch at most once, and another the second. Both carry the outputs.

    The second takes the If's name. Its state starts with the outputs, so their uses still hold.
    """

    def add(suffix: str, op: str, inputs: list[str]) -> Node:
        return definition.node_def.add(name=f"{node.name}/{suffix}", op=op, input=inputs)

    (condition, *operands), waits = data_inputs(node), control_inputs(node)
    output_types = list(node.attr["Tout"].list.type)
    is_true = add("is_true", "ToBool", [condition])
    is_true.attr["T"].type = node.attr["Tcond"].type
    is_false = add("is_false", "LogicalNot", [f"{is_true.name}:output:0"])
    outputs = []
    for index, dtype in enumerate(output_types):
        if dtype == tf.variant.as_datatype_enum:
            outputs.append(add(f"unset{index}", "OptionalNone", []).name + ":optional:0")
        else:
            outputs.append(_constant(add(f"unset{index}", "Const", []), dtype, [0]))

    original = tf.compat.v1.NodeDef()
    original.CopyFrom(node)
    state_types = [*output_types, _BOOL, *original.attr["Tin"].list.type]
    wrappers = []
    for loop, branch, flag in (
        (add("then", "", []), "then_branch", f"{is_true.name}:output:0"),
        (node, "else_branch", f"{is_false.name}:y:0"),
    ):
        name = graphs.unique_name(branch)
        wrappers.append((name, original.attr[branch].func.name, output_types))
        loop.ClearField("attr")
        loop.ClearField("experimental_type")
        loop.op = _LOOP_FOR[original.op]
        loop.input[:] = [*outputs, flag, *operands, *waits]
        loop.attr["T"].list.type[:] = state_types
        loop.attr["cond"].func.name = name + "_cond"
        loop.attr["body"].func.name = name
        loop.attr["parallel_iterations"].i = 1
        for _ in state_types:
            loop.attr["output_shapes"].list.shape.add(unknown_rank=True)
        outputs = [f"{loop.name}:output:{index}" for index in range(len(output_types))]
        waits = [f"^{loop.name}"]
    for index, shape in enumerate(original.attr["output_shapes"].list.shape):
        node.attr["output_shapes"].list.shape[index].CopyFrom(shape)
    return wrappers


def _constant(node: Node, dtype: int, shape: list[int]) -> str:
    """Makes `node` an empty tensor, or a scalar zero."""
    node.attr["dtype"].type = node.attr["value"].tensor.dtype = dtype
    node.attr["value"].tensor.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    return f"{node.name}:output:0"


def _run_once(
    name: str, branch: Definition, output_types: list[int]
) -> tuple[Definition, Definition]:
    """The body and the condition of a loop on `(*outputs, flag, *operands)`."""
    body, condition = FunctionDef(), FunctionDef()
    body.signature.name, condition.signature.name = name, name + "_cond"
    for function in (body, condition):
        for index, dtype in enumerate(output_types):
            function.signature.input_arg.add(name=f"fedcore_unset{index}", type=dtype)
        function.signature.input_arg.add(name="fedcore_flag", type=_BOOL)
        function.signature.input_arg.extend(branch.signature.input_arg)
    condition.signature.output_arg.add(name="fedcore_go", type=_BOOL)
    condition.ret["fedcore_go"] = "fedcore_flag"

    body.node_def.extend(branch.node_def)
    body.control_ret.update(branch.control_ret)
    body.signature.control_output.extend(branch.signature.control_output)
    body.signature.is_stateful = branch.signature.is_stateful
    for index, attrs in branch.arg_attr.items():
        body.arg_attr[index + len(output_types) + 1].CopyFrom(attrs)
    results = [branch.ret[output.name] for output in branch.signature.output_arg]
    results.append(_constant(body.node_def.add(name="fedcore_done", op="Const"), _BOOL, []))
    results += [argument.name for argument in branch.signature.input_arg]
    for index, (result, argument) in enumerate(zip(results, body.signature.input_arg, strict=True)):
        body.signature.output_arg.add(name=f"fedcore_result{index}", type=argument.type)
        body.ret[f"fedcore_result{index}"] = result
    return body, condition
