"""Whether a traced function writes to a variable that it is given.

TensorFlow's own answer takes every variable that a dataset op closes over for written.
"""

from typing import Any

from fedcore.tensorflow import graphs
from fedcore.tensorflow.dataset_loops import state_size
from fedcore.tensorflow.graphs import Graph
from fedcore.tensorflow.inlining import BRANCHES, CALLS, LOOPS, data_inputs

_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
)
# How many of each op's inputs come before those that it hands to its functions.
_CALLS = {**dict.fromkeys((*CALLS, *LOOPS), 0), **dict.fromkeys(BRANCHES, 1)}


class _MayWriteError(Exception):
    pass


def may_write(graph: Graph, position: int) -> bool:
    """Whether the variable at this input can be written. Unknown ops are taken to write."""
    try:
        _follow(graph, graph.main, position, {})
    except _MayWriteError:
        return True
    return False


def _follow(graph: Graph, function: Any, position: int, known: dict[Any, set[int]]) -> set[int]:
    """The outputs through which `function` returns the variable."""
    key = (function.signature.name, position)
    if key not in known:
        handles = [function.signature.input_arg[position].name]
        for handle in handles:
            for node in (node for node in function.node_def if handle in node.input):
                for index, name in enumerate(data_inputs(node)):
                    if name == handle:
                        outputs = _outputs_holding(graph, node, index, known)
                        handles += {f"{node.name}:output:{i}" for i in outputs}.difference(handles)
        returned = (function.ret[output.name] for output in function.signature.output_arg)
        known[key] = {index for index, name in enumerate(returned) if name in handles}
    return known[key]


def _outputs_holding(graph: Graph, node: Any, index: int, known: dict[Any, set[int]]) -> set[int]:
    if node.op in _READS:
        return set()
    if node.op in ("Identity", "IdentityN"):
        return {index}
    callees = [graph.library[attr.name] for attr in graphs.function_attrs(node)]
    if node.op in _CALLS:
        found = set().union(*(_follow(graph, f, index - _CALLS[node.op], known) for f in callees))
        # A loop that moves the variable to another place would have to be followed again.
        if node.op not in LOOPS or found <= {index}:
            return found
    elif "Dataset" in node.op and len(callees) == 1 and "Targuments" in node.attr:
        # Its inputs are a dataset, a state and the function's last arguments.
        first = 1 + state_size(node)
        from_end = first + len(node.attr["Targuments"].list.type) - index
        position = len(callees[0].signature.input_arg) - from_end
        if index >= first and from_end > 0 and not _follow(graph, callees[0], position, known):
            return set()
    raise _MayWriteError
