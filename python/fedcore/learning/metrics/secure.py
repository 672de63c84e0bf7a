"""Sums the clients' unfinalized metrics with secure sums, which fedcore only simulates."""

import math
import numbers
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

from fedcore import aggregators, checks
from fedcore.aggregators import nested, value_types
from fedcore.aggregators.protocol import Protocol
from fedcore.aggregators.secure import UnclippedSumFactory
from fedcore.arrays.typing import Metrics, Nest, Tensor
from fedcore.learning.metrics.aggregation import by_name, check_finalizers, finalizer
from fedcore.learning.metrics.signatures import Finalizers
from fedcore.runtime.formulas import formula
from fedcore.templates import (
    AggregationProcess,
    EstimationProcess,
    MeasuredProcessOutput,
    concatenate_measured_processes,
)
from fedcore.tracing.computation import PolymorphicComputation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_zip
from fedcore.tracing.operands import Operands, at_clients
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, StructType, TensorType, Type, containers, nests, tensors, to_type
from fedcore.types.core import member_of
from fedcore.types.nests import Where

_Item = TypeVar("_Item")

_Range: TypeAlias = tuple[float, float]
_LOWER, _UPPER = 0, 2**20 - 1
_RANGES, _TYPE = "metric_value_ranges", "local_unfinalized_metrics_type"


def secure_sum_then_finalize(
    metric_finalizers: Finalizers,
    local_unfinalized_metrics_type: Type | None = None,
    metric_value_ranges: Mapping[str, object] | None = None,
) -> PolymorphicComputation:
    """As `sum_then_finalize`, with secure sums. fedcore simulates them, and gives no privacy.

    A NaN, or a float of `2**64` or more, is an error that names the metric. To clip and round a
    tensor as a deployment would, give it a range: `metric_value_ranges={"loss": [(-10.0, 10.0),
    None]}`, in the structure of the unfinalized metrics, bound with `functools.partial`. For
    `build_fed_eval`, use `SumThenFinalizeFactory(finalizers,
    inner_summation_factory=SecureSumFactory())`.

    Args:
        metric_finalizers: Each metric's finalizer by name, or one function for them all.
        local_unfinalized_metrics_type: Not needed: the type is taken from the call.
        metric_value_ranges: A `(lower, upper)` for some of the unfinalized tensors, in the metrics'
            structure. A client's tensors are clipped to it. The others are not clipped.

    Returns:
        A computation that gives the finalized metrics and `secure_sum_measurements`, which counts
        the clients outside each range. Tensors without one are counted against `(0, 2**20 - 1)`.
    """
    check_finalizers(metric_finalizers)
    _check_ranges(metric_value_ranges)

    @federated_computation
    def aggregate_metrics(unfinalized_metrics: Value) -> Value:
        call = Operands("secure_sum_then_finalize")
        metrics = Value(call.placed(unfinalized_metrics, "unfinalized_metrics", CLIENTS))
        kind = member_of(metrics.type_signature)
        process = _grouped_sum(kind, metric_value_ranges, learns_floats=False)
        output = process.next(process.initialize(), metrics)
        finalize = finalizer(metric_finalizers, kind)

        @formula
        def report(finalized: Metrics, measurements: Metrics) -> OrderedDict[str, Metrics]:
            return OrderedDict(secure_sum_measurements=measurements, **by_name(finalized))

        return federated_map(report, (federated_map(finalize, output.result), output.measurements))

    return aggregate_metrics


class SecureSumFactory(aggregators.UnweightedAggregationFactory):
    """Secure sums of unfinalized metrics, as the inner factory of a `SumThenFinalizeFactory`.

    Tensors of one range and dtype share a sum, whose state and measurements are under the key
    `lower/upper/dtype`.

    Args:
        metric_value_ranges: A `(lower, upper)` for some of the tensors, in the metrics' structure.
            Only these are clipped. The measurements hold other integers against `(0, 2**20 - 1)`,
            and other floats against a magnitude that follows twice the clients' 95th percentile.
        min_clients: With fewer survivors nothing is released, and the round is skipped.
    """

    def __init__(
        self,
        metric_value_ranges: Mapping[str, object] | None = None,
        *,
        min_clients: int | None = None,
    ) -> None:
        self._protocol = Protocol(min_clients)
        _check_ranges(metric_value_ranges)
        self._ranges = metric_value_ranges

    def create(self, local_unfinalized_metrics_type: Type) -> AggregationProcess:
        return self._protocol.create(
            lambda kind: _grouped_sum(kind, self._ranges, learns_floats=True),
            local_unfinalized_metrics_type,
        )


def create_default_secure_sum_quantization_ranges(
    local_unfinalized_metrics_type: Type,
    lower_bound: float = _LOWER,
    upper_bound: float = _UPPER,
    use_auto_tuned_bounds_for_float_values: bool | None = True,
) -> Nest:
    """The metrics' structure, with `(lower, upper)` in each tensor's kind of number.

    With auto-tuned bounds, a float tensor gets `(None, process)`, where the process learns a bound.
    """
    kind = _numbers(local_unfinalized_metrics_type)
    lower = checks.number(lower_bound, "lower_bound", math.isfinite, "a finite number")
    expected = "a finite number above lower_bound"
    upper = checks.number(upper_bound, "upper_bound", lambda x: lower < x < math.inf, expected)
    learned = _learned_bound() if use_auto_tuned_bounds_for_float_values else None

    def of_leaf(leaf: TensorType) -> tuple[float | None, float | EstimationProcess]:
        if not tensors.is_integer(leaf.dtype):
            return (None, learned) if learned else (lower, upper)
        if math.ceil(lower) >= math.floor(upper):
            subject = "lower_bound and upper_bound"
            raise checks.invalid(subject, "a range that holds two integers", (lower, upper))
        return math.ceil(lower_bound), math.floor(upper_bound)

    return nests.pack_result(kind, map(of_leaf, nests.leaf_types(kind)))


