"""Differentially private means: clip each client, add Gaussian noise to the sum, and divide."""

import warnings
from collections import OrderedDict
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.aggregators import mechanisms, nested, norms, value_types
from fedcore.aggregators.correlated_noise import Drawn, DrawnNoise, Stream
from fedcore.aggregators.declaring import declare_sum
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import sum_or_default
from fedcore.aggregators.mechanisms import AverageState, Float32, GaussianState
from fedcore.aggregators.noise import Key, Noise, first_key
from fedcore.arrays import xp
from fedcore.arrays.typing import Metrics, Nest, State, Tensor
from fedcore.privacy import correlations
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
from fedcore.tracing.values import Value
from fedcore.types import SERVER, nests

EVENTS_MODULE = "dp_accounting.dp_event"


class DPAggregatorState(NamedTuple):
    """`dp_event` describes the last round, in the form of `dp_accounting`'s named tuples."""

    query_state: State
    agg_state: State
    dp_event: Nest
    is_init_state: Any


class SeededDPAggregatorState(NamedTuple):
    """`DPAggregatorState`, and the position in the stream of noise."""

    query_state: State
    agg_state: State
    dp_event: Nest
    is_init_state: Any
    noise_key: Any


class CorrelatedDPAggregatorState(NamedTuple):
    """`noise_stream` remembers past noise, and is a secret. Without a seed the key is empty."""

    query_state: State
    agg_state: State
    dp_event: Nest
    is_init_state: Any
    noise_key: Any
    noise_stream: State


class UnsupportedEvent(NamedTuple):
    module_name: Any
    class_name: Any


class GaussianEvent(NamedTuple):
    module_name: Any
    class_name: Any
    noise_multiplier: Any


class ComposedEvent(NamedTuple):
    module_name: Any
    class_name: Any
    events: Any


_Event: TypeAlias = UnsupportedEvent | GaussianEvent | ComposedEvent


class AdaptiveClipState(NamedTuple):
    noise_multiplier: Float32
    sum_state: GaussianState
    quantile_estimator_state: mechanisms.QuantileState


