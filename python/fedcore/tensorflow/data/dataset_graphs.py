"""A `tf.data.Dataset` as the graph that builds it, in a form that any process can run."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.graph import effects
from fedcore.tensorflow.typing import Dataset, Node, Tensor

_IGNORE_EXTERNAL_STATE = 1
_PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
# TensorFlow writes these ops' state as a handle that is looked up by name. In another process the
# name may be some other dataset's, whose cache or seeds the op would then silently use. These
# placeholders make it start with state of its own.
_FRESH_STATE = {
    "ShuffleDatasetV3": "DummySeedGenerator",
    "RandomDatasetV2": "DummySeedGenerator",
    "CacheDatasetV2": "DummyMemoryCache",
}


def parse(variant: Tensor) -> Any:
    """The GraphDef, which holds for this process. Raises ValueError with the reason for none."""
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=variant,
            # Random ops count as external state, and must be kept.
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        )
    except tf.errors.OpError as error:
        raise ValueError(f"TensorFlow cannot serialize it: {error.message}") from error
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    if not graph.node:
        # TensorFlow only logs this failure.
        raise ValueError("it holds more than the 2 GiB that a TensorFlow graph can.")
    return graph


def to_graph(dataset: Dataset) -> bytes:
    """Returns the serialized graph, or raises ValueError with the reason that there is none."""
    graph = parse(tf.data.experimental.to_variant(dataset))
    for node in (*graph.node, *in_functions(graph)):
        if node.op in _PYTHON_OPS:
            raise ValueError(
                "it calls Python code (`from_generator`, `tf.py_function` or `tf.numpy_function`), "
                "which exists only in this process."
            )
        node.ClearField("device")
        # A serial number, which would make equal definitions differ.
        node.attr.pop("metadata", None)
    _replace_handles(graph)
    return graph.SerializeToString(deterministic=True)


def from_graph(graph: bytes, element_spec: object) -> Dataset:
    """Returns the dataset whose graph `to_graph` gave."""
    try:
        with tf.device("CPU"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
            return tf.data.experimental.from_variant(variant, element_spec)
    except tf.errors.OpError as error:
        raise ValueError(f"TensorFlow cannot rebuild a stored dataset: {error.message}") from error


def in_functions(graph: Any) -> Iterator[Node]:
    return (node for function in graph.library.function for node in function.node_def)


def draws(graph: Any) -> bool:
    """Whether a function of a parsed graph has a seeded op."""
    return any(map(effects.is_seeded, in_functions(graph)))


def has_seeded_randomness(graph: Any) -> bool:
    """Whether the dataset of a parsed graph may give elements that depend on its earlier uses."""
    nodes = {node.name: node for node in graph.node}
    return any(has_seeds(n, nodes) for n in graph.node if n.op in effects.SEED_INPUTS) or draws(
        graph
    )


def has_seeds(node: Node, nodes: Mapping[str, Node]) -> bool:
    """Whether a random dataset op among a parsed graph's `nodes` is seeded."""
    names = node.input[effects.SEED_INPUTS[node.op]]
    return any(tf.make_ndarray(nodes[name].attr["value"].tensor) for name in names)


def _replace_handles(graph: Any) -> None:
    users = {name: node.op for node in graph.node for name in node.input}
    for node in graph.node:
        if node.op == "Const" and node.attr["dtype"].type == tf.resource.as_datatype_enum:
            user = users.get(node.name)
            if user not in _FRESH_STATE:
                raise ValueError(f"its {user} op uses a resource that exists only in this process.")
            node.op = _FRESH_STATE[user]
            node.ClearField("attr")
