"""Moves datasets between sequence types, whose elements may order their tensors differently."""

from typing import Any

import tensorflow as tf

from fedcore.runtime.values import layouts
from fedcore.runtime.values.layouts import leaf_order
from fedcore.tensorflow.typing import Dataset, Tensor
from fedcore.types import SequenceType, nests
from fedcore.types.nests import Where


def conform_dataset(dataset: Dataset, kind: SequenceType, where: Where) -> Dataset:
    """`dataset`, checked against `kind`, with the tensors of its elements in that type's order."""
    if not isinstance(dataset, tf.data.Dataset):
        raise where.mismatch(kind, f"a value of type {type(dataset).__name__}")
    given = SequenceType(dataset.element_spec)
    if given == kind:
        return dataset
    if layouts.component_sources(given, kind, where) is None:
        return dataset
    order = leaf_order(given, kind, where)
    return map_elements(dataset, given, kind, lambda *tensors: [tensors[i] for i in order])


def map_elements(
    dataset: Dataset, given: SequenceType, wanted: SequenceType, function: Any
) -> Dataset:
    """`dataset.map` for a function from an element's leaves to a new element's leaves."""

    def convert(*element: Tensor) -> Any:
        leaves = function(*element_leaves(element, given))
        return nests.pack_result(wanted.element, iter(leaves))

    return dataset.map(tf.autograph.experimental.do_not_convert(convert))


def element_leaves(element: object, kind: SequenceType) -> list[Tensor]:
    """The leaves of a dataset's element, in the order of the fields of its type."""
    components = tf.nest.flatten(element, expand_composites=True)
    by_position = dict(zip(layouts.component_order(kind), components, strict=True))
    return [by_position[index] for index in range(len(components))]
