"""Joins all of a value's tensors into one vector, in front of another aggregation."""

import itertools
import math
from collections.abc import Callable

from fedcore.aggregators import nested, value_types, wrapping
from fedcore.aggregators.wrapping import Factory
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.values import Value
from fedcore.types import Type, nests


def concat_factory(inner_agg_factory: Factory) -> Factory:
    """Aggregates a structure of tensors of one dtype as one vector, and splits the result again.

    Args:
        inner_agg_factory: Aggregates the vector, in which a mapping's tensors are sorted by key.

    Returns:
        A factory with the inner one's state and measurements, which is weighted if that one is.
    """
    return wrapping.around(inner_agg_factory, _Concatenation())


class _Concatenation:
    def create(
        self, create_inner: Callable[..., AggregationProcess], value_type: Type, *weight_type: Type
    ) -> AggregationProcess:
        kind = value_types.reals_of_known_shape(value_type)
        value_types.only_dtype(kind)
        order = nested.sorted_order(kind)
        shapes = [leaf.shape for leaf in nests.leaf_types(kind)]

        @formula(kind)
        def concatenate(value: Nest) -> Tensor:
            flat = nested.flatten(value, kind)
            return xp.concat([xp.reshape(flat[index], [-1]) for index in order], axis=0)

        @formula
        def split(vector: Tensor) -> Nest:
            ends = itertools.accumulate((math.prod(shapes[index]) for index in order), initial=0)
            pieces = {
                i: vector[a:b] for i, (a, b) in zip(order, itertools.pairwise(ends), strict=True)
            }
            return nested.pack(kind, (xp.reshape(pieces[i], s) for i, s in enumerate(shapes)))

        inner = create_inner(concatenate.type_signature.result, *weight_type)

        def one_round(state: Value, value: Value, *weight: Value) -> MeasuredProcessOutput:
            output = inner.next(state, federated_map(concatenate, value), *weight)
            result = federated_map(split, output.result)
            return MeasuredProcessOutput(output.state, result, output.measurements)

        return wrapping.process(inner.initialize, one_round, kind, *weight_type)
