"""Sums the clients' unfinalized metrics, and finalizes the sums at the server."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcore.aggregators import UnweightedAggregationFactory, nested
from fedcore.aggregators.means import sum_or_default
from fedcore.arrays import xp
from fedcore.arrays.typing import Metrics, Tensor
from fedcore.ir.secure import overflow_message
from fedcore.learning import frameworks
from fedcore.learning.metrics.signatures import Finalizers
from fedcore.learning.metrics.undefined import Counted, is_counted, without_examples_nan
from fedcore.learning.metrics.usual import FormulaFinalizer
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation, PolymorphicComputation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.values import Value
from fedcore.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    Type,
    containers,
    nests,
    structure_from_tensor_type_tree,
    tensors,
)
from fedcore.types.arrays import Array
from fedcore.types.core import member_of
from fedcore.types.nests import Where


def by_name(value: object) -> dict[Any, Metrics]:
    """The fields of a container whose fields all have names; none for anything else."""
    names, items = containers.fields(value) or ((), ())
    return {} if None in names else dict(zip(names, items, strict=True))


def check_finalizers(finalizers: Finalizers) -> None:
    names, functions = containers.fields(finalizers) or ((), [finalizers])
    if not callable(finalizers) and (None in names or not all(map(callable, functions))):
        expected = "a function, or a mapping from names to functions"
        raise Where("metric_finalizers").mismatch(expected, repr(finalizers))


def finalizer(finalizers: Finalizers, kind: Type) -> Computation:
    functions = {} if callable(finalizers) else by_name(finalizers)
    are_formulas = {isinstance(f, FormulaFinalizer) for f in functions.values()} == {True}
    framework = frameworks.EAGER if are_formulas else frameworks.without_model()

    def run(function: Callable[[Metrics], Metrics], totals: Metrics) -> Metrics:
        # TensorFlow code gets no AutoGraph here, as in TFF.
        is_plain = framework is frameworks.EAGER and not isinstance(function, FormulaFinalizer)
        return (frameworks.on_arrays(function) if is_plain else function)(totals)

    def finalize_metrics(totals: Metrics) -> Metrics:
        totals = totals.metrics if is_counted(kind) else totals
        if callable(finalizers):
            return run(finalizers, totals)
        values = by_name(totals)
        if functions.keys() != values.keys():
            raise ValueError(
                f"metric_finalizers: expected one for each of the metrics {kind}, "
                f"found {list(functions)}."
            )
        return collections.OrderedDict(
            (name, run(f, values[name])) for name, f in functions.items()
        )

    return without_examples_nan(framework.server_computation(finalize_metrics, kind), framework)


def uncounted(metrics: Value) -> Value:
    """The clients' metrics as their model gave them, which is what a user's aggregator expects."""
    return metrics.metrics if is_counted(member_of(metrics.type_signature)) else metrics


def sum_then_finalize(
    metric_finalizers: Finalizers, local_unfinalized_metrics_type: Type | None = None
) -> PolymorphicComputation:
    """A computation from the clients' unfinalized metrics to finalized ones at the server.

    `metric_finalizers` maps each metric's name to its finalizer, or is one function for them all.
    The metrics' type is taken from the call.
    """
    check_finalizers(metric_finalizers)

    @federated_computation
    def aggregate_metrics(unfinalized_metrics: Value) -> Value:
        totals = intrinsics.federated_sum(unfinalized_metrics)
        finalize = finalizer(metric_finalizers, member_of(totals.type_signature))
        return intrinsics.federated_map(finalize, totals)

    return aggregate_metrics


class SumThenFinalizeFactory(UnweightedAggregationFactory):
    """Aggregates metrics to a pair: this round's, and those of all rounds so far."""

    def __init__(
        self,
        metric_finalizers: Finalizers,
        initial_unfinalized_metrics: Metrics = None,
        inner_summation_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        check_finalizers(metric_finalizers)
        self._finalizers = metric_finalizers
        self._first_totals = initial_unfinalized_metrics
        self._inner = sum_or_default(inner_summation_factory, "inner_summation_factory")

    def create(self, local_unfinalized_metrics_type: Type) -> AggregationProcess:
        given: Any = local_unfinalized_metrics_type
        # The state has no room for a count, so both results go by that of this round.
        kind = given.metrics if is_counted(given) else given
        inner = self._inner.create(kind)
        finalize = finalizer(self._finalizers, given)

        @formula
        def first_totals() -> Metrics:
            if self._first_totals is not None:
                return self._first_totals
            return structure_from_tensor_type_tree(lambda t: xp.zeros(t.shape, t.dtype), kind)

        @formula(kind, kind)
        def add(totals: Metrics, current: Metrics) -> Metrics:
            pairs = (nested.flatten(value, kind) for value in (totals, current))
            names = (containers.path_text(path) for path, _ in nests.leaves(kind, ("metrics",)))
            return nested.pack(kind, map(_add, *pairs, names))

        @federated_computation
        def initialize() -> Value:
            totals = intrinsics.federated_eval(first_totals, SERVER)
            return intrinsics.federated_zip((inner.initialize(), totals))

        @federated_computation(initialize.type_signature.result, FederatedType(given, CLIENTS))
        def aggregate_metrics(state: Value, unfinalized_metrics: Value) -> MeasuredProcessOutput:
            summed = inner.next(state[0], uncounted(unfinalized_metrics))
            totals = intrinsics.federated_map(add, (state[1], summed.result))
            both = [summed.result, totals]
            if is_counted(given):
                examples = intrinsics.federated_sum(unfinalized_metrics.examples)
                both = [intrinsics.federated_zip(Counted(x, examples)) for x in both]
            results = tuple(intrinsics.federated_map(finalize, x) for x in both)
            return MeasuredProcessOutput(
                intrinsics.federated_zip((summed.state, totals)),
                intrinsics.federated_zip(results),
                summed.measurements,
            )

        return AggregationProcess(initialize, aggregate_metrics)


def _add(first: Tensor, second: Tensor, name: str) -> Tensor:
    """`first + second`, which raises an OverflowError where an integer would wrap."""

    def exactly(a: Array, b: Array) -> Array:
        total = a + b
        if np.any((total < a) != (b < 0)):
            raise OverflowError(overflow_message("SumThenFinalizeFactory", name, a.dtype))
        return total

    is_integer = tensors.is_integer(xp.dtype(first))
    return frameworks.on_arrays(exactly)(first, second) if is_integer else first + second
