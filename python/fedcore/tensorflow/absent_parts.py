"""A type has an empty struct where a dataset's element has None, as for an optional input."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.typing import Dataset
from fedcore.types import SequenceType, StructType, contains


def is_none(spec: object) -> bool:
    return spec is None or isinstance(spec, type(tf.type_spec_from_value(None)))


def emptied(spec: object) -> Any:
    """A nest of specs, with `()` in place of each None."""
    return tf.nest.map_structure(lambda leaf: () if is_none(leaf) else leaf, spec)


def without_nones(members: Sequence[Any], kind: SequenceType) -> Sequence[Any]:
    """The clients' datasets, with elements that hold nothing but tensors."""
    if not contains(kind.element, lambda part: isinstance(part, StructType) and not len(part)):
        return members
    return [_relabelled(x) if isinstance(x, tf.data.Dataset) else x for x in members]


def _relabelled(dataset: Dataset) -> Dataset:
    if not any(map(is_none, tf.nest.flatten(dataset.element_spec))):
        return dataset
    # None has no tensor, so the dataset's own data stays as it is.
    variant = tf.data.experimental.to_variant(dataset)
    return tf.data.experimental.from_variant(variant, emptied(dataset.element_spec))