class DifferentiallyPrivateFactory(UnweightedAggregationFactory):
    """The mean `(sum(clipped values) + noise) / clients_per_round`.

    Each client's value is scaled down to an L2 norm of `clip`; one that is not finite counts as
    zero. The noise is Gaussian with standard deviation `noise_multiplier * clip`. TFF's constructor
    takes a query object from TensorFlow Privacy; this one takes the arguments of `gaussian_fixed`.

    A client whose value is not finite counts as zero, and half precision is rounded only after the
    noise. The Gaussian ones take a `SecureSumFactory` as `record_aggregation_factory=`, and the
    account allows for its rounding. The noise comes from NumPy's ordinary generator, or with a seed
    from Philox.
    """

    # How the noise of one round depends on that of others, if it does.
    _correlation: correlations.Correlation | None = None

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

        Examples:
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
        if clipped_count_stddev is None and noise_multiplier == 0:
            clipped_count_stddev = 0.0
        return _AdaptiveClipFactory(
            noise_multiplier,
            clients_per_round,
            initial_l2_norm_clip,
            target_unclipped_quantile,
            checks.nonnegative(learning_rate, "learning_rate"),
            clipped_count_stddev,
            record_aggregation_factory,
            seed,
        )

    @classmethod
    def buffered_toeplitz(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        clip: float,
        *,
        rounds: int,
        min_separation: int,
        max_participations: int | None = None,
        record_aggregation_factory: UnweightedAggregationFactory | None = None,
        seed: int | None = None,
    ) -> UnweightedAggregationFactory:
        """The private mean with noise that later rounds partly cancel, kept in four buffers.

        The correlation is fitted to the planned run. Another run has more error, and its account
        is still right. The state remembers past noise, so keep checkpoints secret.

        Args:
            noise_multiplier: The standard deviation of each round's new noise, over `clip`.
            clients_per_round: What the sum is divided by: the expected size of a cohort.
            clip: The largest L2 norm that a client's value keeps.
            rounds: The planned number of rounds, up to 1,000,000.
            min_separation: The least difference between two rounds of one client.
            max_participations: The most rounds of one client; by default, as many as fit.
            record_aggregation_factory: Makes the sum; by default, a `SumFactory`.
            seed: Makes the noise repeat from run to run. Whoever knows it can subtract the noise.

        Returns:
            A factory for an unweighted learning algorithm's `model_aggregator`.
        """
        schedule = correlations.Schedule.checked(rounds, max_participations, min_separation)
        made = cls(
            noise_multiplier,
            clients_per_round,
            clip,
            record_aggregation_factory=record_aggregation_factory,
            seed=seed,
        )
        made._correlation = correlations.best_toeplitz(schedule)
        return made

    @classmethod
    def tree_aggregation(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        l2_norm_clip: float,
        record_specs: object = None,
        noise_seed: int | None = None,
        use_efficient: bool = True,
        record_aggregation_factory: UnweightedAggregationFactory | None = None,
    ) -> UnweightedAggregationFactory:
        """The private mean of DP-FTRL: a running total has the noise of a few nodes of a tree.

        The state remembers up to `log2(rounds) + 1` nodes, so keep checkpoints secret.

        Args:
            noise_multiplier: The standard deviation of a node's noise, over `l2_norm_clip`.
            clients_per_round: What the sum is divided by: the expected size of a cohort.
            l2_norm_clip: The largest L2 norm that a client's value keeps.
            record_specs: Not needed, since the shapes are those of the value.
            noise_seed: Makes the noise repeat. Whoever knows it can subtract the noise.
            use_efficient: Whether a node's children also estimate it, which lowers the error.
            record_aggregation_factory: Makes the sum; by default, a `SumFactory`.

        Returns:
            A factory for an unweighted learning algorithm's `model_aggregator`.
        """
        made = _TreeFactory(
            noise_multiplier,
            clients_per_round,
            checks.positive(l2_norm_clip, "l2_norm_clip"),
            record_aggregation_factory=record_aggregation_factory,
            seed=_checked_seed(noise_seed),
        )
        made._correlation = correlations.Tree(checks.flag(use_efficient, "use_efficient"))
        return made

    @classmethod
    def tree_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        record_specs: object = None,
        initial_l2_norm_clip: float = 0.1,
        restart_warmup: int | None = 128,
        restart_frequency: int = 1024,
        target_unclipped_quantile: float = 0.5,
        clip_learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        noise_seed: int | None = None,
    ) -> UnweightedAggregationFactory:
        """As `tree_aggregation`, with new trees that each take the latest estimate as their clip.

        Args:
            noise_multiplier: As in `tree_aggregation`, for the values and the count together.
            clients_per_round: What the sums are divided by: the expected size of a cohort.
            record_specs: Not needed, since the shapes are those of the value.
            initial_l2_norm_clip: The first tree's clip, and the first estimate.
            restart_warmup: The rounds of the first tree, fewer than those of the others.
            restart_frequency: The rounds of each later tree.
            target_unclipped_quantile: The fraction of clients that should stay unclipped.
            clip_learning_rate: How fast the estimate moves, as in `gaussian_adaptive`.
            clipped_count_stddev: A node's noise for the count; `clients_per_round / 20` if None.
            noise_seed: Makes the noise repeat. Whoever knows it can subtract the noise.

        Returns:
            A factory for an unweighted learning algorithm's `model_aggregator`.
        """
        period = checks.integer(restart_frequency, "restart_frequency", 1, 2**31 - 1)
        warmup = 0
        if restart_warmup is not None:
            warmup = checks.integer(restart_warmup, "restart_warmup", 1)
        if warmup >= period:
            raise checks.invalid("restart_warmup", f"less than restart_frequency, {period}", warmup)
        made = _AdaptiveTreeFactory(
            noise_multiplier,
            clients_per_round,
            initial_l2_norm_clip,
            target_unclipped_quantile,
            checks.nonnegative(clip_learning_rate, "clip_learning_rate"),
            clipped_count_stddev,
            None,
            _checked_seed(noise_seed),
        )
        made._correlation = correlations.Tree(True, warmup, period)
        return made

    def create(self, value_type: object) -> AggregationProcess:
        kind, correlation = value_types.floats(value_type), self._correlation
        if correlation:
            value_types.of_known_shape(kind)
        is_seeded, record = len(self._key) > 0, self._record
        first = AverageState(self._first_state(), np.float32(self._clients))

        @formula(kind, value_types.FLOAT32, value_types.FLOAT32)
        def clip_record(value: Nest, clip: Tensor, estimate: Tensor) -> Nest:
            clipped, norm = norms.clip_finite(nested.flatten(value, kind), clip)
            return record(nested.pack(kind, clipped), norm, estimate)

        record_sum = self._sum_factory.create(clip_record.type_signature.result)
        stream = correlation and Stream(correlation, clip_record.type_signature.result)

        @formula
        def add_noise(
            state: AverageState, total: Nest, source: Nest
        ) -> tuple[Nest, AverageState, _Event, Metrics, Key]:
            before, clients = state
            noise = DrawnNoise(Drawn(*source)) if stream else Noise(source)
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
        def noise_scales(state: State) -> tuple[Tensor, Tensor]:
            return mechanisms.scales(self._gaussians(state), self._joint_multiplier)

        def joint_state(
            query: Value, of_sum: Value, event: Value, is_first: bool, *noise: object
        ) -> Value:
            fields = query, of_sum, event, federated_value(is_first, SERVER)
            if stream:
                return federated_zip(CorrelatedDPAggregatorState(*fields, *noise))
            if not is_seeded:
                return federated_zip(DPAggregatorState(*fields))
            return federated_zip(SeededDPAggregatorState(*fields, noise[0]))

        @federated_computation
        def initialize() -> Value:
            event = federated_value(self._event(first.numerator_state), SERVER)
            query, key = federated_value(first, SERVER), federated_value(self._key, SERVER)
            memory = stream and stream.initialize()
            return joint_state(query, record_sum.initialize(), event, True, key, memory)

        @federated_computation(initialize.type_signature.result, at_clients(kind))
        def private_mean(state: Value, value: Value) -> MeasuredProcessOutput:
            limits = map(federated_broadcast, self._limits(state.query_state.numerator_state))
            records = federated_map(clip_record, (federated_once(value), *limits))
            total = record_sum.next(state.agg_state, records)
            key = state.noise_key if is_seeded else federated_value((), SERVER)
            source: Value | Drawn
            declared: list[Value | str]
            source, memory, declared = key, None, [key]
            if correlation and stream:
                source, memory, samples = stream.next(state.noise_stream, key)
                declared += [correlation.name, federated_zip(samples)]
            noisy = federated_map(add_noise, (state.query_state, total.result, source))
            if self._noise_multiplier:
                scales = federated_map(noise_scales, state.query_state.numerator_state)
                declare_sum(self._sum_factory, total, noisy, scales, *declared)
            mean, query, event, metrics, key = noisy
            return MeasuredProcessOutput(
                joint_state(query, total.state, event, False, key, memory),
                mean,
                federated_zip(OrderedDict(dp_query_metrics=metrics, dp=total.measurements)),
            )

        return AggregationProcess(initialize, private_mean)

    def _gaussians(self, state: State) -> list[GaussianState]:
        """The clip and the noise of each part of a record."""
        return [state]

    def _first_state(self) -> State:
        return GaussianState(np.float32(self._clip), np.float32(self._stddev))

    def _gaussian(self, state: State) -> GaussianState:
        """The part of `state` that holds the values' clip and noise."""
        return state

    def _limits(self, state: Value) -> tuple[Value, Value]:
        """The clip, and the estimate with which a client compares its norm."""
        clip: Any = self._gaussian(state).l2_norm_clip
        return clip, clip

    @staticmethod
    def _record(clipped: Nest, norm: Tensor, estimate: Tensor) -> Nest:
        """What a client adds to the sum."""
        return clipped

    def _advance(self, state: State, total: Nest, noise: Noise) -> tuple[Nest, State, Metrics]:
        """From the sum of the records: the sum of the values, the next state and its metrics."""
        return total, state, OrderedDict()

    def _event(self, state: State) -> _Event:
        if self._correlation:
            # One round of it has no privacy of its own.
            return UnsupportedEvent(EVENTS_MODULE, "UnsupportedDpEvent")
        return GaussianEvent(EVENTS_MODULE, "GaussianDpEvent", state.stddev / state.l2_norm_clip)


