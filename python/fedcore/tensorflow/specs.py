"""How the leaves of types travel through TensorFlow: a sequence is one variant tensor."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.tensorflow import private
from fedcore.types import SequenceType, TensorType, Type, nests, tensors, type_to_tf_tensor_specs
from fedcore.types.arrays import Array

VARIANT = tf.TensorSpec([], tf.variant)
INT64 = tf.TensorSpec([], tf.int64)


@functools.cache
def tf_dtype(dtype: tensors.DType) -> Any:
    return tf.string if dtype == tensors.STRING else tf.as_dtype(dtype)


def leaf_spec(leaf: Type) -> Any:
    if isinstance(leaf, TensorType):
        return tf.TensorSpec(leaf.shape, tf_dtype(leaf.dtype))
    return VARIANT


def leaf_specs(leaves: Iterable[Type]) -> list[Any]:
    return [leaf_spec(leaf) for leaf in leaves]


def to_tensor(array: Array) -> Any:
    dtype = tf.string if array.dtype == object else tf_dtype(array.dtype)
    return private.eager_tensor(array, dtype)


def to_array(tensor: Any) -> Array:
    """An eager tensor's memory, uncopied. It must not be written to."""
    value = private.array_view(tensor)
    return np.asarray(value, object if isinstance(value, bytes) else None)


def to_dataset(variant: Any, kind: SequenceType) -> Any:
    return tf.data.experimental.from_variant(variant, type_to_tf_tensor_specs(kind.element))


def to_variant(dataset: Any) -> Any:
    return tf.data.experimental.to_variant(dataset)


@functools.lru_cache(maxsize=1024)
def component_order(kind: SequenceType) -> tuple[int, ...]:
    """For each tensor of an element in a dataset's order, its place among the type's leaves.

    The two orders differ because tf.data sorts the keys of mappings.
    """

    def numbered(inner: Any, counter: Any) -> Any:
        if isinstance(inner, TensorType):
            return next(counter)
        children = [numbered(child, counter) for child in inner]
        if is_composite(inner):
            return children
        return nests.result_builder(inner)(children)

    count = len(nests.leaf_types(kind.element))
    return tuple(tf.nest.flatten(numbered(kind.element, iter(range(count)))))


def is_composite(kind: Type) -> bool:
    return getattr(kind, "python_container", None) in (tf.RaggedTensor, tf.SparseTensor)


def component_types(kind: SequenceType) -> list[TensorType]:
    """The tensors of an element, in a dataset's order."""
    leaves = nests.leaf_types(kind.element)
    return [leaves[index] for index in component_order(kind)]


def same_layout(a: SequenceType, b: SequenceType) -> bool:
    """Whether a dataset of one type can be read as a dataset of the other, leaf for leaf."""
    return component_order(a) == component_order(b)
