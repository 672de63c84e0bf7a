"""Tells a `Loss` that was written for all of a model's outputs from one for a single output."""

from typing import Any

import tensorflow as tf


def takes_outputs_apart(loss: Any, labels: Any, predictions: Any) -> bool:
    """Given all the outputs, a loss for one fails, or lets TensorFlow stack them into one."""
    stacks: list[Any] = []

    def trial(labels: Any, predictions: Any) -> None:
        outputs = {id(output) for output in tf.nest.flatten(predictions)}
        loss(labels, predictions)
        stacks.extend(
            op
            for op in tf.compat.v1.get_default_graph().get_operations()
            if op.type == "Pack" and {id(_before_casts(x)) for x in op.inputs} == outputs
        )

    specs = tf.nest.map_structure(tf.type_spec_from_value, (labels, predictions))
    try:
        tf.function(trial).get_concrete_function(*specs)
    except (TypeError, ValueError, AttributeError, KeyError):
        return False
    return not stacks


def _before_casts(tensor: Any) -> Any:
    while tensor.op.type in ("Cast", "Identity"):
        tensor = tensor.op.inputs[0]
    return tensor