class _TreeFactory(DifferentiallyPrivateFactory):
    def _advance(self, state: State, total: Nest, noise: Noise) -> tuple[Nest, State, Metrics]:
        return total, state, OrderedDict(tree_agg_dpftrl_clip=state.l2_norm_clip)


class _AdaptiveClipFactory(DifferentiallyPrivateFactory):
    def __init__(
        self,
        noise_multiplier: float,
        clients_per_round: float,
        initial_clip: float,
        target_quantile: float,
        learning_rate: float,
        count_stddev: float | None,
        factory: UnweightedAggregationFactory | None,
        seed: int | None,
    ) -> None:
        joint = checks.nonnegative(noise_multiplier, "noise_multiplier")
        clients = checks.positive(clients_per_round, "clients_per_round")
        count_stddev = clients / 20 if count_stddev is None else count_stddev
        count_stddev = checks.nonnegative(count_stddev, "clipped_count_stddev")
        quantile = mechanisms.quantile_state(
            checks.positive(initial_clip, "initial_l2_norm_clip"),
            checks.probability(target_quantile, "target_unclipped_quantile"),
            learning_rate,
            (count_stddev, clients),
        )
        multiplier = multiplier_for_values(joint, count_stddev, stacklevel=4)
        clip = float(quantile.current_estimate)
        super().__init__(multiplier, clients, clip, record_aggregation_factory=factory, seed=seed)
        self._joint_multiplier = joint
        self._quantile = quantile

    def _gaussians(self, state: State) -> list[GaussianState]:
        of_count = state.quantile_estimator_state.below_estimate_state.numerator_state
        return [state.sum_state, of_count]

    def _first_state(self) -> State:
        multiplier = np.float32(self._noise_multiplier)
        return AdaptiveClipState(multiplier, super()._first_state(), self._quantile)

    def _gaussian(self, state: State) -> GaussianState:
        return state.sum_state

    @staticmethod
    def _record(clipped: Nest, norm: Tensor, estimate: Tensor) -> Nest:
        vote = mechanisms.vote(norm, estimate)
        return OrderedDict(sum_state=clipped, quantile_estimator_state=vote)

    def _advance(self, state: State, total: Nest, noise: Noise) -> tuple[Nest, State, Metrics]:
        values, votes = total.values()
        quantile = mechanisms.after_noisy_votes(state.quantile_estimator_state, votes, noise)
        clip = quantile.current_estimate
        gaussian = GaussianState(clip, clip * state.noise_multiplier)
        after = AdaptiveClipState(state.noise_multiplier, gaussian, quantile)
        return values, after, OrderedDict(clip=clip)

    def _event(self, state: State) -> _Event:
        events = list(map(super()._event, self._gaussians(state)))
        return ComposedEvent(EVENTS_MODULE, "ComposedDpEvent", events)


class _AdaptiveTreeFactory(_AdaptiveClipFactory):
    def _limits(self, state: Value) -> tuple[Value, Value]:
        return state.sum_state.l2_norm_clip, state.quantile_estimator_state.current_estimate

    def _advance(self, state: State, total: Nest, noise: Any) -> tuple[Nest, State, Metrics]:
        values, moved, _ = super()._advance(state, total, noise)
        # Noise cancels only at the scale at which it was added.
        pairs = zip(moved.sum_state, state.sum_state, strict=True)
        gaussian = GaussianState(*(xp.where(noise.is_last, new, old) for new, old in pairs))
        estimate = moved.quantile_estimator_state.current_estimate
        metrics = OrderedDict(current_clip=gaussian.l2_norm_clip, estimate_clip=estimate)
        return values, moved._replace(sum_state=gaussian), metrics


def _checked_seed(seed: int | None) -> int | None:
    return None if seed is None else checks.integer(seed, "noise_seed", 0)


def multiplier_for_values(overall: float, count_stddev: float, stacklevel: int = 3) -> float:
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
            stacklevel=stacklevel,
        )
    return overall * growth
