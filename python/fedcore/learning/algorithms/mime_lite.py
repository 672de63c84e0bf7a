"""Mime Lite: clients step with an optimizer's state that only the server updates."""

import dataclasses
from collections.abc import Sequence

from fedcore import checks, structure
from fedcore.aggregators import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcore.arrays import xp
from fedcore.arrays.typing import Specs, State, Tensor, Weights
from fedcore.learning import finite, rates
from fedcore.learning.algorithms import assembly
from fedcore.learning.model import AnyOptimizer, Batches, Hparams, Model, PureOptimizer
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers import base, build_sgdm
from fedcore.learning.optimizers.base import Optimizer, unconverted
from fedcore.learning.options import (
    ClientWeighting,
    LoopImplementation,
    MetricsAggregator,
    ModelFn,
    OptimizerLike,
)
from fedcore.learning.rates import RateFn
from fedcore.learning.templates import protection
from fedcore.learning.templates.clients import ClientOutput, Clients, weight_of
from fedcore.learning.templates.processes import (
    ClientWorkProcess,
    DistributionProcess,
    LearningProcess,
)
from fedcore.learning.templates.server_work import specs_of
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_eval, federated_map, federated_value, federated_zip
from fedcore.tracing.values import Value
from fedcore.types import SERVER
from fedcore.types.core import member_of

_REDUCE = LoopImplementation.DATASET_REDUCE
_PLAIN_STEP = build_sgdm(1.0)


def build_weighted_mime_lite(
    model_fn: ModelFn,
    base_optimizer: AnyOptimizer,
    server_optimizer: OptimizerLike = _PLAIN_STEP,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: WeightedAggregationFactory | None = None,
    full_gradient_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    *,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
) -> LearningProcess:
    """FedAvg in which every local step starts from the same momentum, or other optimizer state.

    A client reads its data twice: for its gradient at the server's weights, and to train. The
    server updates the state with the aggregate of those gradients.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        base_optimizer: What clients step with: one of `learning.optimizers`, or optax's for JAX.
        server_optimizer: Takes the aggregate update for a gradient.
        client_weighting: How much a client counts, in both aggregations.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, a `MeanFactory`.
        full_gradient_aggregator: Joins their gradients; by default, a `MeanFactory`. If either
            aggregator is private or secure, both must be.
        metrics_aggregator: By default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        client_learning_rate_fn: Sets the clients' rate anew in each round. It takes the round's
            number, from 0. For a Keras model it is TensorFlow code on an int32 tensor.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.

    Returns:
        A process whose `state.client_work` is a pair: the states of `base_optimizer` and of the
        gradients' aggregation.
    """
    model = assembly.model_for(model_fn, loop_implementation)
    clients = Clients(model, metrics_aggregator, average_batch_statistics)
    updates, gradients = _aggregations(model, model_aggregator, full_gradient_aggregator)
    base_optimizer = model.as_optimizer(base_optimizer)
    work = _work(clients, base_optimizer, client_weighting, gradients)
    if client_learning_rate_fn is not None:
        rate_at = rates.by_round(model, client_learning_rate_fn, "client_learning_rate_fn")
        work = _work_with_schedule(clients, work, base_optimizer, rate_at)
    server = model.server_optimizer(server_optimizer, "server_optimizer")
    process = assembly.compose(model, model_distributor, work, updates, server)
    return _sending_more(process, model, base_optimizer)


def build_unweighted_mime_lite(
    model_fn: ModelFn,
    base_optimizer: AnyOptimizer,
    server_optimizer: OptimizerLike = _PLAIN_STEP,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: UnweightedAggregationFactory | None = None,
    full_gradient_aggregator: UnweightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    *,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
) -> LearningProcess:
    """`build_weighted_mime_lite` with unweighted aggregators: every client counts once."""
    return build_weighted_mime_lite(
        model_fn,
        base_optimizer,
        server_optimizer,
        ClientWeighting.UNIFORM,
        model_distributor,
        assembly.ignoring_weights(model_aggregator),
        assembly.ignoring_weights(full_gradient_aggregator, "full_gradient_aggregator"),
        metrics_aggregator,
        loop_implementation,
        client_learning_rate_fn=client_learning_rate_fn,
        average_batch_statistics=average_batch_statistics,
    )


