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
from fedcore.learning.model import AnyOptimizer, Model
from fedcore.learning.models.resolving import as_model
from fedcore.learning.optimizers import build_sgdm
from fedcore.learning.options import LoopImplementation, ModelFn, OptimizerLike
from fedcore.learning.templates import server_work
from fedcore.learning.templates.composing import compose_learning_process
from fedcore.learning.templates.processes import (
    ClientWorkProcess,
    DistributionProcess,
    LearningProcess,
)
from fedcore.templates import AggregationProcess
from fedcore.types import TensorType, Type


def model_for(model_fn: ModelFn, loop_implementation: LoopImplementation) -> Model:
    checks.instance(loop_implementation, LoopImplementation, "loop_implementation")
    return as_model(model_fn)


def server_optimizer(
    model: Model,
    given: OptimizerLike | None,
    argument: str = "server_optimizer_fn",
    default_rate: float = 1.0,
) -> AnyOptimizer:
    return model.server_optimizer(build_sgdm(default_rate) if given is None else given, argument)


def ignoring_weights(
    factory: UnweightedAggregationFactory | None, argument: str = "model_aggregator"
) -> WeightedAggregationFactory:
    factory = UnweightedMeanFactory() if factory is None else factory
    advice = "A weighted one goes with the weighted algorithm."
    checks.instance(factory, UnweightedAggregationFactory, argument, advice)
    return as_weighted_aggregator(factory)


def aggregation_of(
    model: Model,
    factory: WeightedAggregationFactory | None,
    argument: str,
    kind: Type | None = None,
) -> AggregationProcess:
    """For values of `kind`, or like the trainable weights; by default, their weighted mean."""
    factory = MeanFactory() if factory is None else factory
    advice = "An unweighted one, such as a private one, goes with the unweighted algorithm."
    checks.instance(factory, WeightedAggregationFactory, argument, advice)
    return factory.create(
        model.weights_type.trainable if kind is None else kind, TensorType(np.float32)
    )


def compose(
    model: Model,
    distributor: DistributionProcess | None,
    work: ClientWorkProcess,
    aggregator: WeightedAggregationFactory | AggregationProcess | None,
    optimizer: AnyOptimizer,
) -> LearningProcess:
    if not isinstance(aggregator, AggregationProcess):
        aggregator = aggregation_of(model, aggregator, "model_aggregator")
    return compose_learning_process(
        model.initializer(),
        distributor or server_work.build_broadcast_process(model.weights_type),
        work,
        aggregator,
        server_work.optimizer_finalizer(model, optimizer, model.weights_type),
    )
