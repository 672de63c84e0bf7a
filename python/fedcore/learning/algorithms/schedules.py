"""FedAvg with a learning rate for each round."""

from collections.abc import Callable
from typing import Any

from fedcore import checks
from fedcore.aggregators import WeightedAggregationFactory
from fedcore.learning import rates
from fedcore.learning.algorithms import assembly
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers.adapting import Adapted
from fedcore.learning.optimizers.base import Optimizer, Scalar
from fedcore.learning.options import LoopImplementation, MetricsAggregator, ModelFn, OptimizerLike
from fedcore.learning.templates import client_work
from fedcore.learning.templates.processes import (
    DistributionProcess,
    LearningProcess,
)


def build_weighted_fed_avg_with_optimizer_schedule(
    model_fn: ModelFn,
    client_learning_rate_fn: Callable[[Any], Scalar],
    client_optimizer_fn: Callable[[Any], Optimizer[Any, Any, Any]],
    server_optimizer_fn: OptimizerLike | None = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    *,
    average_batch_statistics: bool | None = None,
) -> LearningProcess:
    """`build_weighted_fed_avg`, with the clients' learning rate a function of the round.

    Args:
        model_fn: A function that returns a `VariableModel`, or a `FunctionalModel`.
        client_learning_rate_fn: TensorFlow code from the round's number, an int32 tensor that
            starts at 0, to the rate.
        client_optimizer_fn: From that rate, as a tensor, to one of `learning.optimizers`.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, a `MeanFactory`.
        metrics_aggregator: By default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.

    Returns:
        A process whose `state.client_work` is the next round's number, and whose
        `metrics["client_work"]` holds `train` and `client_learning_rate`.
    """
    rate_at = rates.by_round(client_learning_rate_fn, "client_learning_rate_fn")
    checks.function(client_optimizer_fn, "client_optimizer_fn")
    model = assembly.described(model_fn, loop_implementation, average_batch_statistics)

    def train_client(rate: Any, weights: ModelWeights, dataset: Any) -> client_work.ClientOutput:
        made = client_optimizer_fn(rate)
        advice = "Use one of learning.optimizers, such as build_sgdm."
        checks.instance(made, Optimizer, "client_optimizer_fn, result", advice)
        optimizer = Adapted(made, "client_optimizer_fn", model.keras_weights)
        return client_work.trained(model, optimizer, (), weights, dataset)

    process = client_work.scheduled_work(model, train_client, rate_at, metrics_aggregator)
    return assembly.compose(
        model, model_distributor, process, model_aggregator, server_optimizer_fn
    )
