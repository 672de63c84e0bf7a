"""Federated evaluation."""

import collections
from collections.abc import Callable

import numpy as np

from fedcore import checks
from fedcore.aggregators import nested
from fedcore.aggregators.stateless import nothing
from fedcore.arrays.typing import Metrics
from fedcore.learning.algorithms import assembly
from fedcore.learning.metrics import SumThenFinalizeFactory
from fedcore.learning.metrics.aggregation import finalizer, uncounted
from fedcore.learning.model import Batches, Model
from fedcore.learning.models.resolving import as_model
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.options import LoopImplementation, ModelFn
from fedcore.learning.padded_labels import client_computation
from fedcore.learning.templates.composing import compose_learning_process
from fedcore.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
)
from fedcore.learning.templates.server_work import NO_STATE, build_broadcast_process
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import at_clients, at_server
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, SERVER, FederatedType, TensorType, nests
from fedcore.types.arrays import Array


def build_fed_eval(
    model_fn: ModelFn,
    model_distributor: DistributionProcess | None = None,
    metrics_aggregation_process: AggregationProcess | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> LearningProcess:
    """A process that evaluates the weights put in its state with `set_model_weights`.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        metrics_aggregation_process: From the clients' unfinalized metrics to a pair: this round's
            and all rounds'. By default, that of a `SumThenFinalizeFactory`.
        loop_implementation: Changes nothing.

    Returns:
        A process whose `metrics["client_work"]["eval"]` holds `current_round_metrics`, and
        `total_rounds_metrics`, which cover every round since `initialize`.
    """
    model = assembly.model_for(model_fn, loop_implementation)
    return evaluation_process(model, model_distributor, metrics_aggregation_process)


def build_per_client_eval(
    model_fn: ModelFn,
) -> Callable[[ModelWeights, object], dict[str, Metrics]]:
    """A function that evaluates weights at each client, in one pass over their data.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.

    Returns:
        `evaluate(weights, datasets)`. It gives each metric's name an array with a row for each
        client, in the order of `datasets`; `pandas.DataFrame` takes that as it is.

    Examples:
        >>> data = [tf.data.Dataset.from_tensors(([[1.0]], [[y]])) for y in (1.0, 3.0)]
        >>> def model_fn():
        ...     network = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        ...     return tff.learning.models.from_keras_model(network, "mse", data[0].element_spec)
        >>> weights = tff.learning.models.ModelWeights.from_model(model_fn())
        >>> tff.learning.algorithms.build_per_client_eval(model_fn)(weights, data)["loss"].tolist()
        [1.0, 9.0]
    """
    model = as_model(model_fn)
    evaluate_client = _evaluator(model)
    finalize = finalizer(model.finalizers, evaluate_client.type_signature.result)
    kind = finalize.type_signature.result
    flatten = formula(lambda metrics: list(nested.flatten(metrics, kind)), kind)

    @federated_computation(at_server(model.weights_type), at_clients(model.data_type))
    def evaluate_each_client(weights: Value, datasets: Value) -> list[Value]:
        unfinalized = federated_map(evaluate_client, (federated_broadcast(weights), datasets))
        return list(federated_map(flatten, federated_map(finalize, unfinalized)))

    def evaluate(weights: ModelWeights, datasets: object) -> dict[str, Metrics]:
        columns = evaluate_each_client(weights, datasets)
        return nests.pack(kind, map(_as_array, columns, nests.leaf_types(kind)))

    return evaluate


def _evaluator(model: Model) -> Computation:
    """From the weights and a client's data to its unfinalized metrics."""

    def evaluate_client(weights: ModelWeights, dataset: Batches) -> Metrics:
        return model.evaluate(weights, dataset).metrics

    return client_computation(model, evaluate_client, model.weights_type, model.data_type)


def _as_array(members: list[object], kind: TensorType) -> Array:
    if members:
        return np.asarray(members)
    return np.empty((0, *(size or 0 for size in kind.shape or ())), kind.dtype)


def evaluation_process(
    model: Model,
    distributor: DistributionProcess | None,
    aggregation: AggregationProcess | None,
) -> LearningProcess:
    evaluate_client = _evaluator(model)

    @federated_computation(NO_STATE, FederatedType(model.weights_type, SERVER), NO_STATE)
    def keep_weights(state: Value, weights: Value, update: Value) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, weights, nothing())

    return compose_learning_process(
        model.initializer(),
        distributor or build_broadcast_process(model.weights_type),
        _evaluation_work(model, evaluate_client, aggregation),
        _mean_of_nothing(),
        FinalizerProcess(federated_computation(nothing), keep_weights),
    )


def _evaluation_work(
    model: Model, evaluate_client: Computation, aggregation: AggregationProcess | None
) -> ClientWorkProcess:
    is_default = aggregation is None
    if aggregation is None:
        factory = SumThenFinalizeFactory(model.finalizers)
        aggregation = factory.create(evaluate_client.type_signature.result)
    checks.instance(aggregation, AggregationProcess, "metrics_aggregation_process")

    @federated_computation(
        aggregation.state_type,
        FederatedType(model.weights_type, CLIENTS),
        FederatedType(model.data_type, CLIENTS),
    )
    def client_work(
        state: Value, model_weights: Value, client_data: Value
    ) -> MeasuredProcessOutput:
        unfinalized = federated_map(evaluate_client, (model_weights, client_data))
        output = aggregation.next(state, unfinalized if is_default else uncounted(unfinalized))
        current, total = output.result
        metrics = collections.OrderedDict(current_round_metrics=current, total_rounds_metrics=total)
        return MeasuredProcessOutput(
            output.state,
            federated_value(ClientResult((), ()), CLIENTS),
            federated_zip(collections.OrderedDict(eval=metrics)),
        )

    return ClientWorkProcess(aggregation.initialize, client_work)


def _mean_of_nothing() -> AggregationProcess:
    """Has the empty state and measurements of a `MeanFactory`, as TFF's evaluation does."""

    @federated_computation
    def initialize() -> Value:
        state = collections.OrderedDict(value_sum_process=(), weight_sum_process=())
        return federated_value(state, SERVER)

    no_value = FederatedType((), CLIENTS)

    @federated_computation(initialize.type_signature.result, no_value, no_value)
    def aggregate(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
        measurements = collections.OrderedDict(mean_value=(), mean_weight=())
        return MeasuredProcessOutput(state, nothing(), federated_value(measurements, SERVER))

    return AggregationProcess(initialize, aggregate)
