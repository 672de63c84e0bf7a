"""What a graph does besides computing its outputs."""

from typing import Any

from fedcore.tensorflow.graphs import Graph

# These touch the outside world although TensorFlow does not mark them as stateful.
_UNMARKED_EFFECTS = frozenset({"MatchingFiles", "PyFuncStateless", "ReadFile"})


def is_pure(graph: Graph) -> bool:
    """Whether the graph surely gives the same outputs for the same inputs, and does no more."""
    return not graph.main.signature.is_stateful and not any(
        node.op in _UNMARKED_EFFECTS for node in graph.nodes()
    )


def calls_python(graph: Graph) -> bool:
    return any("PyFunc" in node.op for node in graph.nodes())


def is_seeded(node: Any) -> bool:
    return (
        "seed" in node.attr
        and "seed2" in node.attr
        and bool(node.attr["seed"].i or node.attr["seed2"].i)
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

    def reseed(definition: Any) -> None:
        for node in filter(is_seeded, definition.node_def):
            node.attr["seed2"].i = (node.attr["seed2"].i + salt * 0x9E3779B97F4A7C15) % 2**63

    return graph.rewritten(reseed)
