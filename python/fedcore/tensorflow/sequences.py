"""Moves datasets between sequence types, whose elements may order their tensors differently."""

from typing import Any

import tensorflow as tf

from fedcore.tensorflow import specs
from fedcore.types import SequenceType, StructType, nests
from fedcore.types.nests import Where


def conform_dataset(dataset: Any, kind: SequenceType, where: Where) -> Any:
    """`dataset`, checked against `kind`, with the tensors of its elements in that type's order."""
    if not isinstance(dataset, tf.data.Dataset):
        raise where.mismatch(kind, f"a value of type {type(dataset).__name__}")
    given = SequenceType(dataset.element_spec)
    if given == kind:
        return dataset
    order = leaf_order(given, kind, where)
    if tuple(order[index] for index in specs.component_order(kind)) == specs.component_order(given):
        return dataset
    return map_elements(dataset, given, kind, lambda *tensors: [tensors[i] for i in order])


def leaf_order(given: SequenceType, kind: SequenceType, where: Where) -> list[int]:
    """For each leaf of an element of `kind`, the position of the leaf of `given` that fills it."""
    leaves = nests.leaf_types(given.element)
    positions = nests.skeleton(given.element, iter(range(len(leaves))))
    if isinstance(kind.element, StructType) != isinstance(given.element, StructType):
        raise where.mismatch(kind, given)
    order = []
    for position, leaf, place in nests.flatten(positions, kind.element, where):
        if not isinstance(position, int):
            raise where.mismatch(kind, given)
        if not leaf.is_assignable_from(leaves[position]):
            raise place.mismatch(leaf, leaves[position], f"The dataset is a {given}.")
        order.append(position)
    return order


def map_elements(dataset: Any, given: SequenceType, wanted: SequenceType, function: Any) -> Any:
    """`dataset.map` for a function from an element's leaves to a new element's leaves."""

    def convert(*element: Any) -> Any:
        leaves = function(*element_leaves(element, given))
        return nests.pack_result(wanted.element, iter(leaves))

    return dataset.map(tf.autograph.experimental.do_not_convert(convert))


def element_leaves(element: Any, kind: SequenceType) -> list[Any]:
    """The leaves of a dataset's element, in the order of the fields of its type."""
    components = tf.nest.flatten(element, expand_composites=True)
    by_position = dict(zip(specs.component_order(kind), components, strict=True))
    return [by_position[index] for index in range(len(components))]
