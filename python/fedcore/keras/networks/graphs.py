"""What the traced graph of a model's forward pass says about the model."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from fedcore.keras.recurrent import gradients
from fedcore.tensorflow.internals.graphs import has_custom_gradient


def has_linear_gradients(graph: Any) -> bool:
    """Whether scaling the loss only scales the gradients of this forward pass.

    A custom gradient may clip, and in float16 a small factor would underflow.
    """
    half = tf.float16.as_datatype_enum
    return not any(
        _has_users_gradient(node) or ("T" in node.attr and node.attr["T"].type == half)
        for node in _nodes(graph)
    )


def has_custom_gradients(graph: Any) -> bool:
    return any(map(_has_users_gradient, _nodes(graph)))


def writes_variables(graph: Any) -> bool:
    return any(
        node.op.startswith(
            ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "RngReadAndSkip")
        )
        for node in _nodes(graph)
    )


def _has_users_gradient(node: Any) -> bool:
    return has_custom_gradient(node) and not gradients.is_exact(node)


def _nodes(graph: Any) -> Iterator[Any]:
    definition = graph.as_graph_def()
    return itertools.chain(definition.node, *(f.node_def for f in definition.library.function))
