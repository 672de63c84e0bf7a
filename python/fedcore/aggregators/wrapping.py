"""Factories that work around another, and are weighted if that one is."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from fedcore import checks
from fedcore.aggregators.factory import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import Type

Factory = TypeVar("Factory", bound=AggregationFactory)


class Wrapper(Protocol):
    def create(
        self, create_inner: Callable[..., AggregationProcess], value_type: Type, *weight_type: Type
    ) -> AggregationProcess:
        """The process. `create_inner` is the inner factory's `create`."""


def around(inner: Factory, wrapper: Wrapper) -> Factory:
    checks.instance(inner, AggregationFactory, "inner_agg_factory")
    if isinstance(inner, WeightedAggregationFactory):
        return cast(Factory, _Weighted(inner, wrapper))
    return cast(Factory, _Unweighted(inner, wrapper))


def process(
    initialize: Computation,
    one_round: Callable[..., MeasuredProcessOutput],
    value_type: Type,
    *weight_type: Type,
) -> AggregationProcess:
    """The process of `one_round(state, value, *weight)`."""

    def weighted(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        return one_round(state, value, weight)

    def unweighted(state: Value, value: Value) -> MeasuredProcessOutput:
        return one_round(state, value)

    types = (initialize.type_signature.result, *map(at_clients, (value_type, *weight_type)))
    next_fn = federated_computation(weighted if weight_type else unweighted, *types)
    return AggregationProcess(initialize, next_fn)


@dataclasses.dataclass(frozen=True)
class _Unweighted(UnweightedAggregationFactory):
    _inner: UnweightedAggregationFactory
    _wrapper: Wrapper

    def create(self, value_type: Type) -> AggregationProcess:
        return self._wrapper.create(self._inner.create, value_type)


@dataclasses.dataclass(frozen=True)
class _Weighted(WeightedAggregationFactory):
    _inner: WeightedAggregationFactory
    _wrapper: Wrapper

    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        return self._wrapper.create(self._inner.create, value_type, weight_type)
