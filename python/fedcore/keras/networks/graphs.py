"""What the traced graph of a model's forward pass says about the model."""

import itertools
from collections.abc import Iterator

import tensorflow as tf

from fedcore.keras.recurrent import gradients
from fedcore.keras.typing import Graph
from fedcore.tensorflow.internals.graphs import has_custom_gradient
from fedcore.tensorflow.typing import Node


def has_linear_gradients(graph: Graph) -> bool:
    """Whether scaling the loss only scales the gradients of this forward pass.

    A custom gradient may clip, and in float16 a small factor would underflow.
    """
    half = tf.float16.as_datatype_enum
    return not any(
        _has_users_gradient(node) or ("T" in node.attr and node.attr["T"].type == half)
        for node in _nodes(graph)
    )


def has_custom_gradients(graph: Graph) -> bool:
    return any(map(_has_users_gradient, _nodes(graph)))


def writes_variables(graph: Graph) -> bool:
    return any(
        node.op.startswith(
            ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "RngReadAndSkip")
        )
        for node in _nodes(graph)
    )


def _has_users_gradient(node: Node) -> bool:
    return has_custom_gradient(node) and not gradients.is_exact(node)


def _nodes(graph: Graph) -> Iterator[Node]:
    definition = graph.as_graph_def()
    return itertools.chain(definition.node, *(f.node_def for f in definition.library.function))
