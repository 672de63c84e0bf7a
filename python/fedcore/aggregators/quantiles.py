"""Follows a quantile of a number at the clients from round to round."""

from fedcore import checks
from fedcore.aggregators import mechanisms, value_types
from fedcore.aggregators.declaring import declare_sum
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import sum_or_default
from fedcore.aggregators.noise import Key, Noise, first_key
from fedcore.aggregators.secure import SecureSumFactory
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import EstimationProcess
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import at_clients, at_server
from fedcore.tracing.own_intrinsics import federated_once
from fedcore.tracing.values import Value
from fedcore.types import SERVER


class PrivateQuantileEstimationProcess(EstimationProcess):
    """Estimates a quantile of a positive float32 that each client holds.

    Each round multiplies the estimate by `exp(-learning_rate * (below - target_quantile))`, where
    `below` is the fraction of clients whose number is at most the estimate.

    With `below_estimate_stddev` and `expected_num_records`, that fraction is private: Gaussian
    noise is added to the count, which is divided by the expected number of clients, not the true
    one. `record_aggregation_factory` makes the count, and `seed` makes the noise repeat from run
    to run, which gives no privacy. TFF's constructor takes a query object from TensorFlow Privacy;
    this one takes the query's numbers.
    """

    def __init__(
        self,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        below_estimate_stddev: float | None = None,
        expected_num_records: float | None = None,
        *,
        record_aggregation_factory: UnweightedAggregationFactory | None = None,
        seed: int | None = None,
    ) -> None:
        noise = None
        if below_estimate_stddev is not None or expected_num_records is not None:
            noise = (
                checks.nonnegative(below_estimate_stddev, "below_estimate_stddev"),
                checks.positive(expected_num_records, "expected_num_records"),
            )
        first = mechanisms.quantile_state(
            checks.positive(initial_estimate, "initial_estimate"),
            checks.probability(target_quantile, "target_quantile"),
            checks.positive(learning_rate, "learning_rate"),
            noise,
        )
        # Without a seed, the state has TFF's two fields.
        keys = [] if seed is None else [first_key(seed, "quantile")]
        factory = sum_or_default(record_aggregation_factory, "record_aggregation_factory")

        @formula(value_types.FLOAT32, value_types.FLOAT32)
        def vote(value: Tensor, estimate: Tensor) -> Tensor | tuple[Tensor, float]:
            cast = mechanisms.vote(value, estimate)
            return cast if noise else (cast, 1.0)

        @formula
        def move_estimate(
            state: mechanisms.QuantileState, total: Nest, key: Key
        ) -> tuple[mechanisms.QuantileState, Key]:
            if not noise:
                return mechanisms.after_exact_votes(state, *total), key
            draws = Noise(key)
            return mechanisms.after_noisy_votes(state, total, draws), draws.key

        @formula
        def noise_scales(state: mechanisms.QuantileState) -> tuple[Tensor, Tensor]:
            gaussian = state.below_estimate_state.numerator_state
            return mechanisms.scales([gaussian], 2 * float(below_estimate_stddev or 0))

        vote_sum = factory.create(vote.type_signature.result)

        @federated_computation
        def initialize() -> Value:
            seeded = (federated_value(key, SERVER) for key in keys)
            return federated_zip((federated_value(first, SERVER), vote_sum.initialize(), *seeded))

        @federated_computation(initialize.type_signature.result)
        def report(state: Value) -> Value:
            return state[0].current_estimate

        @federated_computation(initialize.type_signature.result, at_clients(value_types.FLOAT32))
        def estimate_quantile(state: Value, value: Value) -> Value:
            value = federated_once(value) if noise else value
            votes = federated_map(vote, (value, federated_broadcast(report(state))))
            total = vote_sum.next(state[1], votes)
            key = state[2] if keys else federated_value((), SERVER)
            noisy = federated_map(move_estimate, (state[0], total.result, key))
            if noise and noise[0]:
                declare_sum(factory, total, noisy, federated_map(noise_scales, state[0]), key)
            moved, key = noisy
            return federated_zip((moved, total.state, key) if keys else (moved, total.state))

        super().__init__(initialize, estimate_quantile, report)

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
    ) -> EstimationProcess:
        """A process without privacy that reports `multiplier * estimate + increment`.

        With `secure_estimation`, it counts the clients by a secure sum.
        """
        multiplier = checks.positive(multiplier, "multiplier")
        increment = checks.nonnegative(increment, "increment")
        process = cls(
            initial_estimate,
            target_quantile,
            learning_rate,
            record_aggregation_factory=SecureSumFactory(1.0) if secure_estimation else None,
        )
        if multiplier == 1 and increment == 0:
            return process

        @formula(value_types.FLOAT32)
        def scale_estimate(estimate: Tensor) -> Tensor:
            return multiplier * estimate + increment

        return process.map(
            federated_computation(
                lambda estimate: federated_map(scale_estimate, estimate),
                at_server(value_types.FLOAT32),
            )
        )
