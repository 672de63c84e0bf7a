"""The clients' part of a round of training."""

from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from fedcore import checks
from fedcore.arrays import Tensor, xp
from fedcore.learning import models, rates
from fedcore.learning.model import AnyOptimizer, Batches, ClientOptimizer, Hparams, Model
from fedcore.learning.models.resolving import as_model, refuse_other_frameworks
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY
from fedcore.learning.options import (
    ClientWeighting,
    LoopImplementation,
    MetricsAggregator,
    ModelFn,
    OptimizerLike,
)
from fedcore.learning.rates import RateFn
from fedcore.learning.templates.clients import ClientFn, ClientOutput, Clients, weight_of
from fedcore.learning.templates.processes import ClientWorkProcess
from fedcore.runtime.formulas import formula
from fedcore.templates import MeasuredProcessOutput
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.values import Value
from fedcore.types import SERVER

if TYPE_CHECKING:
    from fedcore.keras.models.functional import FunctionalModel


class ModelWork(ClientWorkProcess):
    """Client work that knows what its weights' type does not say, such as their constraints."""

    _takes_only_sequences = False

    def __init__(self, model: Model, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model = model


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
    clients = Clients(as_model(model_fn), metrics_aggregator, average_batch_statistics)
    adapted = clients.model.client_optimizer(optimizer, "optimizer")
    return training_work(clients, adapted, client_weighting)


def build_functional_model_delta_client_work(
    *,
    model: "FunctionalModel",
    optimizer: OptimizerLike,
    client_weighting: ClientWeighting,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    average_batch_statistics: bool | None = None,
) -> ClientWorkProcess:
    """`build_model_delta_client_work` for a `FunctionalModel`."""
    refuse_other_frameworks(model, "model", "build_functional_model_delta_client_work")
    checks.instance(model, models.FunctionalModel, "model")
    return build_model_delta_client_work(
        model,
        optimizer,
        client_weighting,
        metrics_aggregator,
        loop_implementation=loop_implementation,
        average_batch_statistics=average_batch_statistics,
    )


def training_work(
    clients: Clients,
    optimizer: ClientOptimizer,
    weighting: ClientWeighting,
    proximal_strength: float | None = None,
    rate_fn: RateFn | None = None,
) -> ClientWorkProcess:
    """FedAvg's client work, or FedProx's if there is a `proximal_strength`."""
    client_fn = training(clients, optimizer, weighting, proximal_strength or 0.0)
    if rate_fn is not None:
        return work_by_round(clients, client_fn, optimizer, rate_fn)
    # As in TFF, FedProx has no state.
    has_state = proximal_strength is None and clients.model.keeps_hparams
    return work_of(clients, client_fn, optimizer.hparams if has_state else ())


def training(
    clients: Clients,
    optimizer: ClientOptimizer,
    weighting: ClientWeighting,
    proximal_strength: float = 0.0,
) -> ClientFn:
    """One client's part of FedAvg or FedProx."""
    checks.instance(weighting, ClientWeighting, "client_weighting")

    def train_client(hparams: Hparams, weights: ModelWeights, dataset: Batches) -> ClientOutput:
        update, tally = clients.model.train(weights, dataset, optimizer, hparams, proximal_strength)
        return clients.output(weights, tally, update, weight_of(weighting, tally))

    return train_client


def gradient_work(clients: Clients, server_optimizer: AnyOptimizer) -> ClientWorkProcess:
    """FedSGD's client work."""

    def client_gradient(hparams: Hparams, weights: ModelWeights, dataset: Batches) -> ClientOutput:
        gradient, tally = clients.model.gradient(weights, dataset, server_optimizer)
        weight = weight_of(ClientWeighting.NUM_EXAMPLES, tally)
        return clients.output(weights, tally, gradient, weight)

    return work_of(clients, client_gradient, ())


def work_of(clients: Clients, client_fn: ClientFn, first_hparams: Hparams) -> ClientWorkProcess:
    """Client work whose state is hyperparameters, which `client_fn` is sent."""

    @formula
    def first_state() -> Hparams:
        return first_hparams

    @federated_computation
    def initialize() -> Value:
        return intrinsics.federated_eval(first_state, SERVER)

    state_type = first_state.type_signature.result

    @federated_computation(*clients.parameters(initialize))
    def client_work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        result, reports = clients.run(client_fn, state, weights, client_data)
        return MeasuredProcessOutput(state, result, clients.measurements(reports))

    if not first_hparams:
        return ModelWork(clients.model, initialize, client_work)
    return ModelWork(
        clients.model,
        initialize,
        client_work,
        get_hparams_fn=formula(lambda state: state, state_type),
        set_hparams_fn=formula(lambda state, hparams: hparams, state_type, state_type),
    )


def work_by_round(
    clients: Clients, client_fn: ClientFn, optimizer: ClientOptimizer, rate_fn: RateFn
) -> ClientWorkProcess:
    """As `scheduled_work`, with the rate in the dtype of that of `optimizer`."""
    rate_at = rates.by_round(clients.model, rate_fn, "client_learning_rate_fn")
    if LEARNING_RATE_KEY not in (hparams := optimizer.hparams):
        expected = "one with a learning_rate for client_learning_rate_fn to set"
        raise checks.invalid(optimizer.argument, expected, f"the hyperparameters {list(hparams)}")
    return scheduled_work(clients, client_fn, rate_at, rates.dtype_for(hparams[LEARNING_RATE_KEY]))


def scheduled_work(
    clients: Clients, client_fn: ClientFn, rate_at: Computation, dtype: DTypeLike | None = None
) -> ClientWorkProcess:
    """Client work whose state is the round's number. `client_fn` is sent that round's rate."""

    def train_client(rate: Tensor, weights: ModelWeights, dataset: Batches) -> ClientOutput:
        return client_fn({LEARNING_RATE_KEY: xp.asarray(rate, dtype)}, weights, dataset)

    @federated_computation
    def initialize() -> Value:
        return intrinsics.federated_value(0, SERVER)

    @federated_computation(*clients.parameters(initialize))
    def client_work(state: Value, weights: Value, client_data: Value) -> MeasuredProcessOutput:
        rate = intrinsics.federated_map(rate_at, state)
        result, reports = clients.run(train_client, rate, weights, client_data)
        measurements = clients.measurements(reports, client_learning_rate=rate)
        return MeasuredProcessOutput(rates.next_round_number(state), result, measurements)

    return ModelWork(clients.model, initialize, client_work)
