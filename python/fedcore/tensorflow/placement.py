"""Keeps what fedcore adds to a graph on the CPU of a machine that has an accelerator.

TensorFlow puts an op on a GPU if it has a kernel there. But the counting op has none, and datasets
and strings inside a variant cannot be copied there. A user's own ops are left to TensorFlow.
"""

import contextlib
import functools

import tensorflow as tf

from fedcore.tensorflow.typing import Definition, Node

HOST = "/device:CPU:0"
_HOST_TYPES = (tf.variant.as_datatype_enum, tf.resource.as_datatype_enum)
# Parts of the names of ops that take or give those types without an attribute that says so.
_HOST_OPS = ("Optional", "TensorList", "Dataset", "Iterator", "Var", "Resource", "HashTable")


@functools.cache
def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def on_host() -> contextlib.AbstractContextManager[object]:
    """A scope for ops that run at once."""
    return tf.device(HOST) if has_accelerator() else contextlib.nullcontext()


def pin(node: Node) -> None:
    if has_accelerator():
        node.device = HOST


def pin_handles(definition: Definition) -> None:
    """Pins a function's ops on variants and resources, except the calls that pass them on."""
    for node in definition.node_def if has_accelerator() else ():
        types = (dtype for attr in node.attr.values() for dtype in (attr.type, *attr.list.type))
        if "PartitionedCall" not in node.op and (
            any(part in node.op for part in _HOST_OPS) or any(t in _HOST_TYPES for t in types)
        ):
            node.device = HOST
