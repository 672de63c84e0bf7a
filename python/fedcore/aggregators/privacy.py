"""Differentially private means: clip each client, add Gaussian noise to the sum, and divide."""

import warnings
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from fedcore import checks
from fedcore.aggregators import mechanisms, nested, norms, value_types
from fedcore.aggregators.declaring import declare_sum
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import sum_or_default
from fedcore.aggregators.mechanisms import AverageState, GaussianState
from fedcore.aggregators.noise import Noise, first_key
from fedcore.arrays import xp
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import at_clients
from fedcore.tracing.own_intrinsics import federated_once
from fedcore.types import SERVER, nests

EVENTS_MODULE = "dp_accounting.dp_event"


class DPAggregatorState(NamedTuple):
    """`dp_event` describes the last round, in the form of `dp_accounting`'s named tuples."""

    query_state: Any
    agg_state: Any
    dp_event: Any
    is_init_state: Any


class SeededDPAggregatorState(NamedTuple):
    """`DPAggregatorState`, and the position in the stream of noise."""

    query_state: Any
    agg_state: Any
    dp_event: Any
    is_init_state: Any
    noise_key: Any


class GaussianEvent(NamedTuple):
    module_name: Any
    class_name: Any
    noise_multiplier: Any


class ComposedEvent(NamedTuple):
    module_name: Any
    class_name: Any
    events: Any


class AdaptiveClipState(NamedTuple):
    noise_multiplier: Any
    sum_state: Any
    quantile_estimator_state: Any


