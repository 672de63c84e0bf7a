"""The TensorFlow that intrinsics are made of. Each body maps leaves to a list of leaves."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedcore.tensorflow import sequences, specs
from fedcore.types import SequenceType, TensorType, nests

Body: TypeAlias = Callable[..., list[Any]]
# A user's function of an element's leaves, followed by the values that it closes over.
Inner: TypeAlias = Callable[[Sequence[Any]], list[Any]]


def weighted_types(kinds: Sequence[TensorType]) -> list[TensorType]:
    """The results of `weigh`. Half-precision products would overflow at ordinary weights."""
    wide = (TensorType(np.float32, k.shape) if k.dtype.itemsize < 4 else k for k in kinds)
    return [*wide, TensorType(np.float64)]


def weigh(*leaves: Any) -> list[Any]:
    *values, weight = leaves
    values = [tf.cast(value, tf.float32) if value.dtype.size < 4 else value for value in values]
    return [
        *(value * tf.cast(weight, value.dtype) for value in values),
        tf.cast(weight, tf.float64),
    ]


def divide(results: Sequence[TensorType]) -> Body:
    def body(*totals: Any) -> list[Any]:
        return [
            tf.cast(total / tf.cast(totals[-1], total.dtype), specs.tf_dtype(kind.dtype))
            for total, kind in zip(totals[:-1], results, strict=True)
        ]

    return body


def narrow(kinds: Sequence[Any]) -> Body:
    shapes = [spec.shape for spec in specs.leaf_specs(kinds)]
    return lambda *leaves: list(map(tf.ensure_shape, leaves, shapes))


def map_sequence(given: SequenceType, wanted: SequenceType, function: Inner) -> Body:
    def body(variant: Any, *captured: Any) -> list[Any]:
        dataset = specs.to_dataset(variant, given)
        mapped = sequences.map_elements(
            dataset, given, wanted, lambda *element: function([*element, *captured])
        )
        return [specs.to_variant(mapped)]

    return body


def select(wanted: SequenceType, function: Inner) -> Body:
    lookup = map_sequence(SequenceType(np.int32), wanted, function)

    def body(keys: Any, *captured: Any) -> list[Any]:
        return lookup(specs.to_variant(tf.data.Dataset.from_tensor_slices(keys)), *captured)

    return body


def reduce_sequence(given: SequenceType, state_size: int, function: Inner) -> Body:
    def body(variant: Any, *rest: Any) -> list[Any]:
        zero, captured = rest[:state_size], rest[state_size:]

        @tf.autograph.experimental.do_not_convert
        def step(state: Any, element: Any) -> Any:
            return tuple(function([*state, *sequences.element_leaves(element, given), *captured]))

        return list(specs.to_dataset(variant, given).reduce(zero, step))

    return body


def sum_sequence(given: SequenceType) -> Body:
    leaves = specs.leaf_specs(nests.leaf_types(given.element))
    size = len(leaves)
    fold = reduce_sequence(given, size, lambda both: list(map(tf.add, both[:size], both[size:])))
    return lambda variant: fold(variant, *(tf.zeros(leaf.shape, leaf.dtype) for leaf in leaves))