def build_mime_lite_with_optimizer_schedule(
    model_fn: ModelFn,
    learning_rate_fn: RateFn,
    base_optimizer: AnyOptimizer,
    server_optimizer: OptimizerLike = _PLAIN_STEP,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: WeightedAggregationFactory | None = None,
    full_gradient_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    *,
    average_batch_statistics: bool | None = None,
) -> LearningProcess:
    """`build_weighted_mime_lite`, with `base_optimizer` at the rate `learning_rate_fn(round)`.

    That function is as `client_learning_rate_fn` there. `state.client_work` is a pair: the next
    round's number, and what it is without a schedule.
    """
    model = assembly.model_for(model_fn, loop_implementation)
    clients = Clients(model, metrics_aggregator, average_batch_statistics)
    rate_at = rates.by_round(model, learning_rate_fn, "learning_rate_fn")
    updates, gradients = _aggregations(model, model_aggregator, full_gradient_aggregator)
    base_optimizer = model.as_optimizer(base_optimizer)
    inner = _work(clients, base_optimizer, client_weighting, gradients)
    work = _work_with_schedule(clients, inner, base_optimizer, rate_at)
    server = model.server_optimizer(server_optimizer, "server_optimizer")
    process = assembly.compose(model, model_distributor, work, updates, server)
    return _sending_more(process, model, base_optimizer)


def _sending_more(process: LearningProcess, model: Model, base: AnyOptimizer) -> LearningProcess:
    """A client also receives the optimizer's slots, and sends its gradient."""
    trainable = model.weights_type.trainable
    at_server = model.callable_optimizer(base)
    first_state = model.server_computation(lambda: at_server.initialize(specs_of(trainable)))
    if process._traffic is not None:
        process._traffic = process._traffic.plus(first_state.type_signature.result, trainable)
    return process


def _aggregations(
    model: Model,
    of_updates: WeightedAggregationFactory | None,
    of_gradients: WeightedAggregationFactory | None,
) -> list[AggregationProcess]:
    """Updates and gradients tell the server equally much, so both need the same protection."""
    factories = {"model_aggregator": of_updates, "full_gradient_aggregator": of_gradients}
    made = {name: assembly.aggregation_of(model, x, name) for name, x in factories.items()}
    for word, has_it in (("private", protection.is_private), ("secure", protection.is_secure)):
        protected = [name for name, process in made.items() if has_it(process)]
        if len(protected) == 1:
            (plain,) = made.keys() - protected
            advice = "Clients send both their updates and their gradients."
            expected = f"a {word} one, as {protected[0]} is"
            raise checks.invalid(plain, expected, "one that is not", advice)
    return list(made.values())


