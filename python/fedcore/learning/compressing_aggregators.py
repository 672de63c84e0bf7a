"""Ready-made aggregators of model updates that take fewer bits, with TFF's settings."""

from collections.abc import Callable
from typing import Any

from fedcore import aggregators
from fedcore.aggregators import AggregationFactory, UnweightedAggregationFactory
from fedcore.aggregators.distributed_privacy import (
    DistributedPrivateSumFactory,
    ExpectedCountFactory,
)
from fedcore.aggregators.protocol import Protocol
from fedcore.learning.model_aggregators import measured_mean, with_zeroing_and_clipping


def compression_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    debug_measurements_fn: Callable[[AggregationFactory], AggregationFactory] | None = None,
    **kwargs: Any,
) -> AggregationFactory:
    """As `robust_aggregator`, with each tensor of over 20,000 elements rounded at random to 8 bits.

    Args:
        zeroing: Whether to zero extreme updates.
        clipping: Whether to clip large updates.
        weighted: Whether the mean is weighted.
        debug_measurements_fn: May wrap the factory of the mean, to measure what reaches it.
        **kwargs: For `EncodedSumFactory.quantize_above_threshold`, such as `quantization_bits`, or
            `measure_bytes=True` to report what a client would send.

    Returns:
        A factory for a learning algorithm's `model_aggregator`.
    """
    quantized = aggregators.EncodedSumFactory.quantize_above_threshold(**kwargs)
    mean = measured_mean(quantized, weighted, debug_measurements_fn)
    return with_zeroing_and_clipping(mean, zeroing, clipping, is_secure=False)


def ddp_secure_aggregator(
    noise_multiplier: float,
    expected_clients_per_round: int,
    bits: int = 20,
    zeroing: bool = True,
    rotation_type: str = "hd",
    *,
    measure_bytes: bool = False,
    seed: int | None = None,
    min_clients: int | None = None,
) -> UnweightedAggregationFactory:
    """A mean with distributed differential privacy, over secure sums that fedcore only simulates.

    Each client rotates its update, clips it to an adaptive norm, rounds it to integers and adds its
    share of Skellam noise. The integers are summed modulo `2**bits`.

    Args:
        noise_multiplier: The sum's noise, as a multiple of the clip. It must be less than a tenth
            of `expected_clients_per_round`.
        expected_clients_per_round: What the noisy sum is divided by. A round with more than twice
            as many clients raises a ValueError.
        bits: The width of each element that a client sends, from 1 to 22.
        zeroing: As in `dp_aggregator`.
        rotation_type: `"hd"` for the Hadamard transform, or `"dft"` for Fourier's.
        measure_bytes: Whether to report `client_bytes` and `uncompressed_client_bytes`.
        seed: Makes the run repeat. Whoever knows it can subtract the noise.
        min_clients: With fewer survivors nothing is released, and the round is skipped. That
            tells of their number without noise, so such a run has no epsilon.

    Returns:
        A factory for an unweighted learning algorithm's `model_aggregator`.
    """
    private = DistributedPrivateSumFactory(
        noise_multiplier, expected_clients_per_round, bits, rotation_type, measure_bytes, seed
    )
    count: UnweightedAggregationFactory = aggregators.SecureSumFactory(1, 0)
    if noise_multiplier:
        count = ExpectedCountFactory(expected_clients_per_round)
    mean = aggregators.UnweightedMeanFactory(private, count)
    factory = with_zeroing_and_clipping(
        mean, zeroing, False, is_secure=True, is_private=noise_multiplier > 0
    )
    return Protocol(min_clients).around(factory)
