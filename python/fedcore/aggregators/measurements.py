"""Adds measurements of your own to another aggregation's."""

import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from fedcore import checks
from fedcore.aggregators import wrapping
from fedcore.aggregators.factory import AggregationFactory, WeightedAggregationFactory
from fedcore.aggregators.wrapping import Factory
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.intrinsics import federated_zip
from fedcore.tracing.operands import Operands
from fedcore.tracing.values import Value
from fedcore.types import SERVER, StructType, Type, nests
from fedcore.types.core import member_of


def add_measurements(
    inner_agg_factory: Factory,
    *,
    client_measurement_fn: Callable[..., object] | None = None,
    server_measurement_fn: Callable[..., object] | None = None,
) -> Factory:
    """The same aggregation, with more measurements.

    Both functions are traced as part of a federated computation, and give a mapping from names to
    values at the server. A name that is already among the measurements gets the new value.

    Args:
        inner_agg_factory: The aggregation to measure.
        client_measurement_fn: Takes the value at the clients, and the weight if there is one.
        server_measurement_fn: Takes the result at the server.

    Returns:
        A factory with the inner one's state and result, which is weighted if that one is.
    """
    checks.instance(inner_agg_factory, AggregationFactory, "inner_agg_factory")
    if client_measurement_fn is None and server_measurement_fn is None:
        subject = "client_measurement_fn and server_measurement_fn"
        raise checks.invalid(subject, "at least one function", "none")
    is_weighted = isinstance(inner_agg_factory, WeightedAggregationFactory)
    at_clients = ("value", "weight") if is_weighted else ("value",)
    _check_takes(client_measurement_fn, "client_measurement_fn", at_clients)
    _check_takes(server_measurement_fn, "server_measurement_fn", ("result",))
    measuring = _Measuring(client_measurement_fn, server_measurement_fn)
    return wrapping.around(inner_agg_factory, measuring)


def _check_takes(fn: Callable[..., object] | None, argument: str, names: tuple[str, ...]) -> None:
    if fn is None:
        return
    checks.function(fn, argument)
    signature = inspect.signature(fn)
    try:
        signature.bind(*names)
    except TypeError:
        expected = f"a function of ({', '.join(names)})"
        raise checks.invalid(argument, expected, f"one of {signature}") from None


@dataclasses.dataclass(frozen=True)
class _Measuring:
    of_clients: Callable[..., Any] | None
    of_result: Callable[..., Any] | None

    def create(
        self, create_inner: Callable[..., AggregationProcess], value_type: Type, *weight_type: Type
    ) -> AggregationProcess:
        inner = create_inner(value_type, *weight_type)

        def one_round(state: Value, value: Value, *weight: Value) -> MeasuredProcessOutput:
            output = inner.next(state, value, *weight)
            measured = output.measurements
            if self.of_clients is not None:
                added = self.of_clients(value, *weight)
                measured = _merge_measurements(measured, added, "client_measurement_fn")
            if self.of_result is not None:
                added = self.of_result(output.result)
                measured = _merge_measurements(measured, added, "server_measurement_fn")
            return MeasuredProcessOutput(output.state, output.result, measured)

        return wrapping.process(inner.initialize, one_round, value_type, *weight_type)


def _merge_measurements(measured: Value, added: object, source: str) -> Value:
    if isinstance(added, dict) and not added:
        return measured
    new = Value(Operands("add_measurements").placed(added, f"{source}, result", SERVER))
    known = member_of(measured.type_signature)
    if isinstance(known, StructType) and not len(known):
        return new
    earlier = _by_name(measured, "inner_agg_factory, measurements")
    return federated_zip(OrderedDict(earlier | _by_name(new, f"{source}, result")))


def _by_name(value: Value, subject: str) -> dict[str | None, Value]:
    kind = member_of(value.type_signature)
    if not isinstance(kind, StructType) or None in nests.names_of(kind):
        raise checks.mismatch(subject, "measurements with names", kind)
    return dict(zip(nests.names_of(kind), value, strict=True))
