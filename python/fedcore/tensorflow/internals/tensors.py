"""Eager tensors, made and read for less than the public routes cost."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.typing import Tensor
from fedcore.types.arrays import Array

_constants = PrivateModule("tensorflow.python.framework.constant_op")
_context = PrivateModule("tensorflow.python.eager.context")
_ops = PrivateModule("tensorflow.python.framework.ops")


def eager_tensor(value: object, dtype: object) -> Tensor:
    if direct_access.holds():
        return _constants.convert_to_eager_tensor(value, _context.context(), dtype)
    with tf.init_scope():
        return tf.constant(value, dtype)


def array_view(tensor: Any) -> Any:
    """The tensor's memory as an array, uncopied. It must not be written to."""
    return tensor._numpy() if direct_access.holds() else tensor.numpy()


@assumption("how TensorFlow converts between arrays and tensors")
def direct_access() -> bool:
    array = _aligned_range()
    tensor = eager_tensor(array, tf.int64)
    array[0] = -1
    return (
        tensor.dtype == tf.int64
        and tensor.numpy().tolist() == array_view(tensor).tolist() == list(range(len(array)))
        and array_view(eager_tensor(b"text", tf.string)) == b"text"
    )


def tensor_view(array: Array, dtype: Any) -> Tensor:
    """A tensor on the array's own memory, if that is aligned. TensorFlow never writes to it."""
    if not shared_memory.holds():
        return eager_tensor(array, dtype)
    device = _context.context().device_name or _only_device()
    return _ops.EagerTensor(array, device, dtype.as_datatype_enum)


@functools.cache
def _only_device() -> str:
    """Unless it is told the device, TensorFlow runs an op to place each new tensor."""
    with tf.init_scope():
        return "" if placement.has_accelerator() else tf.constant(0).device


@assumption("how TensorFlow shares an array's memory")
def shared_memory() -> bool:
    array = _aligned_range()
    # A variable adds in place if nothing else holds its tensor.
    variable = tf.Variable(tensor_view(array, tf.int64))
    variable.assign_add(array)
    first = np.arange(len(array))
    return np.array_equal(array, first) and np.array_equal(variable.numpy(), 2 * first)


def _aligned_range() -> Array:
    whole = np.empty(24, np.int64)
    array = whole[-whole.ctypes.data % 64 // whole.itemsize :][:16]
    array[:] = range(16)
    return array


def next_tensor_id() -> int:
    return _ops.uid() if numbered_tensors.holds() else 0


def tensor_id(tensor: Any) -> int:
    """Eager tensors are numbered as they are made, by the counter behind `next_tensor_id`."""
    numbered_tensors.require()
    return tensor._id


@assumption("how TensorFlow numbers its tensors")
def numbered_tensors() -> bool:
    before = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[])
    mark = next_tensor_id()
    after = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[])
    return tensor_id(before) < mark <= tensor_id(after)
