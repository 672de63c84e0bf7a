"""Mime Lite: clients step with an optimizer's state that only the server updates."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedcore import checks, structure
from fedcore.aggregators import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcore.learning import finite, local, rates
from fedcore.learning.algorithms import assembly
from fedcore.learning.functions import unconverted
from fedcore.learning.models.descriptions import ModelDescription
from fedcore.learning.models.weights import ModelWeights, specs_of
from fedcore.learning.optimizers import adapting, base, build_sgdm, stepping
from fedcore.learning.optimizers.base import Optimizer, Scalar
from fedcore.learning.options import (
    ClientWeighting,
    LoopImplementation,
    MetricsAggregator,
    ModelFn,
    OptimizerLike,
)
from fedcore.learning.rates import RateFn
from fedcore.learning.templates import client_work, protection
from fedcore.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    LearningProcess,
)
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tensorflow import computation
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_eval, federated_map, federated_value, federated_zip
from fedcore.tracing.values import Value
from fedcore.types import SERVER, structure_from_tensor_type_tree
from fedcore.types.core import member_of

_REDUCE = LoopImplementation.DATASET_REDUCE
_PLAIN_STEP = build_sgdm(1.0)


def build_weighted_mime_lite(
    model_fn: ModelFn,
    base_optimizer: Optimizer[Any, Any, Any],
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
        model_fn: A function that returns a `VariableModel`, or a `FunctionalModel`.
        base_optimizer: One of `learning.optimizers`; the clients step with it.
        server_optimizer: Takes the aggregate update for a gradient.
        client_weighting: How much a client counts, in both aggregations.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, a `MeanFactory`.
        full_gradient_aggregator: Joins their gradients; by default, a `MeanFactory`. If either
            aggregator is private or secure, both must be.
        metrics_aggregator: By default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        client_learning_rate_fn: Sets the clients' rate anew in each round. It is TensorFlow code
            on the round's number, an int32 tensor that starts at 0.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.

    Returns:
        A process whose `state.client_work` is a pair: the states of `base_optimizer` and of the
        gradients' aggregation.
    """
    model = assembly.described(model_fn, loop_implementation, average_batch_statistics)
    updates, gradients = _aggregations(model, model_aggregator, full_gradient_aggregator)
    work = _work(model, base_optimizer, client_weighting, gradients, metrics_aggregator)
    if client_learning_rate_fn is not None:
        rate_at = rates.by_round(client_learning_rate_fn, "client_learning_rate_fn")
        work = _scheduled(model, work, base_optimizer, rate_at)
    server = adapting.as_optimizer(server_optimizer, "server_optimizer", model.keras_weights)
    return assembly.compose(model, model_distributor, work, updates, server)


