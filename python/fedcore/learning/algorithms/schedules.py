"""FedAvg with a learning rate for each round."""

from collections.abc import Callable
from typing import Any

from fedcore import checks
from fedcore.aggregators import WeightedAggregationFactory
from fedcore.arrays.typing import Specs, State
from fedcore.learning import rates
from fedcore.learning.algorithms import assembly
from fedcore.learning.model import AnyOptimizer, Hparams, PureOptimizer
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY, Optimizer
from fedcore.learning.options import (
    ClientWeighting,
    LoopImplementation,
    MetricsAggregator,
    ModelFn,
    OptimizerLike,
)
from fedcore.learning.templates import client_work
from fedcore.learning.templates.clients import Clients
from fedcore.learning.templates.processes import (
    DistributionProcess,
    LearningProcess,
)


def build_weighted_fed_avg_with_optimizer_schedule(
    model_fn: ModelFn,
    client_learning_rate_fn: rates.RateFn,
    client_optimizer_fn: Callable[[Any], AnyOptimizer],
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
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        client_learning_rate_fn: From the round's number, which starts at 0, to the rate. For a
            Keras model it is TensorFlow code on an int32 tensor.
        client_optimizer_fn: From that rate, as a tensor, to one of `learning.optimizers`, or for a
            JAX model of optax's.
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
    model = assembly.model_for(model_fn, loop_implementation)
    clients = Clients(model, metrics_aggregator, average_batch_statistics)
    rate_at = rates.by_round(model, client_learning_rate_fn, "client_learning_rate_fn")
    checks.function(client_optimizer_fn, "client_optimizer_fn")

    def start(hparams: Hparams, specs: Specs) -> tuple[AnyOptimizer, State]:
        made = model.as_optimizer(client_optimizer_fn(hparams[LEARNING_RATE_KEY]))
        advice = "Use one of learning.optimizers, such as build_sgdm."
        checks.instance(made, Optimizer, "client_optimizer_fn, result", advice)
        return made, made.initialize(specs)

    optimizer = PureOptimizer("client_optimizer_fn", {}, start)
    client_fn = client_work.training(clients, optimizer, ClientWeighting.NUM_EXAMPLES)
    work = client_work.scheduled_work(clients, client_fn, rate_at)
    server = assembly.server_optimizer(model, server_optimizer_fn)
    return assembly.compose(model, model_distributor, work, model_aggregator, server)