@dataclasses.dataclass(frozen=True, eq=False)
class _Frozen(Optimizer[State, Weights, Hparams]):
    """Takes every step from the same state. Weights go in and out flat."""

    optimizer: AnyOptimizer
    state: State
    # A nest in the weights' containers, which the state's slots have too.
    template: Specs

    def initialize(self, specs: Specs) -> tuple[()]:
        return ()

    def next(
        self, state: State, weights: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> tuple[tuple[()], tuple[Tensor, ...]]:
        stepped = self.optimizer.next(
            self.state, self._pack_weights(weights), self._pack_weights(gradients)
        )
        return (), self._flat(stepped[1])

    @unconverted
    def _pack_weights(self, flat: Sequence[Tensor]) -> Weights:
        return structure.pack_sequence_as(self.template, flat)

    @unconverted
    def _flat(self, weights: Weights) -> tuple[Tensor, ...]:
        return tuple(structure.flatten(weights))


def _work(
    clients: Clients,
    optimizer: AnyOptimizer,
    weighting: ClientWeighting,
    aggregation: AggregationProcess,
) -> ClientWorkProcess:
    checks.instance(optimizer, Optimizer, "base_optimizer", "Use one of learning.optimizers.")
    checks.instance(weighting, ClientWeighting, "client_weighting")
    model = clients.model
    at_server = model.callable_optimizer(optimizer)
    specs = specs_of(model.weights_type.trainable)
    first_state = model.server_computation(lambda: at_server.initialize(specs))

    def start(hparams: Hparams, flat_specs: Specs) -> tuple[AnyOptimizer, State]:
        return _Frozen(optimizer, hparams["state"], specs), ()

    frozen = PureOptimizer("base_optimizer", {}, start)

    def train_client(state: State, weights: ModelWeights, dataset: Batches) -> ClientOutput:
        gradient, _ = model.gradient(weights, dataset, optimizer)
        update, tally = model.train(weights, dataset, frozen, {"state": state})
        (result, gradient), report, is_dropped = clients.output(
            weights, tally, update, weight_of(weighting, tally), gradient
        )
        return (result, structure.pack_sequence_as(weights.trainable, gradient)), report, is_dropped

    def moved_state(state: State, gradient: Weights) -> State:
        # The mean of no examples is NaN, which would stay in the state for ever.
        is_finite = finite.all_finite(structure.flatten(gradient))
        moved, _ = at_server.next(state, structure.map_structure(xp.zeros_like, gradient), gradient)
        pairs = zip(structure.flatten(moved), structure.flatten(state), strict=True)
        return structure.pack_sequence_as(state, [xp.where(is_finite, *pair) for pair in pairs])

    next_state = model.server_computation(
        moved_state, first_state.type_signature.result, model.weights_type.trainable
    )

    @federated_computation
    def initialize() -> Value:
        return federated_zip((federated_eval(first_state, SERVER), aggregation.initialize()))

    @federated_computation(*clients.parameters(initialize))
    def work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        sent, reports = clients.run(train_client, state[0], weights, client_data)
        result, gradient = sent
        joined = aggregation.next(state[1], gradient, result.update_weight)
        state = federated_zip((federated_map(next_state, (state[0], joined.result)), joined.state))
        return MeasuredProcessOutput(state, result, clients.measurements(reports))

    return ClientWorkProcess(initialize, work)


def _with_rate(optimizer: AnyOptimizer, state: State, rate: Tensor) -> State:
    """Adafactor keeps its rate deeper in the state, and a user's optimizer may have no hparams."""
    hparams = optimizer.get_hparams(state)
    if base.LEARNING_RATE_KEY not in base.as_mapping(hparams):
        return base.with_learning_rate(state, rate, "base_optimizer")
    return optimizer.set_hparams(state, base.with_learning_rate(hparams, rate, "base_optimizer"))


def _work_with_schedule(
    clients: Clients, inner: ClientWorkProcess, optimizer: AnyOptimizer, rate_at: Computation
) -> ClientWorkProcess:
    at_server = clients.model.callable_optimizer(optimizer)

    def with_rate(number: Tensor, state: State) -> tuple[Tensor, State]:
        return number, (_with_rate(at_server, state[0], rate_at(number)), state[1])

    at_round = clients.model.server_computation(
        with_rate, rate_at.type_signature.parameter, member_of(inner.state_type)
    )

    @federated_computation
    def initialize() -> Value:
        return federated_map(at_round, (federated_value(0, SERVER), inner.initialize()))

    @federated_computation(*clients.parameters(initialize))
    def work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        output = inner.next(state[1], weights, client_data)
        state = federated_map(at_round, (rates.next_round_number(state[0]), output.state))
        return MeasuredProcessOutput(state, output.result, output.measurements)

    return ClientWorkProcess(initialize, work)
