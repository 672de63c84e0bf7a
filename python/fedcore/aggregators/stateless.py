"""Aggregations that keep and measure nothing."""

from collections.abc import Callable

from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_value
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SERVER, Type


def nothing() -> Value:
    """The state or the measurements of a process that has none."""
    return federated_value((), SERVER)


def process(value_type: Type, aggregate: Callable[[Value], Value]) -> AggregationProcess:
    """The process that gives `aggregate(value)`, and keeps and measures nothing."""
    initialize = federated_computation(nothing)

    @federated_computation(initialize.type_signature.result, at_clients(value_type))
    def next_fn(state: Value, value: Value) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, aggregate(value), nothing())

    return AggregationProcess(initialize, next_fn)
