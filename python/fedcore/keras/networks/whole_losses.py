"""Tells a `Loss` that was written for all of a model's outputs from one for a single output."""

import tensorflow as tf

from fedcore.keras.typing import LossFunction, Nest
from fedcore.tensorflow.typing import Operation, Tensor


def takes_outputs_apart(loss: LossFunction, labels: Nest, predictions: Nest) -> bool:
    """Given all the outputs, a loss for one fails, or lets TensorFlow stack them into one."""
    stacks: list[Operation] = []

    def trial(labels: Nest, predictions: Nest) -> None:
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


def _before_casts(tensor: Tensor) -> Tensor:
    while tensor.op.type in ("Cast", "Identity"):
        tensor = tensor.op.inputs[0]
    return tensor
