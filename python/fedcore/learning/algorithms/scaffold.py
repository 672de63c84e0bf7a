"""SCAFFOLD (Karimireddy et al., 2020): control variates keep the clients from drifting apart."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedcore import checks, structure
from fedcore.aggregators import WeightedAggregationFactory
from fedcore.arrays import Tensor, xp
from fedcore.arrays.typing import State, Weights
from fedcore.learning import rates
from fedcore.learning.algorithms import assembly
from fedcore.learning.model import Batches, Model, PureOptimizer
from fedcore.learning.models.resolving import as_model
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers import LEARNING_RATE_KEY, build_sgdm
from fedcore.learning.options import MetricsAggregator, ModelFn, OptimizerLike
from fedcore.learning.templates import batch_statistics, protection, skipping, traffic
from fedcore.learning.templates.clients import ClientFn, ClientOutput, Clients
from fedcore.learning.templates.processes import (
    FinalizerProcess,
    LearningProcessOutput,
)
from fedcore.learning.templates.server_work import (
    holding_frozen,
    optimizer_finalizer,
)
from fedcore.program.client_states import ClientStates, ids_of
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_eval,
    federated_map,
    federated_sum,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SERVER, nests

_Item = TypeVar("_Item")


class ScaffoldState(NamedTuple):
    """The controls have an array for each of the flat trainable weights, named by its place."""

    global_model_weights: Weights
    round_number: Any
    server_control: Weights
    aggregator: State
    finalizer: State
    # A `ClientStates` between rounds. A round's computation has nothing here.
    client_controls: Any = ()


class ScaffoldProcess:
    """As a `LearningProcess`, but `next` is a Python function: it keeps the clients' controls."""

    def __init__(
        self,
        initialize: Computation,
        one_round: Computation,
        population: int,
        sent: traffic.Traffic,
    ) -> None:
        self._traffic = sent
        self._initialize, self._round, self._population = initialize, one_round, population

    def initialize(self) -> ScaffoldState:
        """The first state, in which every control is zero."""
        state: ScaffoldState = self._initialize()
        return state._replace(client_controls=ClientStates(state.server_control))

    def next(
        self, state: ScaffoldState, cohort: object, client_ids: Iterable[object] | None = None
    ) -> LearningProcessOutput:
        """Runs a round. `state` stays as it is.

        Args:
            state: From `initialize`, or from the round before.
            cohort: The datasets of distinct clients.
            client_ids: Their ids; by default, the cohort's own `client_ids`.
        """
        checks.instance(state, ScaffoldState, "state")
        ids = ids_of(cohort, client_ids)
        controls, server = state.client_controls.copy(), state._replace(client_controls=())
        server, metrics, changed = self._round(server, cohort, controls.get(ids))
        if not metrics.get("skipped"):
            controls.put(ids, changed)
        if len(controls) > self._population:
            expected = f"at least the {len(controls):,} clients that have come"
            raise checks.invalid("population", expected, f"{self._population:,}")
        return LearningProcessOutput(server._replace(client_controls=controls), metrics)

    def get_model_weights(self, state: ScaffoldState) -> ModelWeights:
        return state.global_model_weights

    def set_model_weights(self, state: ScaffoldState, model_weights: ModelWeights) -> ScaffoldState:
        return state._replace(global_model_weights=model_weights)