def _learned_bound() -> EstimationProcess:
    quantile = aggregators.PrivateQuantileEstimationProcess.no_noise
    return quantile(50.0, 0.95, 1.0, multiplier=2.0, secure_estimation=True)


def _check_ranges(ranges: Mapping[str, object] | None) -> None:
    if ranges is not None:
        checks.instance(ranges, Mapping, _RANGES)


def _numbers(spec: Type) -> Type:
    return value_types.tensors_of(spec, value_types.is_real, "integer or floating-point", _TYPE)


def _metrics_type(spec: Type) -> StructType:
    kind = _numbers(spec)
    if not isinstance(kind, StructType) or not nests.leaf_types(kind):
        raise checks.mismatch(_TYPE, "a structure of one or more tensors", kind)
    return kind


def _given_ranges(given: object, kind: Type, where: Where) -> list[_Range | None]:
    """The user's range for each tensor of `kind`, or None."""
    if given is None:
        return [None] * len(nests.leaf_types(kind))
    if isinstance(kind, TensorType):
        return [_checked_range(given, kind, where)]
    assert isinstance(kind, StructType)
    fields = nests.keyed(kind)
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in dict(fields)]:
            raise checks.invalid(where, f"names among {list(dict(fields))}", repr(unknown[0]))
        given = [given.get(key) for key, _ in fields]
    elif not isinstance(given, list | tuple) or len(given) != len(fields):
        raise where.mismatch(f"a range or None for each field of {kind}", checks.brief(given))
    pairs = zip(given, fields, strict=True)
    return [x for item, (key, child) in pairs for x in _given_ranges(item, child, where.field(key))]


def _checked_range(given: object, leaf: TensorType, where: Where) -> _Range:
    is_integer = tensors.is_integer(leaf.dtype)
    if not (
        isinstance(given, tuple)
        and len(given) == 2
        and all(isinstance(x, numbers.Real) for x in given)
        and all(isinstance(x, numbers.Integral) == is_integer for x in given)
    ):
        expected = f"a tuple of two {'integers' if is_integer else 'floats'}"
        raise checks.mismatch(where, expected, checks.brief(given))
    if not -math.inf < given[0] < given[1] < math.inf:
        raise checks.invalid(where, "finite bounds, the lower first", given)
    return given


def _grouped_sum(
    spec: Type, ranges: Mapping[str, object] | None, learns_floats: bool
) -> AggregationProcess:
    kind = _metrics_type(spec)
    leaves, given = nests.leaf_types(kind), _given_ranges(ranges, kind, Where(_RANGES))
    of_floats = None if learns_floats else (float(_LOWER), float(_UPPER))
    groups: dict[str, list[int]] = {}
    bounds: dict[str, _Range | None] = {}
    for index in nested.sorted_order(kind):
        dtype = leaves[index].dtype
        found = given[index] or ((_LOWER, _UPPER) if tensors.is_integer(dtype) else of_floats)
        key = "{}/{}/{}".format(*found or (None, "default_estimation_process"), dtype)
        groups.setdefault(key, []).append(index)
        bounds[key] = found
    # A group's fields are named by their paths, so that an error names the metric.
    names = [containers.path_text(path) for path, _ in nests.leaves(kind)]
    if len(set(names)) < len(names):
        names = [f"{name} ({index})" for index, name in enumerate(names)]

    def grouped(flat: Sequence[_Item]) -> OrderedDict[str, OrderedDict[str, _Item]]:
        return OrderedDict(
            (key, OrderedDict((names[i], flat[i]) for i in group)) for key, group in groups.items()
        )

    sums = {
        key: _secure_sum(bounds[key], [given[i] for i in groups[key]]).create(to_type(fields))
        for key, fields in grouped(leaves).items()
    }

    @formula(kind)
    def group_metrics(metrics: Metrics) -> Mapping[str, Mapping[str, Tensor]]:
        return grouped(nested.flatten(metrics, kind))

    @formula
    def ungroup_metrics(totals: Mapping[str, Mapping[str, Tensor]]) -> Metrics:
        flat = {i: totals[key][names[i]] for key, group in groups.items() for i in group}
        return nested.pack(kind, (flat[index] for index in range(len(flat))))

    joint = concatenate_measured_processes(sums)

    @federated_computation(joint.state_type, at_clients(kind))
    def sum_securely(
        state: Value, client_local_unfinalized_metrics: Value
    ) -> MeasuredProcessOutput:
        parts = federated_map(group_metrics, client_local_unfinalized_metrics)
        output = joint.next(state, OrderedDict((key, parts[key]) for key in groups))
        totals = federated_map(ungroup_metrics, federated_zip(output.result))
        return MeasuredProcessOutput(output.state, totals, output.measurements)

    return AggregationProcess(joint.initialize, sum_securely)


def _secure_sum(bounds: _Range | None, given: Sequence[_Range | None]) -> UnclippedSumFactory:
    lower, upper = bounds or (None, _learned_bound())
    return UnclippedSumFactory(upper, lower, [i for i, own in enumerate(given) if own is None])
