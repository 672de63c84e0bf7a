"""Statistics of the clients' updates and of their aggregate, for finding why training diverges."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from fedcore import checks
from fedcore.aggregators import AggregationFactory, add_measurements, nested, norms, value_types
from fedcore.aggregators.wrapping import Factory
from fedcore.arrays import xp
from fedcore.arrays.typing import Tensor, Weights
from fedcore.runtime.formulas import formula
from fedcore.tracing.intrinsics import federated_map, federated_sum, federated_value
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS
from fedcore.types.core import member_of


def add_debug_measurements(aggregation_factory: Factory) -> Factory:
    """The same aggregation of floats, with five more float32 measurements.

    `average_client_norm` and `std_dev_client_norm` describe the L2 norms of the clients' values,
    with their weights if there are any. `server_update_max`, `server_update_norm` and
    `server_update_min` describe the result.

    As a ready-made aggregator's `debug_measurements_fn`, it sees the updates after zeroing and
    clipping.

    Args:
        aggregation_factory: The aggregation to measure.

    Returns:
        A factory with the same state and result, which is weighted if the given one is.
    """
    checks.instance(aggregation_factory, AggregationFactory, "aggregation_factory")
    return add_measurements(
        aggregation_factory, client_measurement_fn=_of_clients, server_measurement_fn=_of_result
    )


def add_debug_measurements_with_mixed_dtype(aggregation_factory: Factory) -> Factory:
    """The same as `add_debug_measurements`, which takes any mix of floats too."""
    return add_debug_measurements(aggregation_factory)


def _of_clients(value: Value, weight: Value | None = None) -> Value:
    kind = value_types.floats(member_of(value.type_signature))

    @formula
    def norm_moments(value: Weights, weight: Tensor) -> Tensor:
        norm = xp.astype(norms.norm(nested.flatten(value, kind), 2), np.float64)
        weight = xp.astype(weight, np.float64)
        return xp.stack([weight, weight * weight, weight * norm, weight * norm * norm])

    @formula
    def describe_norms(sums: Tensor) -> OrderedDict[str, Tensor]:
        weights, squared_weights, first, second = xp.unstack(sums)
        # Bessel's correction, for weights. One client has no spread, and none have no mean.
        excess = xp.maximum(weights * second - first * first, 0)
        variance = xp.divide_no_nan(excess, weights * weights - squared_weights)
        return OrderedDict(
            average_client_norm=xp.astype(first / weights, np.float32),
            std_dev_client_norm=xp.where(
                weights == 0, np.nan, xp.astype(variance**0.5, np.float32)
            ),
        )

    weight = federated_value(1.0, CLIENTS) if weight is None else weight
    return federated_map(
        describe_norms, federated_sum(federated_map(norm_moments, (value, weight)))
    )


def _of_result(result: Value) -> Value:
    kind = member_of(result.type_signature)

    @formula(kind)
    def describe_update(update: Weights) -> OrderedDict[str, Tensor]:
        flat = nested.flatten(update, kind)
        return OrderedDict(
            server_update_max=_extreme(nested.greatest, flat),
            server_update_norm=norms.norm(flat, 2),
            server_update_min=_extreme(nested.least, flat),
        )

    return federated_map(describe_update, result)


def _extreme(reduce: Callable[[Tensor], Tensor], flat: Sequence[Tensor]) -> Tensor:
    each = [xp.astype(reduce(tensor), np.float32) for tensor in flat]
    return reduce(xp.stack(each) if each else xp.zeros([0], np.float32))
