"""The clients' part of a round of training."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore import checks, structure
from fedcore.learning import local, rates
from fedcore.learning.metrics import finalize_then_sample, sum_then_finalize
from fedcore.learning.metrics.aggregation import uncounted
from fedcore.learning.models import statistics
from fedcore.learning.models.descriptions import ModelDescription, describe
from fedcore.learning.models.functional import FunctionalModel
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers import adapting, build_sgdm, stepping
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY
from fedcore.learning.options import (
    ClientWeighting,
    LoopImplementation,
    MetricsAggregator,
    ModelFn,
    OptimizerLike,
)
from fedcore.learning.rates import RateFn
from fedcore.learning.templates import batch_statistics
from fedcore.learning.templates.processes import ClientResult, ClientWorkProcess
from fedcore.templates import MeasuredProcessOutput
from fedcore.tensorflow import computation
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation
from fedcore.tracing.dropping import federated_without
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.own_intrinsics import federated_warn
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, SERVER, FederatedType, Type
from fedcore.types.core import member_of

# What a client sends, its unfinalized metrics, and an int32 that is 1 if it was dropped.
# The first two are then zeros; see `screened`.
ClientOutput: TypeAlias = tuple[Any, Any, Any]
# TensorFlow code on what the server sent, the weights and the client's dataset.
ClientFn: TypeAlias = Callable[[Any, Any, Any], ClientOutput]

_DROPPED = (
    "This round dropped the updates of {} of its clients, because they are not finite. Look for "
    "NaN in their data, or lower the clients' learning rate."
)


class ModelWork(ClientWorkProcess):
    """Client work that knows what its weights' type does not say, such as their constraints."""

    def __init__(self, model: ModelDescription, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.traits = model.keras_weights


def build_model_delta_client_work(
    model_fn: ModelFn,
    optimizer: OptimizerLike,
    client_weighting: ClientWeighting,
    metrics_aggregator: MetricsAggregator | None = None,
    *,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    average_batch_statistics: bool | None = None,
) -> ClientWorkProcess:
    """Each client takes a step a batch, and sends how far its trainable weights fell.

    A client whose update is not finite is left out of every aggregation of the result, and the
    round warns. The mean change of BatchNormalization's statistics is the measurement `statistics`,
    which `compose_learning_process` moves into the weights.
    """
    checks.instance(loop_implementation, LoopImplementation, "loop_implementation")
    model = statistics.averaging(describe(model_fn), average_batch_statistics)
    adapted = adapting.as_optimizer(optimizer, "optimizer", model.keras_weights)
    return training_work(model, adapted, client_weighting, metrics_aggregator)


def build_functional_model_delta_client_work(
    *,
    model: FunctionalModel,
    optimizer: OptimizerLike,
    client_weighting: ClientWeighting,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    average_batch_statistics: bool | None = None,
) -> ClientWorkProcess:
    """`build_model_delta_client_work` for a `FunctionalModel`."""
    checks.instance(model, FunctionalModel, "model")
    return build_model_delta_client_work(
        model,
        optimizer,
        client_weighting,
        metrics_aggregator,
        loop_implementation=loop_implementation,
        average_batch_statistics=average_batch_statistics,
    )


def training_work(
    model: ModelDescription,
    optimizer: adapting.Adapted,
    weighting: ClientWeighting,
    metrics_aggregator: MetricsAggregator | None,
    proximal_strength: float | None = None,
    rate_fn: RateFn | None = None,
) -> ClientWorkProcess:
    """FedAvg's client work, or FedProx's if there is a `proximal_strength`."""
    checks.instance(weighting, ClientWeighting, "client_weighting")
    # As in TFF, only FedAvg of a VariableModel has the optimizer's hyperparameters for its state.
    hparams = ()
    if proximal_strength is None and not model.is_functional:
        hparams = optimizer.first_hparams()

    def train_client(hparams: Any, weights: ModelWeights, dataset: Any) -> ClientOutput:
        return trained(model, optimizer, hparams, weights, dataset, weighting, proximal_strength)

    if rate_fn is not None:
        return work_by_round(model, train_client, optimizer, rate_fn, metrics_aggregator)
    return work_of(model, train_client, hparams, metrics_aggregator)


def trained(
    model: ModelDescription,
    optimizer: adapting.Adapted,
    hparams: Any,
    weights: ModelWeights,
    dataset: Any,
    weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    proximal_strength: float | None = None,
) -> ClientOutput:
    """One client's part of FedAvg or FedProx."""
    start = structure.flatten(weights.trainable)
    update, examples, metrics = local.train(
        model.at_client(weights),
        start,
        dataset,
        optimizer,
        hparams,
        proximal_strength or 0.0,
        model.is_mixed_float16,
    )
    return screened(weights.trainable, update, weight_of(weighting, examples), metrics)


def weight_of(weighting: ClientWeighting, examples: Any) -> Any:
    return tf.cast(1.0 if weighting is ClientWeighting.UNIFORM else examples, tf.float32)


def screened(template: Any, update: Sequence[Any], weight: Any, metrics: Any) -> ClientOutput:
    """A client's output, with the flat `update` in the containers of `template`.

    A client whose update is not finite is dropped.
    """
    metrics = structure.map_structure(tf.convert_to_tensor, metrics)
    blank = structure.map_structure(lambda x: tf.zeros([], x.dtype), metrics)
    update, (weight, metrics, is_dropped) = local.unless_finite(
        update, (weight, metrics, tf.constant(0)), (0.0, blank, 1)
    )
    return ClientResult(structure.pack_sequence_as(template, update), weight), metrics, is_dropped


def gradient_work(
    model: ModelDescription,
    metrics_aggregator: MetricsAggregator | None,
    server_optimizer: OptimizerLike | None,
) -> ClientWorkProcess:
    """FedSGD's client work. `server_optimizer` is as the user gave it."""
    traits = model.keras_weights
    given = build_sgdm() if server_optimizer is None else server_optimizer
    optimizer = adapting.as_optimizer(given, "server_optimizer_fn", traits)
    loss_scale = stepping.first_loss_scale(optimizer, model.is_mixed_float16)

    def client_gradient(hparams: Any, weights: ModelWeights, dataset: Any) -> ClientOutput:
        flat = structure.flatten(weights.trainable)
        gradient, examples, metrics = local.mean_gradient(
            model.at_client(weights), flat, traits, dataset, loss_scale
        )
        return screened(weights.trainable, gradient, tf.cast(examples, tf.float32), metrics)

    return work_of(model, client_gradient, (), metrics_aggregator)


def work_of(
    model: ModelDescription,
    client_fn: ClientFn,
    first_hparams: Any,
    metrics_aggregator: MetricsAggregator | None,
) -> ClientWorkProcess:
    """Client work whose state is hyperparameters, which `client_fn` is sent."""

    @computation
    def first_state() -> Any:
        return first_hparams

    @federated_computation
    def initialize() -> Value:
        return intrinsics.federated_eval(first_state, SERVER)

    state_type = first_state.type_signature.result

    @federated_computation(*parameters_of(model, initialize))
    def client_work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        result, metrics = run_clients(client_fn, state, weights, client_data)
        return MeasuredProcessOutput(state, result, measured(model, metrics_aggregator, metrics))

    if not first_hparams:
        return ModelWork(model, initialize, client_work)
    return ModelWork(
        model,
        initialize,
        client_work,
        get_hparams_fn=computation(lambda state: state, state_type),
        set_hparams_fn=computation(lambda state, hparams: hparams, state_type, state_type),
    )


def work_by_round(
    model: ModelDescription,
    client_fn: ClientFn,
    optimizer: adapting.Adapted,
    rate_fn: RateFn,
    metrics_aggregator: MetricsAggregator | None,
) -> ClientWorkProcess:
    """As `scheduled_work`. `client_fn` is sent the rate as hyperparameters for `optimizer`."""
    rate_at = rates.by_round(rate_fn, "client_learning_rate_fn")
    if LEARNING_RATE_KEY not in (hparams := optimizer.first_hparams()):
        expected = "one with a learning_rate for client_learning_rate_fn to set"
        raise checks.invalid(optimizer.argument, expected, f"the hyperparameters {list(hparams)}")
    dtype = tf.convert_to_tensor(hparams[LEARNING_RATE_KEY]).dtype

    def train_client(rate: Any, weights: ModelWeights, dataset: Any) -> ClientOutput:
        return client_fn({LEARNING_RATE_KEY: tf.cast(rate, dtype)}, weights, dataset)

    return scheduled_work(model, train_client, rate_at, metrics_aggregator)


def scheduled_work(
    model: ModelDescription,
    client_fn: ClientFn,
    rate_at: Computation,
    metrics_aggregator: MetricsAggregator | None,
) -> ClientWorkProcess:
    """Client work whose state is the round's number. `client_fn` is sent that round's rate."""

    @federated_computation
    def initialize() -> Value:
        return intrinsics.federated_value(0, SERVER)

    @federated_computation(*parameters_of(model, initialize))
    def client_work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        rate = intrinsics.federated_map(rate_at, state)
        result, metrics = run_clients(client_fn, rate, weights, client_data)
        measurements = measured(model, metrics_aggregator, metrics, client_learning_rate=rate)
        return MeasuredProcessOutput(rates.following(state), result, measurements)

    return ModelWork(model, initialize, client_work)


def parameters_of(model: ModelDescription, initialize: Computation) -> list[Type]:
    """The types of a client work's state, weights and data."""
    at_clients = (FederatedType(kind, CLIENTS) for kind in (model.weights_type, model.data_type))
    return [initialize.type_signature.result, *at_clients]


def run_clients(
    client_fn: ClientFn, sent: Value, weights: Value, client_data: Value
) -> tuple[Value, Value]:
    """Each client's result and unfinalized metrics. `sent` goes from the server to all."""
    arguments = (intrinsics.federated_broadcast(sent), weights, client_data)
    at_client = computation(client_fn, *(member_of(value.type_signature) for value in arguments))
    result, metrics, is_dropped = intrinsics.federated_map(at_client, arguments)
    federated_warn(is_dropped, _DROPPED)
    return federated_without(result, is_dropped), federated_without(metrics, is_dropped)


def measured(
    model: ModelDescription, aggregator: MetricsAggregator | None, metrics: Value, **more: Value
) -> Value:
    """A client work's measurements: the clients' finalized `metrics`, and `more`.

    `batch_statistics.applied` takes the statistics out of them again.
    """
    if model.statistics:
        more[batch_statistics.KEY] = batch_statistics.mean_of(metrics.changes)
        metrics = metrics.metrics
    if aggregator not in (None, sum_then_finalize, finalize_then_sample):
        metrics = uncounted(metrics)
    train = (aggregator or sum_then_finalize)(model.finalizers)(metrics)
    return intrinsics.federated_zip(collections.OrderedDict(train=train, **more))