class DifferentiallyPrivateFactory(UnweightedAggregationFactory):
    """The mean `(sum(clipped values) + noise) / clients_per_round`.

    Each client's value is scaled down to an L2 norm of `clip`; one that is not finite counts as
    zero. The noise is Gaussian with standard deviation `noise_multiplier * clip`. TFF's constructor
    takes a query object from TensorFlow Privacy; this one takes the arguments of `gaussian_fixed`.
    """

    def __init__(
        self,
        noise_multiplier: float,
        clients_per_round: float,
        clip: float,
        *,
        record_aggregation_factory: UnweightedAggregationFactory | None = None,
        seed: int | None = None,
    ) -> None:
        self._noise_multiplier = checks.nonnegative(noise_multiplier, "noise_multiplier")
        self._joint_multiplier = self._noise_multiplier
        self._clients = checks.positive(clients_per_round, "clients_per_round")
        self._clip = checks.positive(clip, "clip")
        self._stddev = checks.nonnegative(self._noise_multiplier * clip, "noise_multiplier * clip")
        self._sum_factory = sum_or_default(record_aggregation_factory, "record_aggregation_factory")
        self._key = first_key(seed, "mean")

    @classmethod
    def gaussian_fixed(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        clip: float,
        *,
        record_aggregation_factory: UnweightedAggregationFactory | None = None,
        seed: int | None = None,
    ) -> UnweightedAggregationFactory:
        """The private mean with the same `clip` in every round.

        Args:
            noise_multiplier: The standard deviation of the sum's noise, as a multiple of `clip`.
            clients_per_round: What the sum is divided by: the expected size of a cohort.
            clip: The largest L2 norm that a client's value keeps.
            record_aggregation_factory: Makes the sum; by default, a `SumFactory`.
            seed: Makes the noise repeat from run to run. Whoever knows it can subtract the noise.

        Returns:
            A factory for an unweighted learning algorithm's `model_aggregator`.

        Example:
            >>> factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 2, 1.0)
            >>> process = factory.create(tff.TensorType(np.float32))
            >>> print(process.next(process.initialize(), [0.5, 30.0]).result)
            0.75
        """
        return cls(
            noise_multiplier,
            clients_per_round,
            clip,
            record_aggregation_factory=record_aggregation_factory,
            seed=seed,
        )

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        *,
        record_aggregation_factory: UnweightedAggregationFactory | None = None,
        seed: int | None = None,
    ) -> UnweightedAggregationFactory:
        """The private mean with a clip that privately follows a quantile of the clients' norms.

        The count of unclipped clients gets noise of `clipped_count_stddev`, by default a twentieth
        of `clients_per_round`. The values get a little more than `noise_multiplier` asks, so that
        both together are as private as one Gaussian mechanism with that multiplier.

        Args:
            noise_multiplier: As in `gaussian_fixed`, for the values and the count together.
            clients_per_round: What the sums are divided by: the expected size of a cohort.
            initial_l2_norm_clip: The first round's clip.
            target_unclipped_quantile: The fraction of clients that should stay unclipped.
            learning_rate: How fast the clip moves, as the exponent of a factor for each round.
            clipped_count_stddev: The noise of the count.
            record_aggregation_factory: Makes the sums; by default, a `SumFactory`.
            seed: Makes the noise repeat from run to run. Whoever knows it can subtract the noise.

        Returns:
            A factory for an unweighted learning algorithm's `model_aggregator`.
        """
        multiplier = checks.nonnegative(noise_multiplier, "noise_multiplier")
        clients = checks.positive(clients_per_round, "clients_per_round")
        if clipped_count_stddev is None:
            clipped_count_stddev = clients / 20 if multiplier else 0.0
        count_stddev = checks.nonnegative(clipped_count_stddev, "clipped_count_stddev")
        quantile = mechanisms.quantile_state(
            checks.positive(initial_l2_norm_clip, "initial_l2_norm_clip"),
            checks.probability(target_unclipped_quantile, "target_unclipped_quantile"),
            checks.nonnegative(learning_rate, "learning_rate"),
            (count_stddev, clients),
        )
        return _AdaptiveClipFactory(
            multiplier,
            multiplier_for_values(multiplier, count_stddev),
            clients,
            quantile,
            record_aggregation_factory,
            seed,
        )

    def create(self, value_type: Any) -> AggregationProcess:
        kind = value_types.floats(value_type)
        is_seeded, record = len(self._key) > 0, self._record
        first = AverageState(self._first_state(), np.float32(self._clients))

        @formula(kind, value_types.FLOAT32)
        def clip_record(value: Any, clip: Any) -> Any:
            clipped, norm = norms.clip_finite(nested.flatten(value, kind), clip)
            return record(nested.pack(kind, clipped), norm, clip)

        record_sum = self._sum_factory.create(clip_record.type_signature.result)

        @formula
        def add_noise(state: Any, total: Any, key: Any) -> Any:
            (before, clients), noise = state, Noise(key)
            values, after, metrics = self._advance(before, total, noise)
            stddev = self._gaussian(before).stddev
            sums = zip(nested.flatten(values, kind), nests.leaf_types(kind), strict=True)
            # Only a noisy number may be rounded: one client could tip a sum over a wide step.
            means = [
                xp.astype(mechanisms.noisy_average(tensor, stddev, clients, noise), leaf.dtype)
                for tensor, leaf in sums
            ]
            mean = nested.pack(kind, means)
            return mean, AverageState(after, clients), self._event(before), metrics, noise.key

        @formula
        def noise_scales(state: Any) -> Any:
            return mechanisms.scales(self._gaussians(state), self._joint_multiplier)

        def joint_state(query: Any, of_sum: Any, event: Any, is_first: bool, key: Any) -> Any:
            fields = query, of_sum, event, federated_value(is_first, SERVER)
            if not is_seeded:
                return federated_zip(DPAggregatorState(*fields))
            return federated_zip(SeededDPAggregatorState(*fields, key))

        @federated_computation
        def initialize() -> Any:
            event = federated_value(self._event(first.numerator_state), SERVER)
            query, key = federated_value(first, SERVER), federated_value(self._key, SERVER)
            return joint_state(query, record_sum.initialize(), event, True, key)

        @federated_computation(initialize.type_signature.result, at_clients(kind))
        def private_mean(state: Any, value: Any) -> MeasuredProcessOutput:
            clip = self._gaussian(state.query_state.numerator_state).l2_norm_clip
            records = federated_map(clip_record, (federated_once(value), federated_broadcast(clip)))
            total = record_sum.next(state.agg_state, records)
            key = state.noise_key if is_seeded else federated_value((), SERVER)
            noisy = federated_map(add_noise, (state.query_state, total.result, key))
            if self._noise_multiplier:
                scales = federated_map(noise_scales, state.query_state.numerator_state)
                declare_sum(self._sum_factory, total, noisy, scales, key)
            mean, query, event, metrics, key = noisy
            return MeasuredProcessOutput(
                joint_state(query, total.state, event, False, key),
                mean,
                federated_zip(OrderedDict(dp_query_metrics=metrics, dp=total.measurements)),
            )

        return AggregationProcess(initialize, private_mean)

    def _gaussians(self, state: Any) -> list[GaussianState]:
        """The clip and the noise of each part of a record."""
        return [state]

    def _first_state(self) -> Any:
        return GaussianState(np.float32(self._clip), np.float32(self._stddev))

    def _gaussian(self, state: Any) -> Any:
        """The part of `state` that holds the values' clip and noise."""
        return state

    @staticmethod
    def _record(clipped: Any, norm: Any, clip: Any) -> Any:
        """What a client adds to the sum."""
        return clipped

    def _advance(self, state: Any, total: Any, noise: Noise) -> tuple[Any, Any, Any]:
        """From the sum of the records: the sum of the values, the next state and its metrics."""
        return total, state, OrderedDict()

    def _event(self, state: Any) -> Any:
        return _gaussian_event(state)


