"""Distributed differential privacy: integer noise in a modular secure sum.

This is the Skellam mechanism of Agarwal, Kairouz and Liu (2021), with TFF's states.
"""

import dataclasses
import math
import statistics
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from fedcore import checks
from fedcore.aggregators import compression, nested, norms, privacy, quantizers, value_types
from fedcore.aggregators.concatenation import concat_factory
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.noise import Noise, first_key
from fedcore.aggregators.quantiles import PrivateQuantileEstimationProcess
from fedcore.aggregators.robust import clipping_factory
from fedcore.aggregators.rotations import DiscreteFourierTransformFactory, HadamardTransformFactory
from fedcore.aggregators.secure import SecureSumFactory
from fedcore.arrays import xp
from fedcore.arrays.namespace import SLOT
from fedcore.arrays.typing import Metrics, Nest, State, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing import intrinsics
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.operands import at_clients
from fedcore.tracing.own_intrinsics import federated_once, federated_private
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, SERVER, Type, nests, to_type

_ROTATIONS = {"hd": HadamardTransformFactory, "dft": DiscreteFourierTransformFactory}
_FIRST_CLIP = 0.1
_MAX_SCALE = 1e6
# The rotation of anything larger could overflow.
_MAX_ELEMENT = 1e30
# The modulus spans this many standard deviations of the sum, so 1 element in 10,000 may wrap.
_SPAN = 2 * statistics.NormalDist().inv_cdf(1 - 1e-4 / 2)
# Room in the bound on the norm for the rounding of the clip.
_CLIP_SLACK = 1e-5
_CROWDED = (
    f"ddp_secure_aggregator: expected at most twice expected_clients_per_round, found {SLOT} "
    "clients. Its modular sum has no room for so many."
)
# Declared multipliers are rounded down to this many steps of their logarithm, so that few differ.
_STEPS_PER_LOG = 1000


class SkellamState(NamedTuple):
    l1_norm_bound: Any
    l2_norm_bound: Any
    local_stddev: Any


class DistributedPrivateSumFactory(UnweightedAggregationFactory):
    """Joins and rotates a client's tensors, clips them to an adaptive norm, and sums with noise."""

    def __init__(
        self,
        noise_multiplier: float,
        expected_clients_per_round: int,
        bits: int,
        rotation_type: str,
        measure_bytes: bool,
        seed: int | None = None,
    ) -> None:
        multiplier = checks.nonnegative(noise_multiplier, "noise_multiplier")
        clients = checks.integer(expected_clients_per_round, "expected_clients_per_round", 1)
        bits = checks.integer(bits, "bits", 1, 22)
        # The range must hold the clients' rounding, with some left for their values.
        if 2**bits < clients or 2**bits / _SPAN <= math.sqrt(clients / 4):
            raise checks.invalid("bits", f"enough for a sum over {clients:,} clients", bits)
        if not isinstance(rotation_type, str) or rotation_type not in _ROTATIONS:
            raise checks.invalid("rotation_type", "'hd' or 'dft'", checks.brief(rotation_type))
        count_stddev = clients / 20 if multiplier else 0.0
        if multiplier and multiplier >= 2 * count_stddev:
            expected = f"less than a tenth of expected_clients_per_round ({clients})"
            advice = "The private count of clipped clients would use the whole privacy budget."
            raise checks.invalid("noise_multiplier", expected, multiplier, advice)
        self._sum = _NoisySum(
            privacy.multiplier_for_values(multiplier, count_stddev), clients, bits, seed
        )
        clip = PrivateQuantileEstimationProcess(
            _FIRST_CLIP, 0.5, 0.2, count_stddev, clients,
            record_aggregation_factory=SecureSumFactory(1.0), seed=seed,
        )  # fmt: skip
        clipped = clipping_factory(clip, self._sum, SecureSumFactory(1, 0))
        self._rotation = _ROTATIONS[rotation_type](clipped)
        self._measures_bytes = checks.flag(measure_bytes, "measure_bytes")

    def create(self, value_type: Type) -> AggregationProcess:
        kind = value_types.floats(value_type)
        inner = concat_factory(self._rotation).create(kind)
        size = self._rotation._padded_size(value_types.size(kind))

        @formula
        def follow_clip(state: State) -> State:
            clipping, rotation_key = state
            tuned = self._sum.state(clipping["clipping_norm"][0].current_estimate, size, False)
            tuned = OrderedDict(clipping["inner_agg"], **tuned)
            return OrderedDict(clipping, inner_agg=tuned), rotation_key

        @federated_computation
        def seeded_state() -> Value:
            rotation_key = intrinsics.federated_value(first_key(self._sum.seed, "rotation"), SERVER)
            return intrinsics.federated_zip((inner.initialize()[0], rotation_key))

        @formula
        def measure(state: State, count: Tensor) -> dict[str, Metrics]:
            query = state["inner_agg_process"].query_state
            measured: dict[str, Any] = OrderedDict(
                l2_clip=state["prior_norm_bound"],
                scale_factor=state["scale_factor"],
                scaled_inflated_l2=query.l2_norm_bound,
                scaled_local_stddev=query.local_stddev,
                actual_num_clients=count,
                padded_dim=size,
                dp_query_metrics=OrderedDict(),
            )
            if self._measures_bytes:
                sent = xp.asarray(math.ceil(size * self._sum.bits / 8), np.float64)
                measured.update(compression.byte_counts(sent, kind))
            return measured

        @formula(kind)
        def finite_or_zero(value: Nest) -> Nest:
            flat = nested.flatten(value, kind)
            return nested.pack(kind, norms.zero(flat, _MAX_ELEMENT, math.inf)[0])

        @federated_computation(inner.state_type, at_clients(kind))
        def private_sum(state: Value, value: Value) -> MeasuredProcessOutput:
            output = inner.next(state, federated_map(finite_or_zero, value))
            return MeasuredProcessOutput(
                federated_map(follow_clip, output.state),
                output.result,
                federated_map(measure, (state[0].inner_agg, output.measurements[0].clipping)),
            )

        initialize = inner.initialize if self._sum.seed is None else seeded_state
        return AggregationProcess(initialize, private_sum)


