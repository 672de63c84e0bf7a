"""What a graph does besides computing its outputs."""

import functools

from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import is_stateless_op, op_definition
from fedcore.tensorflow.typing import Definition, Node

# These touch the outside world although TensorFlow does not mark them as stateful.
_UNMARKED_EFFECTS = frozenset({"MatchingFiles", "PyFuncStateless", "ReadFile"})
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "Rng", "Stateful")
CHECKS = ("Assert", "CheckNumerics")
OWN_KERNEL = "fedcore_kernel"
"""In the name of a PyFunc op that only calls into Rust."""
SEED_INPUTS = {
    "RandomDataset": slice(0, 2),
    "RandomDatasetV2": slice(0, 2),
    "GlobalShuffleDataset": slice(1, 3),
    "SamplingDataset": slice(2, 4),
    "ShuffleDataset": slice(2, 4),
    "ShuffleDatasetV3": slice(2, 4),
    "ShuffleAndRepeatDataset": slice(2, 4),
    "ShuffleAndRepeatDatasetV2": slice(2, 4),
}
"""The random dataset ops, and the inputs that hold their two seeds."""


def is_pure(graph: Graph) -> bool:
    """Whether the graph surely gives the same outputs for the same inputs, and does no more."""
    return not any(item.signature.is_stateful for item in graph.definitions.values()) and not any(
        node.op in _UNMARKED_EFFECTS for node in graph.nodes()
    )


def is_pure_op(op: str) -> bool:
    return is_stateless_op(op) and op not in _UNMARKED_EFFECTS


def calls_python(graph: Graph) -> bool:
    return any("PyFunc" in node.op and OWN_KERNEL not in node.name for node in graph.nodes())


def writes_variables(graph: Graph) -> bool:
    """A generator's state is a variable too."""
    ops = (node.op for node in graph.nodes())
    return any(op.startswith(_WRITES) and op != "StatefulPartitionedCall" for op in ops)


@functools.lru_cache(maxsize=4096)
def takes_seed_attrs(op: str) -> bool:
    """Whether ops of this type draw from a stream that lives in their kernel."""
    definition = op_definition(op)
    return definition is not None and any(attr.name == "seed2" for attr in definition.attr)


def is_seeded(node: Node) -> bool:
    return takes_seed_attrs(node.op) and any(
        key in node.attr and node.attr[key].i for key in ("seed", "seed2")
    )


def has_seeded_randomness(graph: Graph) -> bool:
    """Whether the graph draws from seeded streams, so that the order of its calls matters."""
    return any(map(is_seeded, graph.nodes()))


def with_own_random_streams(graph: Graph, salt: int) -> Graph:
    """`graph` with its seeded random ops on streams chosen by `salt`; 0 keeps the user's own.

    A seeded op's position in its stream lives in its kernel. Without this, each compiled copy of
    a function would repeat the numbers of the others.
    """
    if salt == 0 or not has_seeded_randomness(graph):
        return graph
    return graph.rewritten(functools.partial(reseed, salt=salt))


def reseed(definition: Definition, salt: int) -> None:
    for node in filter(is_seeded, definition.node_def):
        node.attr["seed2"].i = (node.attr["seed2"].i + salt * 0x9E3779B97F4A7C15) % 2**63
