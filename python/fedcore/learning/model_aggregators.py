"""Ready-made aggregators of model updates, with TFF's settings."""

import math
from collections.abc import Callable

from fedcore import aggregators, checks
from fedcore.aggregators import (
    AggregationFactory,
    SecureSumFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from fedcore.aggregators.protocol import Protocol
from fedcore.aggregators.secure import ScaledSumFactory, UnclippedSumFactory
from fedcore.aggregators.wrapping import Factory
from fedcore.templates import EstimationProcess
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_value
from fedcore.types import SERVER

# Only an update that has diverged gets so far. The private clip bounds all others.
_PRIVATE_ZEROING_NORM = 1e6
_quantile = aggregators.PrivateQuantileEstimationProcess.no_noise


def robust_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    debug_measurements_fn: Callable[[AggregationFactory], AggregationFactory] | None = None,
) -> AggregationFactory:
    """A mean that first zeroes extreme updates and then clips large ones, at adaptive norms.

    It zeroes updates above twice the 98th percentile of the largest magnitude, plus 1, and clips to
    the 80th percentile of the L2 norm.

    Args:
        zeroing: Whether to zero extreme updates.
        clipping: Whether to clip large updates.
        weighted: Whether the mean is weighted. An unweighted algorithm needs False.
        debug_measurements_fn: May wrap the factory of the mean, to measure what reaches it.

    Returns:
        A factory for a learning algorithm's `model_aggregator`.
    """
    mean = measured_mean(aggregators.SumFactory(), weighted, debug_measurements_fn)
    return with_zeroing_and_clipping(mean, zeroing, clipping, is_secure=False)


def secure_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    min_clients: int | None = None,
    measure_bytes: bool = False,
) -> AggregationFactory:
    """As `robust_aggregator`, with secure sums alone. fedcore simulates them, and gives no privacy.

    The sums clip nothing. Their adaptive bound only sets how finely an update is rounded.

    The sums' `clipped_count`s only say who passed that bound. The model must have one dtype. A
    skipped round reports its other metrics as NaN or 0.

    Args:
        zeroing: Whether to zero extreme updates.
        clipping: Whether to clip large updates.
        weighted: Whether the mean is weighted. An unweighted algorithm needs False.
        min_clients: With fewer survivors nothing is released, and the round is skipped.
        measure_bytes: Whether to report `client_bytes`, for all its sums.

    Returns:
        A factory for a learning algorithm's `model_aggregator`.
    """
    updates = ScaledSumFactory(_quantile(50.0, 0.95, 1.0, multiplier=2.0, secure_estimation=True))
    mean: AggregationFactory
    if weighted:
        mean = aggregators.MeanFactory(updates, UnclippedSumFactory(2.0**20 - 1, 0.0, [0]))
    else:
        mean = aggregators.UnweightedMeanFactory(updates, SecureSumFactory(1, 0))
    factory = with_zeroing_and_clipping(mean, zeroing, clipping, is_secure=True)
    return Protocol(min_clients, measure_bytes).around(factory)


def dp_aggregator(
    noise_multiplier: float,
    clients_per_round: float,
    zeroing: bool = True,
    *,
    seed: int | None = None,
) -> UnweightedAggregationFactory:
    """`DifferentiallyPrivateFactory.gaussian_adaptive`, after zeroing extreme updates.

    Args:
        noise_multiplier: The noise of a round, as a multiple of the adaptive clip.
        clients_per_round: The expected size of a cohort.
        zeroing: Whether to zero an update with an element beyond 1,000,000. Without noise, that
            bound adapts, as `robust_aggregator`'s does.
        seed: Makes the noise repeat from run to run. Whoever knows it can subtract the noise.

    Returns:
        A factory for an unweighted learning algorithm's `model_aggregator`.
    """
    private = aggregators.DifferentiallyPrivateFactory
    mean = private.gaussian_adaptive(noise_multiplier, clients_per_round, seed=seed)
    return with_zeroing_and_clipping(
        mean, zeroing, False, is_secure=False, is_private=noise_multiplier > 0
    )


def measured_mean(
    value_sum: UnweightedAggregationFactory,
    weighted: bool,
    debug_measurements_fn: Callable[[AggregationFactory], AggregationFactory] | None,
) -> AggregationFactory:
    mean: AggregationFactory
    mean = (aggregators.MeanFactory if weighted else aggregators.UnweightedMeanFactory)(value_sum)
    if debug_measurements_fn is not None:
        mean = debug_measurements_fn(mean)
        kind = WeightedAggregationFactory if weighted else UnweightedAggregationFactory
        checks.instance(mean, kind, "debug_measurements_fn, result")
    return mean


def with_zeroing_and_clipping(
    factory: Factory, zeroing: bool, clipping: bool, is_secure: bool, is_private: bool = False
) -> Factory:
    """`factory` behind zeroing and clipping, at norms that adapt unless it is private."""
    counter = SecureSumFactory(1, 0) if is_secure else None
    if clipping:
        norm = _quantile(1.0, 0.8, 0.2, secure_estimation=is_secure)
        factory = aggregators.clipping_factory(norm, factory, counter)
    if zeroing:
        norm = _quantile(10.0, 0.98, math.log(10), 2.0, 1.0, secure_estimation=is_secure)
        norm = _held_at(_PRIVATE_ZEROING_NORM, norm) if is_private else norm
        factory = aggregators.zeroing_factory(norm, factory, zeroed_count_sum_factory=counter)
    return factory


def _held_at(norm: float, estimator: EstimationProcess) -> EstimationProcess:
    """A process that learns nothing. Its state has the same shape with noise and without."""
    state, norms = estimator.next.type_signature.parameter
    return EstimationProcess(
        estimator.initialize,
        federated_computation(lambda state, norms: state, state, norms),
        federated_computation(lambda state: federated_value(norm, SERVER), state),
    )
