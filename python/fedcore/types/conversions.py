"""From types to the nests that users and TensorFlow work with, and back."""

from collections.abc import Callable
from typing import Any

from fedcore.types import core, nests, tensors
from fedcore.types.core import FederatedType, StructType, TensorType, Type


def tensorflow_to_type(obj: Any) -> Any:
    """The type of a nest of TensorFlow specs or dtypes, such as a dataset's `element_spec`."""
    return core.to_type(obj)


def structure_from_tensor_type_tree(fn: Callable[[TensorType], Any], type_spec: Any) -> Any:
    """`fn` of each tensor type, in the containers of `type_spec`."""
    kind = core.to_type(type_spec)
    if isinstance(kind, StructType):
        children = [structure_from_tensor_type_tree(fn, child) for child in kind]
        return nests.result_builder(kind)(children)
    if not isinstance(kind, TensorType):
        raise ValueError(f"type_spec: expected structs and tensors alone, found {kind}.")
    return fn(kind)


def type_to_tf_tensor_specs(type_spec: Any) -> Any:
    """The nest of TensorFlow specs that describes values of `type_spec`."""
    import tensorflow as tf

    kind: Any = core.to_type(type_spec)
    if isinstance(kind, TensorType):
        return tf.TensorSpec(kind.shape, tf.string if kind.dtype == tensors.STRING else kind.dtype)
    if not isinstance(kind, StructType):
        raise ValueError(f"type_spec: expected structs and tensors alone, found {kind}.")
    specs = [type_to_tf_tensor_specs(child) for child in kind]
    if kind.python_container is tf.RaggedTensor:
        values, splits = specs
        shape = tf.TensorShape([None] * len(splits)).concatenate(values.shape)
        return tf.RaggedTensorSpec(shape, values.dtype, len(splits), splits[0].dtype)
    if kind.python_container is tf.SparseTensor:
        rank = specs[2].shape[0]
        return tf.SparseTensorSpec(None if rank is None else [None] * rank, specs[1].dtype)
    return nests.result_builder(kind)(specs)


def type_to_py_container(value: Any, type_spec: Any) -> Any:
    """`value` with its structs moved into the containers of `type_spec`."""
    kind = core.to_type(type_spec)
    if isinstance(kind, FederatedType):
        if kind.all_equal:
            return type_to_py_container(value, kind.member)
        return [type_to_py_container(member, kind.member) for member in value]
    if not isinstance(kind, StructType):
        return value
    items: Any = nests.split(value, kind, nests.Where("value"))
    children: list[Type] = list(kind)
    return nests.result_builder(kind)(list(map(type_to_py_container, items, children)))