class _AdaptiveClipFactory(DifferentiallyPrivateFactory):
    def __init__(
        self,
        joint_multiplier: float,
        noise_multiplier: float,
        clients_per_round: float,
        quantile: mechanisms.QuantileState,
        factory: UnweightedAggregationFactory | None,
        seed: int | None,
    ) -> None:
        clip = float(quantile.current_estimate)
        super().__init__(
            noise_multiplier, clients_per_round, clip, record_aggregation_factory=factory, seed=seed
        )
        self._joint_multiplier = joint_multiplier
        self._quantile = quantile

    def _gaussians(self, state: Any) -> list[GaussianState]:
        of_count = state.quantile_estimator_state.below_estimate_state.numerator_state
        return [state.sum_state, of_count]

    def _first_state(self) -> Any:
        multiplier = np.float32(self._noise_multiplier)
        return AdaptiveClipState(multiplier, super()._first_state(), self._quantile)

    def _gaussian(self, state: Any) -> Any:
        return state.sum_state

    @staticmethod
    def _record(clipped: Any, norm: Any, clip: Any) -> Any:
        return OrderedDict(sum_state=clipped, quantile_estimator_state=mechanisms.vote(norm, clip))

    def _advance(self, state: Any, total: Any, noise: Noise) -> tuple[Any, Any, Any]:
        values, votes = total.values()
        quantile = mechanisms.after_noisy_votes(state.quantile_estimator_state, votes, noise)
        clip = quantile.current_estimate
        gaussian = GaussianState(clip, clip * state.noise_multiplier)
        after = AdaptiveClipState(state.noise_multiplier, gaussian, quantile)
        return values, after, OrderedDict(clip=clip)

    def _event(self, state: Any) -> Any:
        events = list(map(_gaussian_event, self._gaussians(state)))
        return ComposedEvent(EVENTS_MODULE, "ComposedDpEvent", events)


def _gaussian_event(state: GaussianState) -> GaussianEvent:
    return GaussianEvent(EVENTS_MODULE, "GaussianDpEvent", state.stddev / state.l2_norm_clip)


def multiplier_for_values(overall: float, count_stddev: float) -> float:
    """Solves `overall**-2 = values**-2 + count**-2`; a vote's sensitivity is a half."""
    if overall == 0:
        return 0.0
    if overall >= 2 * count_stddev:
        raise ValueError(
            f"clipped_count_stddev: expected more than half of noise_multiplier ({overall}), found "
            f"{count_stddev}. It defaults to clients_per_round / 20, so raise either, or use "
            "gaussian_fixed."
        )
    growth = (1 - (overall / (2 * count_stddev)) ** 2) ** -0.5
    if growth >= 2:
        warnings.warn(
            f"The count of clipped clients uses so much of the privacy budget that the values get "
            f"{growth:.1f} times the noise. Raise clipped_count_stddev or clients_per_round.",
            stacklevel=3,
        )
    return overall * growth
