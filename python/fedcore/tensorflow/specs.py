"""How the leaves of types travel through TensorFlow: a sequence is one variant tensor."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import _providers
from fedcore.runtime.language import Buffer
from fedcore.runtime.values import frozen
from fedcore.runtime.values.columns import Column
from fedcore.tensorflow.internals.tensors import array_view, tensor_view
from fedcore.tensorflow.typing import Dataset, Spec, Tensor
from fedcore.types import SequenceType, TensorType, Type, tensors, type_to_tf_tensor_specs
from fedcore.types.arrays import Array

VARIANT = tf.TensorSpec([], tf.variant)
INT64 = tf.TensorSpec([], tf.int64)


@functools.cache
def tf_dtype(dtype: tensors.DType) -> Any:
    return tf.string if dtype == tensors.STRING else tf.as_dtype(dtype)


def leaf_spec(leaf: Type) -> Spec:
    if isinstance(leaf, TensorType):
        return tf.TensorSpec(leaf.shape, tf_dtype(leaf.dtype))
    return VARIANT


def leaf_specs(leaves: Iterable[Type]) -> list[Spec]:
    return [leaf_spec(leaf) for leaf in leaves]


def to_tensor(array: Array) -> Tensor:
    return lent(array.copy())


def lent(array: Array) -> Tensor:
    """As `to_tensor`, for an array that never changes, and so need not be copied."""
    return tensor_view(array, tf.string if array.dtype == object else tf_dtype(array.dtype))


def held(value: Buffer) -> Tensor:
    """Any language's buffer as an eager tensor."""
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, Column):
        return _providers.datasets().buffer_of(value)
    return lent(value) if frozen.is_frozen(value) else to_tensor(np.asarray(value))


def to_array(tensor: Tensor) -> Array:
    """An eager tensor's memory, uncopied. It must not be written to."""
    value = array_view(tensor)
    return np.asarray(value, object if isinstance(value, bytes) else None)


def to_dataset(variant: Tensor, kind: SequenceType) -> Dataset:
    return tf.data.experimental.from_variant(variant, type_to_tf_tensor_specs(kind.element))


def to_variant(dataset: Dataset) -> Tensor:
    return tf.data.experimental.to_variant(dataset)
