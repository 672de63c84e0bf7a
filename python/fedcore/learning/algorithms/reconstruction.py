"""Federated reconstruction: clients rebuild their local weights, and then use the global ones."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from fedcore import checks, structure
from fedcore.aggregators import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcore.learning import local
from fedcore.learning.algorithms import assembly, evaluation
from fedcore.learning.functions import with_autograph
from fedcore.learning.metrics import sum_then_finalize
from fedcore.learning.models import statistics
from fedcore.learning.models.client_models import ClientModel
from fedcore.learning.models.reconstruction import ReconstructionDatasetSplitFn, ReconstructionModel
from fedcore.learning.models.reconstruction_clients import Stages
from fedcore.learning.models.reconstruction_descriptions import MetricsFn, describe_reconstruction
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers import build_sgdm
from fedcore.learning.optimizers.adapting import as_optimizer
from fedcore.learning.options import ClientWeighting, MetricsAggregator, OptimizerLike
from fedcore.learning.rates import RateFn
from fedcore.learning.templates import client_work
from fedcore.learning.templates.processes import DistributionProcess, LearningProcess
from fedcore.templates import AggregationProcess
from fedcore.tracing.values import Value
from fedcore.types.core import member_of

_PLAIN_STEP = build_sgdm(1.0)
_SMALL_STEP = build_sgdm(0.1)


def build_fed_recon(
    model_fn: Callable[[], ReconstructionModel],
    *,
    loss_fn: Callable[[], Any],
    metrics_fn: MetricsFn | None = None,
    server_optimizer_fn: OptimizerLike = _PLAIN_STEP,
    client_optimizer_fn: OptimizerLike = _SMALL_STEP,
    reconstruction_optimizer_fn: OptimizerLike = _SMALL_STEP,
    dataset_split_fn: ReconstructionDatasetSplitFn | None = None,
    client_weighting: ClientWeighting | Callable[[Any], Any] | None = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator_factory: WeightedAggregationFactory
    | UnweightedAggregationFactory
    | None = None,
    metrics_aggregator: MetricsAggregator | None = sum_then_finalize,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
) -> LearningProcess:
    """FedRecon: each client trains its local weights, then the global ones, and sends only those.

    Args:
        model_fn: A function that builds a new `ReconstructionModel` on each call.
        loss_fn: A function that returns a Keras loss, for both stages.
        metrics_fn: A function that returns a list of new Keras metrics, for the second stage.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        client_optimizer_fn: Trains the global weights; by default, SGD at a rate of 0.1.
        reconstruction_optimizer_fn: Trains the local weights; by default, the same.
        dataset_split_fn: From a client's dataset to one for each stage. By default, they take
            turns at the batches. See `ReconstructionModel.build_dataset_split_fn`.
        client_weighting: A `ClientWeighting`, or a function from a client's unfinalized metrics
            to its weight. By default, it is the number of examples in the second stage.
        model_distributor: Brings the global weights to the clients; by default, a broadcast.
        model_aggregator_factory: Joins the clients' updates; by default, a `MeanFactory`. An
            unweighted one needs `ClientWeighting.UNIFORM`.
        metrics_aggregator: From the finalizers and the unfinalized metrics' type to a computation.
        client_learning_rate_fn: Sets the rate of `client_optimizer_fn` anew in each round.
            It is TensorFlow code on the round's number, an int32 tensor that starts at 0.
        average_batch_statistics: False keeps the global layers' batch statistics from the server.

    Returns:
        A process whose model weights are the global ones. `metrics["client_work"]["train"]` holds
        those of `metrics_fn` and `loss`, the mean of the second stage's batches' losses.
    """
    weighting = ClientWeighting.NUM_EXAMPLES if client_weighting is None else client_weighting
    if not callable(weighting):
        checks.instance(weighting, ClientWeighting, "client_weighting")
    factory = _weighted(model_aggregator_factory, weighting)
    task = _Task(model_fn, loss_fn, metrics_fn, reconstruction_optimizer_fn, dataset_split_fn)
    model = statistics.averaging(task.model, average_batch_statistics)
    optimizer = as_optimizer(client_optimizer_fn, "client_optimizer_fn", model.keras_weights)

    def train_client(sent: Any, weights: ModelWeights, dataset: Any) -> client_work.ClientOutput:
        stages, rest = task.reconstructed(weights, dataset)
        client_model = statistics.reporting(model, stages, weights)
        start = structure.flatten(weights.trainable)
        update, examples, metrics = local.train(
            client_model, start, rest, optimizer, sent, 0.0, model.is_mixed_float16
        )
        if isinstance(weighting, ClientWeighting):
            weight = client_work.weight_of(weighting, examples)
        else:
            own = metrics.metrics if model.statistics else metrics
            weight = tf.cast(with_autograph(weighting)(own), tf.float32)
        return client_work.screened(weights.trainable, update, weight, metrics)

    def given_the_type(finalizers: Any) -> Callable[[Value], Value]:
        build = metrics_aggregator or sum_then_finalize
        return lambda metrics: build(finalizers, member_of(metrics.type_signature))(metrics)

    if client_learning_rate_fn is None:
        work = client_work.work_of(model, train_client, (), given_the_type)
    else:
        work = client_work.work_by_round(
            model, train_client, optimizer, client_learning_rate_fn, given_the_type
        )
    return assembly.compose(model, model_distributor, work, factory, server_optimizer_fn)


def build_fed_recon_eval(
    model_fn: Callable[[], ReconstructionModel],
    *,
    loss_fn: Callable[[], Any],
    metrics_fn: MetricsFn | None = None,
    reconstruction_optimizer_fn: OptimizerLike = _SMALL_STEP,
    dataset_split_fn: ReconstructionDatasetSplitFn | None = None,
    model_distributor: DistributionProcess | None = None,
    metrics_aggregation_process: AggregationProcess | None = None,
) -> LearningProcess:
    """Each client reconstructs its local weights, and evaluates the model on its other data.

    The arguments are as in `build_fed_recon`; `metrics_aggregation_process` and the result are as
    in `build_fed_eval`. Put the global weights in the state with `set_model_weights`.
    """
    task = _Task(model_fn, loss_fn, metrics_fn, reconstruction_optimizer_fn, dataset_split_fn)

    def evaluate_client(weights: ModelWeights, dataset: Any) -> Any:
        client_model, rest = task.reconstructed(weights, dataset)
        return local.evaluate(client_model, structure.flatten(weights.trainable), rest)

    return evaluation.evaluation_process(
        task.model, evaluate_client, model_distributor, metrics_aggregation_process
    )


def _weighted(
    factory: WeightedAggregationFactory | UnweightedAggregationFactory | None, weighting: object
) -> WeightedAggregationFactory | None:
    if factory is None or isinstance(factory, WeightedAggregationFactory):
        return factory
    if not isinstance(factory, UnweightedAggregationFactory):
        raise checks.mismatch("model_aggregator_factory", "a factory", checks.brief(factory))
    if weighting is not ClientWeighting.UNIFORM:
        expected = "ClientWeighting.UNIFORM for an unweighted aggregator"
        raise checks.invalid("client_weighting", expected, weighting)
    return assembly.ignoring_weights(factory)


class _Task:
    """The first stage, which training and evaluation share."""

    def __init__(
        self,
        model_fn: Callable[[], ReconstructionModel],
        loss_fn: Callable[[], Any],
        metrics_fn: MetricsFn | None,
        optimizer: OptimizerLike,
        split: ReconstructionDatasetSplitFn | None,
    ) -> None:
        self.model, traits = describe_reconstruction(model_fn, loss_fn, metrics_fn)
        self._optimizer = as_optimizer(optimizer, "reconstruction_optimizer_fn", traits)
        self._split = split or ReconstructionModel.build_dataset_split_fn(split_dataset=True)
        checks.function(self._split, "dataset_split_fn")

    def reconstructed(self, weights: ModelWeights, dataset: Any) -> tuple[ClientModel, Any]:
        """The client's model of the global weights, and its data for the second stage."""
        both = self._split(dataset)
        if not isinstance(both, tuple | list) or len(both) != 2:
            raise checks.mismatch("dataset_split_fn, result", "two datasets", checks.brief(both))
        stages = cast(Stages, self.model.at_client(weights))
        values: Sequence[Any] = stages.first_local()
        state = stages.first_state
        if values:
            values, state, _ = local.descend(
                stages, values, both[0], self._optimizer, (), 0.0, self.model.is_mixed_float16
            )
        stages.fix_local(values, state)
        return stages, both[1]