def build_unweighted_mime_lite(
    model_fn: ModelFn,
    base_optimizer: Optimizer[Any, Any, Any],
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
    learning_rate_fn: Callable[[Any], Scalar],
    base_optimizer: Optimizer[Any, Any, Any],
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

    That function is TensorFlow code on an int32 tensor that starts at 0. `state.client_work` is a
    pair: the next round's number, and what it is without a schedule.
    """
    rate_at = rates.by_round(learning_rate_fn, "learning_rate_fn")
    model = assembly.described(model_fn, loop_implementation, average_batch_statistics)
    updates, gradients = _aggregations(model, model_aggregator, full_gradient_aggregator)
    inner = _work(model, base_optimizer, client_weighting, gradients, metrics_aggregator)
    work = _scheduled(model, inner, base_optimizer, rate_at)
    server = adapting.as_optimizer(server_optimizer, "server_optimizer", model.keras_weights)
    return assembly.compose(model, model_distributor, work, updates, server)


def _aggregations(
    model: ModelDescription,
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
class _Frozen(Optimizer[Any, Any, Any]):
    """Takes every step from the same state. Weights go in and out flat."""

    step: adapting.Step
    state: Any
    # The weights in their containers, which the state's slots have too.
    template: Any

    def initialize(self, specs: Any) -> Any:
        return ()

    @unconverted
    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        both = (structure.pack_sequence_as(self.template, flat) for flat in (weights, gradients))
        return (), tuple(structure.flatten(self.step(self.state, *both)[1]))


def _work(
    model: ModelDescription,
    optimizer: Optimizer[Any, Any, Any],
    weighting: ClientWeighting,
    aggregation: AggregationProcess,
    metrics_aggregator: MetricsAggregator | None,
) -> ClientWorkProcess:
    checks.instance(optimizer, Optimizer, "base_optimizer", "Use one of learning.optimizers.")
    checks.instance(weighting, ClientWeighting, "client_weighting")
    adapted = adapting.Adapted(optimizer, "base_optimizer", model.keras_weights)
    step, scales_loss = adapting.step_of(optimizer), model.is_mixed_float16
    loss_scale = stepping.first_loss_scale(adapted, scales_loss)
    trainable_type = model.weights_type.trainable

    def zeros() -> Any:
        return structure_from_tensor_type_tree(lambda t: tf.zeros(t.shape, t.dtype), trainable_type)

    first_state = computation(lambda: optimizer.initialize(specs_of(zeros())))

    def train_client(state: Any, weights: ModelWeights, dataset: Any) -> client_work.ClientOutput:
        start = structure.flatten(weights.trainable)
        gradient, examples, _ = local.mean_gradient(
            model.at_client(weights), start, model.keras_weights, dataset, loss_scale
        )
        frozen = dataclasses.replace(adapted, optimizer=_Frozen(step, state, weights.trainable))
        update, _, metrics = local.train(
            model.at_client(weights), start, dataset, frozen, (), 0.0, scales_loss
        )
        weight = client_work.weight_of(weighting, examples)
        result, metrics, is_dropped = client_work.screened(
            (weights.trainable,) * 2, update + gradient, weight, metrics
        )
        update, gradient = result.update
        return (ClientResult(update, result.update_weight), gradient), metrics, is_dropped

    @computation(first_state.type_signature.result, trainable_type)
    def next_state(state: Any, gradient: Any) -> Any:
        # The mean of no examples is NaN, which would stay in the state for ever.
        is_finite = finite.all_finite(structure.flatten(gradient))
        pairs = zip(
            *map(structure.flatten, (step(state, zeros(), gradient)[0], state)), strict=True
        )
        return structure.pack_sequence_as(state, [tf.where(is_finite, *pair) for pair in pairs])

    @federated_computation
    def initialize() -> Value:
        return federated_zip((federated_eval(first_state, SERVER), aggregation.initialize()))

    @federated_computation(*client_work.parameters_of(model, initialize))
    def work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        sent, metrics = client_work.run_clients(train_client, state[0], weights, client_data)
        result, gradient = sent
        joined = aggregation.next(state[1], gradient, result.update_weight)
        state = federated_zip((federated_map(next_state, (state[0], joined.result)), joined.state))
        measured = client_work.measured(model, metrics_aggregator, metrics)
        return MeasuredProcessOutput(state, result, measured)

    return ClientWorkProcess(initialize, work)


def _with_rate(optimizer: Optimizer[Any, Any, Any], state: Any, rate: Any) -> Any:
    """Adafactor keeps its rate deeper in the state, and a user's optimizer may have no hparams."""
    hparams = optimizer.get_hparams(state)
    if base.LEARNING_RATE_KEY not in base.as_mapping(hparams):
        return base.with_learning_rate(state, rate, "base_optimizer")
    return optimizer.set_hparams(state, base.with_learning_rate(hparams, rate, "base_optimizer"))


def _scheduled(
    model: ModelDescription,
    inner: ClientWorkProcess,
    optimizer: Optimizer[Any, Any, Any],
    rate_at: Computation,
) -> ClientWorkProcess:
    @computation(rate_at.type_signature.parameter, member_of(inner.state_type))
    def at_round(number: Any, state: Any) -> Any:
        return number, (_with_rate(optimizer, state[0], rate_at(number)), state[1])

    @federated_computation
    def initialize() -> Value:
        return federated_map(at_round, (federated_value(0, SERVER), inner.initialize()))

    @federated_computation(*client_work.parameters_of(model, initialize))
    def work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        output = inner.next(state[1], weights, client_data)
        state = federated_map(at_round, (rates.following(state[0]), output.state))
        return MeasuredProcessOutput(state, output.result, output.measurements)

    return ClientWorkProcess(initialize, work)
