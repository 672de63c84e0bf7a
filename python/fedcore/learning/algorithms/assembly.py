"""What the builders of training processes have in common."""

import numpy as np

from fedcore import checks
from fedcore.aggregators import (
    MeanFactory,
    UnweightedAggregationFactory,
    UnweightedMeanFactory,
    WeightedAggregationFactory,
    as_weighted_aggregator,
)
from fedcore.learning.models import statistics
from fedcore.learning.models.descriptions import ModelDescription, describe
from fedcore.learning.optimizers import build_sgdm
from fedcore.learning.optimizers.adapting import as_optimizer
from fedcore.learning.options import LoopImplementation, ModelFn, OptimizerLike
from fedcore.learning.templates import server_work
from fedcore.learning.templates.composing import compose_learning_process
from fedcore.learning.templates.processes import (
    ClientWorkProcess,
    DistributionProcess,
    LearningProcess,
)
from fedcore.templates import AggregationProcess
from fedcore.types import TensorType


def described(
    model_fn: ModelFn, loop_implementation: LoopImplementation, average_statistics: bool | None
) -> ModelDescription:
    checks.instance(loop_implementation, LoopImplementation, "loop_implementation")
    return statistics.averaging(describe(model_fn), average_statistics)


def ignoring_weights(
    factory: UnweightedAggregationFactory | None, argument: str = "model_aggregator"
) -> WeightedAggregationFactory:
    factory = UnweightedMeanFactory() if factory is None else factory
    advice = "A weighted one goes with the weighted algorithm."
    checks.instance(factory, UnweightedAggregationFactory, argument, advice)
    return as_weighted_aggregator(factory)


def aggregation_of(
    model: ModelDescription, factory: WeightedAggregationFactory | None, argument: str
) -> AggregationProcess:
    """The process for values like the trainable weights; by default, their weighted mean."""
    factory = MeanFactory() if factory is None else factory
    advice = "An unweighted one, such as a private one, goes with the unweighted algorithm."
    checks.instance(factory, WeightedAggregationFactory, argument, advice)
    return factory.create(model.weights_type.trainable, TensorType(np.float32))


def compose(
    model: ModelDescription,
    distributor: DistributionProcess | None,
    work: ClientWorkProcess,
    aggregator: WeightedAggregationFactory | AggregationProcess | None,
    server_optimizer: OptimizerLike | None,
    default_rate: float = 1.0,
) -> LearningProcess:
    if not isinstance(aggregator, AggregationProcess):
        aggregator = aggregation_of(model, aggregator, "model_aggregator")
    if server_optimizer is None:
        server_optimizer = build_sgdm(default_rate)
    optimizer = as_optimizer(server_optimizer, "server_optimizer_fn", model.keras_weights)
    return compose_learning_process(
        model.initializer(),
        distributor or server_work.build_broadcast_process(model.weights_type),
        work,
        aggregator,
        server_work.build_apply_optimizer_finalizer(optimizer, model.weights_type),
    )