def build_scaffold(
    model_fn: ModelFn,
    client_learning_rate: float | rates.RateFn,
    population: int,
    server_optimizer_fn: OptimizerLike | None = None,
    *,
    model_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    average_batch_statistics: bool | None = None,
) -> ScaffoldProcess:
    """FedAvg in which each client corrects its gradients for how its data differs from the rest.

    With the server's control `c` and its own `c_i`, a client steps from `x` along
    `gradient - c_i + c`. After `K` steps it is at `y`, and changes `c_i` by
    `(x - y) / (K * rate) - c`, which is the paper's option II. The server adds the sum of those
    changes, over `population`, to `c`. A client without data, or whose update is not finite, keeps
    its control and has no part in the round.

    The clients of a round must be distinct. A cohort from a `ClientData` brings its ids; otherwise
    give `next` the `client_ids`. `next` is a Python function, so no other computation can call it.
    A private aggregator is refused.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        client_learning_rate: The rate of the clients' plain SGD: a number, or a function of the
            round's number, as `build_weighted_fed_avg`'s `client_learning_rate_fn` is.
        population: The number of clients from which the cohorts are drawn.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        model_aggregator: Joins the updates, each with a weight of 1; by default, a `MeanFactory`.
            The controls are summed without it, and securely if it is secure.
        metrics_aggregator: By default, `metrics.sum_then_finalize`.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.

    Returns:
        A process for `simulation.run_training_process`, or a loop of your own. Its state holds a
        copy of the trainable weights for each client that has taken part.
    """
    population = checks.integer(population, "population", 1)
    schedule = _as_schedule(client_learning_rate)
    model = as_model(model_fn)
    clients = Clients(model, metrics_aggregator, average_batch_statistics)
    rate_at = rates.by_round(model, schedule, "client_learning_rate")
    aggregation = assembly.aggregation_of(model, model_aggregator, "model_aggregator")
    if protection.is_private(aggregation):
        advice = "The server would get the clients' controls without noise."
        raise checks.invalid("model_aggregator", "one that is not private", "a private one", advice)
    sum_changes = protection.secure_sum if protection.is_secure(aggregation) else federated_sum
    server = assembly.server_optimizer(model, server_optimizer_fn)
    finalizer = optimizer_finalizer(model, server, model.weights_type)
    initialize = _initializer(model, aggregation, finalizer)
    state_type = initialize.type_signature.result
    control_type = state_type.member.server_control

    @formula(control_type, control_type)
    def move_control(
        control: Mapping[str, Tensor], total: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return _named_by_place(
            c + t / population for c, t in zip(control.values(), total.values(), strict=True)
        )

    @formula(control_type, control_type)
    def add_change(
        control: Mapping[str, Tensor], change: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return _named_by_place(
            c + d for c, d in zip(control.values(), change.values(), strict=True)
        )

    @federated_computation(state_type, at_clients(model.data_type), at_clients(control_type))
    def scaffold_round(state: Value, cohort: Value, client_controls: Value) -> tuple[Value, ...]:
        weights, rate = state.global_model_weights, federated_map(rate_at, state.round_number)
        (result, change), reports = clients.run(
            _corrected_client_fn(clients),
            federated_zip((rate, state.server_control)),
            federated_broadcast(weights),
            federated_zip((cohort, client_controls)),
        )
        joined = aggregation.next(state.aggregator, result.update, result.update_weight)
        stepped = finalizer.next(state.finalizer, weights, joined.result)
        worked = clients.measurements(reports, client_learning_rate=rate)
        weights, worked = batch_statistics.move_into_weights(stepped.result, worked)
        weights = holding_frozen(weights)
        control = federated_map(move_control, (state.server_control, sum_changes(change)))
        controls = federated_map(add_change, (client_controls, change))
        number = rates.next_round_number(state.round_number)
        after = weights, number, control, joined.state, stepped.state, state.client_controls
        measurements = collections.OrderedDict(
            client_work=worked, aggregator=joined.measurements, finalizer=stepped.measurements
        )
        both = federated_zip(ScaffoldState(*after)), federated_zip(measurements)
        if skipping.may_skip(aggregation.next):
            both = skipping.unless_short(state, *both)
        return *both, controls

    one_round = batch_statistics.suited_to(aggregation, scaffold_round)
    sent = traffic.of_round(model.weights_type, model.weights_type.trainable, clients.averaged)
    return ScaffoldProcess(initialize, one_round, population, sent.plus(control_type, control_type))


def _as_schedule(rate: float | rates.RateFn) -> rates.RateFn:
    if callable(rate):
        return rate
    constant = checks.positive(rate, "client_learning_rate")
    return lambda round_number: constant


def _named_by_place(flat: Iterable[_Item]) -> dict[str, _Item]:
    """A list of arrays would be taken for a list of clients."""
    return collections.OrderedDict((f"weight_{i}", item) for i, item in enumerate(flat))


def _initializer(
    model: Model, aggregation: AggregationProcess, finalizer: FinalizerProcess
) -> Computation:
    kind = model.weights_type.trainable
    zeros = nests.pack(kind, (np.zeros(leaf.shape, leaf.dtype) for leaf in nests.leaf_types(kind)))
    first_weights = model.initializer()

    @federated_computation
    def initialize() -> Value:
        number, control, nothing = (
            federated_value(value, SERVER)
            for value in (0, _named_by_place(structure.flatten(zeros)), ())
        )
        parts = aggregation.initialize(), finalizer.initialize()
        weights = holding_frozen(federated_eval(first_weights, SERVER))
        return federated_zip(ScaffoldState(weights, number, control, *parts, nothing))

    return initialize


def _corrected_client_fn(clients: Clients) -> ClientFn:
    """A client's result and the change of its control."""
    model, sgd = clients.model, PureOptimizer.of(build_sgdm(1.0), "client_learning_rate")

    def train_client(
        sent: tuple[Tensor, Mapping[str, Tensor]],
        weights: ModelWeights,
        own: tuple[Batches, Mapping[str, Tensor]],
    ) -> ClientOutput:
        (rate, server_control), (dataset, control) = sent, own
        shared = list(server_control.values())
        correction = [c - c_i for c, c_i in zip(shared, control.values(), strict=True)]
        hparams = {LEARNING_RATE_KEY: rate}
        update, tally = model.train(weights, dataset, sgd, hparams, 0.0, correction)
        steps = xp.astype(tally.batches, np.float32)
        length = steps * xp.astype(rate, np.float32)
        # A weight that its gradient overwrites takes no steps, so its controls stay zero.
        change = [
            xp.zeros_like(c) if place in model.overwritten else _change(fall, length, c)
            for place, (fall, c) in enumerate(zip(update, shared, strict=True))
        ]
        (result, change), report, is_dropped = clients.output(
            weights, tally, update, xp.minimum(steps, 1.0), change
        )
        return (result, _named_by_place(change)), report, is_dropped

    return train_client


def _change(fall: Tensor, length: Tensor, server_control: Tensor) -> Tensor:
    return xp.where(length > 0, fall / xp.astype(length, xp.dtype(fall)) - server_control, 0.0)
