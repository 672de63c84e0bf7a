"""Clipping and zeroing of values with a large norm, in front of another aggregation."""

import dataclasses
import functools
import math
import numbers
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from fedcore import checks
from fedcore.aggregators import nested, norms, stateless, value_types, wrapping
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import sum_or_default
from fedcore.aggregators.wrapping import Factory
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.ir import nodes
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, EstimationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import node_of
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import at_clients, at_server
from fedcore.tracing.values import Value
from fedcore.types import SERVER, StructType, TensorType, Type

_ORDERS = (1, 2, math.inf)


def clipping_factory(
    clipping_norm: float | EstimationProcess,
    inner_agg_factory: Factory,
    clipped_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> Factory:
    """Scales each client's value down to an L2 norm of `clipping_norm`, then aggregates.

    The norm is over all the value's tensors. A process as `clipping_norm` learns from the norms
    before clipping. The factory is weighted if the inner one is. Its measurements are `clipping`
    (the inner ones), `clipping_norm` and `clipped_count`.

    Args:
        clipping_norm: A number, or an `EstimationProcess` that gives one in each round.
        inner_agg_factory: Aggregates the clipped values.
        clipped_count_sum_factory: Counts the clipped clients; by default, a `SumFactory`.

    Returns:
        A factory.

    Examples:
        >>> factory = tff.aggregators.clipping_factory(2.0, tff.aggregators.SumFactory())
        >>> process = factory.create(tff.TensorType(np.float32))
        >>> print(process.next(process.initialize(), [1.0, 50.0]).result)
        3.0
    """
    limiter = _Limiter(
        "clipping",
        "clipped_count",
        norms.clip,
        _estimator(clipping_norm, "clipping_norm"),
        sum_or_default(clipped_count_sum_factory, "clipped_count_sum_factory"),
    )
    return wrapping.around(inner_agg_factory, limiter)


def zeroing_factory(
    zeroing_norm: float | EstimationProcess,
    inner_agg_factory: Factory,
    norm_order: float = math.inf,
    zeroed_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> Factory:
    """Replaces each client's value whose norm is above `zeroing_norm` with zeros, then aggregates.

    The norm, of order 1, 2 or infinity, is over all the value's tensors. A value with a NaN is
    zeroed too, and a zeroed client keeps its weight. The factory is weighted if the inner one is.
    Its measurements are `zeroing` (the inner ones), `zeroing_norm` and `zeroed_count`.

    Args:
        zeroing_norm: A number, or an `EstimationProcess` that gives one in each round.
        inner_agg_factory: Aggregates the values that are left, and the zeros.
        norm_order: 1, 2 or `math.inf`.
        zeroed_count_sum_factory: Counts the zeroed clients; by default, a `SumFactory`.

    Returns:
        A factory.
    """
    if not isinstance(norm_order, numbers.Real) or norm_order not in _ORDERS:
        raise checks.mismatch("norm_order", "1, 2 or inf", checks.brief(norm_order))
    limiter = _Limiter(
        "zeroing",
        "zeroed_count",
        functools.partial(norms.zero, order=float(norm_order)),
        _estimator(zeroing_norm, "zeroing_norm"),
        sum_or_default(zeroed_count_sum_factory, "zeroed_count_sum_factory"),
    )
    return wrapping.around(inner_agg_factory, limiter)


def limits_norms(process: AggregationProcess) -> bool:
    """Whether a round zeroes or clips, behind whatever else."""
    steps = nodes.walk(node_of(process.next))
    return any(isinstance(x, nodes.Local) and x.name in ("zeroing", "clipping") for x in steps)


def _estimator(limit: float | EstimationProcess, argument: str) -> EstimationProcess:
    if isinstance(limit, EstimationProcess):
        value_types.estimator(limit, argument)
        return limit
    constant = np.float32(checks.norm_limit(limit, argument))
    empty = at_server(StructType([]))
    return EstimationProcess(
        federated_computation(stateless.nothing),
        federated_computation(lambda state, norm: state, empty, at_clients(value_types.FLOAT32)),
        federated_computation(lambda state: federated_value(constant, SERVER), empty),
    )


@dataclasses.dataclass(frozen=True)
class _Limiter:
    """`limit(tensors, norm_limit)` gives the tensors to aggregate, and the norm they had."""

    name: str
    count_name: str
    limit: Callable[[Sequence[Tensor], Tensor], tuple[list[Tensor], Tensor]]
    estimator: EstimationProcess
    count_factory: UnweightedAggregationFactory

    def create(
        self, create_inner: Callable[..., AggregationProcess], value_type: Type, *weight_type: Type
    ) -> AggregationProcess:
        kind = value_types.floats(value_type)
        inner = create_inner(kind, *weight_type)
        counter = self.count_factory.create(TensorType(np.int32))
        norm_name, limit_tensors = f"{self.name}_norm", self.limit

        def limit_norm(value: Nest, limit: Tensor) -> tuple[Nest, Tensor, Tensor]:
            flat, norm = limit_tensors(nested.flatten(value, kind), limit)
            return nested.pack(kind, flat), norm, xp.astype(norms.exceeds(norm, limit), np.int32)

        limit_norm.__name__ = self.name
        at_each_client = formula(limit_norm, kind, value_types.FLOAT32)

        def joint_state(*states: Value) -> Value:
            names = (norm_name, "inner_agg", f"{self.count_name}_agg")
            return federated_zip(OrderedDict(zip(names, states, strict=True)))

        @federated_computation
        def initialize() -> Value:
            return joint_state(
                self.estimator.initialize(), inner.initialize(), counter.initialize()
            )

        def one_round(state: Value, value: Value, *weight: Value) -> MeasuredProcessOutput:
            limit = self.estimator.report(state[0])
            limited = federated_map(at_each_client, (value, federated_broadcast(limit)))
            estimate = self.estimator.next(state[0], limited[1])
            output = inner.next(state[1], limited[0], *weight)
            count = counter.next(state[2], limited[2])
            measured = {self.name: output.measurements, norm_name: limit}
            return MeasuredProcessOutput(
                joint_state(estimate, output.state, count.state),
                output.result,
                federated_zip(OrderedDict({**measured, self.count_name: count.result})),
            )

        return wrapping.process(initialize, one_round, kind, *weight_type)