@dataclasses.dataclass(frozen=True)
class ExpectedCountFactory(UnweightedAggregationFactory):
    """Gives a private mean its fixed divisor, and only measures the clients' true number."""

    clients: int

    def create(self, value_type: Type) -> AggregationProcess:
        counter = SecureSumFactory(1, 0).create(value_type)
        fixed = nests.leaf_types(to_type(value_type))[0].dtype.type(self.clients)

        @federated_computation(*counter.next.type_signature.parameter)
        def expected_count(state: Value, value: Value) -> MeasuredProcessOutput:
            measurements = counter.next(state, value).measurements
            count = intrinsics.federated_value(fixed, SERVER)
            return MeasuredProcessOutput(state, count, measurements)

        return AggregationProcess(counter.initialize, expected_count)


@dataclasses.dataclass(frozen=True)
class _NoisySum(UnweightedAggregationFactory):
    """Scales and rounds a clipped vector, adds noise, and sums. It measures the clients' number.

    The clients that came share the noise equally, so that its total tells nothing of their number.
    A sum of shares of Skellam noise is Skellam noise too, so the simulation draws it at once.
    """

    noise_multiplier: float
    clients: int
    bits: int
    seed: int | None

    def state(self, clip: Tensor, size: int, is_first: bool) -> dict[str, State]:
        """Part of a formula: the finest scale at which the sum is unlikely to wrap."""
        wide = xp.astype(clip, np.float64)
        # The variance of an element of the sum: the values', the noise's, and then the rounding's.
        spread = wide * math.sqrt(self.clients**2 / size + self.noise_multiplier**2)
        room = math.sqrt((2**self.bits / _SPAN) ** 2 - self.clients / 4)
        scale = xp.minimum(room / spread, _MAX_SCALE)
        l2_bound = scale * (wide + _CLIP_SLACK) + math.sqrt(size)
        query = SkellamState(
            xp.astype(xp.minimum(xp.ceil(l2_bound * math.sqrt(size)), 2**31 - 1), np.int32),
            xp.astype(l2_bound, np.float32),
            xp.astype(scale * wide * self.noise_multiplier / math.sqrt(self.clients), np.float32),
        )
        event = privacy.UnsupportedEvent(privacy.EVENTS_MODULE, "UnsupportedDpEvent")
        return OrderedDict(
            scale_factor=xp.astype(scale, np.float32),
            prior_norm_bound=clip,
            inner_agg_process=privacy.DPAggregatorState(query, (), event, is_first),
        )

    def create(self, value_type: Type) -> AggregationProcess:
        kind, modulus, is_seeded = to_type(value_type), 2**self.bits, self.seed is not None

        @formula
        def first_state() -> State:
            state = self.state(xp.asarray(_FIRST_CLIP), value_types.size(kind), True)
            return OrderedDict(state, noise_key=first_key(self.seed, "sum")) if is_seeded else state

        @formula
        def encode(vector: Tensor, scale: Tensor, key: Tensor) -> Tensor:
            if is_seeded:
                return wrapped(_rounded_by_key(vector * scale, key))
            return wrapped(xp.astype(quantizers.round_at_random(vector * scale), np.int64))

        def wrapped(integers: Tensor) -> Tensor:
            return xp.astype(xp.bitwise_and(integers, modulus - 1), np.int32)

        @formula
        def decode(state: State, residues: Tensor, count: Tensor) -> tuple[State, Tensor]:
            noise = Noise(state["noise_key"] if is_seeded else ())
            xp.require(count <= 2 * self.clients, ValueError, _CROWDED, [count])
            shares = noise.skellam(xp.shape(residues), self._stddev(state))
            residues = wrapped(xp.astype(residues, np.int64) + shares)
            if is_seeded:
                state = OrderedDict(state, noise_key=noise.key)
            signed = xp.where(residues < modulus // 2, residues, residues - modulus)
            return state, xp.astype(signed, np.float32) / state["scale_factor"]

        @formula
        def noise_multiplier(state: State) -> Tensor:
            return self._gaussian_multiplier(state, value_types.size(kind))

        @federated_computation
        def initialize() -> Value:
            return intrinsics.federated_eval(first_state, SERVER)

        @federated_computation(initialize.type_signature.result, at_clients(kind))
        def noisy_sum(state: Value, value: Value) -> MeasuredProcessOutput:
            key = state.noise_key if is_seeded else intrinsics.federated_value((), SERVER)
            settings = map(intrinsics.federated_broadcast, (state.scale_factor, key))
            sent = federated_map(encode, (federated_once(value), *settings))
            residues = intrinsics.federated_secure_modular_sum(sent, modulus)
            one = intrinsics.federated_value(1, CLIENTS)
            count = intrinsics.federated_secure_sum_bitwidth(one, 1)
            noisy = federated_map(decode, (state, residues, count))
            if self.noise_multiplier:
                federated_private(noisy, federated_map(noise_multiplier, state), key, "skellam")
            return MeasuredProcessOutput(noisy[0], noisy[1], count)

        return AggregationProcess(initialize, noisy_sum)

    def _stddev(self, state: State) -> Tensor:
        """Of the sum's noise."""
        share = state["inner_agg_process"].query_state.local_stddev
        return xp.astype(share, np.float64) * math.sqrt(self.clients)

    def _gaussian_multiplier(self, state: State, size: int) -> Tensor:
        """That of a Gaussian mechanism whose Renyi divergences of whole orders are no smaller.

        At order `a`, the paper's theorem 3.5 bounds them by
        `a * l2**2 / (2 * variance) + ((2 * a - 1) * l2**2 + 6 * l1) / (4 * variance**2)`.
        """
        l2 = xp.astype(state["inner_agg_process"].query_state.l2_norm_bound, np.float64)
        l1, variance = l2 * math.sqrt(size), xp.square(self._stddev(state))
        exact = 1 / xp.sqrt(l2**2 / variance + (l2**2 + 3 * l1) / variance**2)
        return xp.exp(xp.floor(xp.log(exact) * _STEPS_PER_LOG) / _STEPS_PER_LOG)


def _rounded_by_key(vector: Tensor, key: Tensor) -> Tensor:
    """As int64, rounded at random by numbers that follow from the round's key and the vector."""
    below = xp.floor(vector)
    is_up = xp.chances(vector, key) < vector - below
    return xp.astype(below, np.int64) + xp.astype(is_up, np.int64)
