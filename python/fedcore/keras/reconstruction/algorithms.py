"""Federated reconstruction: clients rebuild their local weights, and then use the global ones."""

from collections.abc import Callable

import tensorflow as tf

from fedcore import checks
from fedcore.aggregators import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcore.keras.functions import with_autograph
from fedcore.keras.reconstruction.global_model import MetricsFn, global_model
from fedcore.keras.reconstruction.model import ReconstructionDatasetSplitFn, ReconstructionModel
from fedcore.keras.typing import LossFunction, Nest
from fedcore.learning.algorithms import assembly, evaluation
from fedcore.learning.metrics import sum_then_finalize
from fedcore.learning.metrics.signatures import Finalizers
from fedcore.learning.model import Batches, Hparams
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers import build_sgdm
from fedcore.learning.options import ClientWeighting, MetricsAggregator, OptimizerLike
from fedcore.learning.rates import RateFn
from fedcore.learning.templates import client_work
from fedcore.learning.templates.clients import ClientOutput, Clients, weight_of
from fedcore.learning.templates.processes import DistributionProcess, LearningProcess
from fedcore.templates import AggregationProcess
from fedcore.tracing.values import Value
from fedcore.types.core import member_of

_PLAIN_STEP = build_sgdm(1.0)
_SMALL_STEP = build_sgdm(0.1)


def build_fed_recon(
    model_fn: Callable[[], ReconstructionModel],
    *,
    loss_fn: Callable[[], LossFunction],
    metrics_fn: MetricsFn | None = None,
    server_optimizer_fn: OptimizerLike = _PLAIN_STEP,
    client_optimizer_fn: OptimizerLike = _SMALL_STEP,
    reconstruction_optimizer_fn: OptimizerLike = _SMALL_STEP,
    dataset_split_fn: ReconstructionDatasetSplitFn | None = None,
    client_weighting: ClientWeighting | Callable[[Nest], object] | None = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator_factory: WeightedAggregationFactory
    | UnweightedAggregationFactory
    | None = None,
    metrics_aggregator: MetricsAggregator | None = sum_then_finalize,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
) -> LearningProcess:
    """FedRecon: each client trains its local weights, then the global ones, and sends only those.

    By default a client with one batch sends nothing, since the stages take turns. With shuffled
    data, or more than one epoch in a stage, the data goes through `tf.data`, which is slower. Both
    stages also minimise the model's regularisers, and use its `compute_loss` if it has one.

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
    factory = _as_weighted_factory(model_aggregator_factory, weighting)
    model = global_model(
        model_fn, loss_fn, metrics_fn, reconstruction_optimizer_fn, dataset_split_fn
    )
    optimizer = model.client_optimizer(client_optimizer_fn, "client_optimizer_fn")

    def given_the_type(finalizers: Finalizers) -> Callable[[Value], Value]:
        build = metrics_aggregator or sum_then_finalize
        return lambda metrics: build(finalizers, member_of(metrics.type_signature))(metrics)

    clients = Clients(model, given_the_type, average_batch_statistics)

    def train_client(hparams: Hparams, weights: ModelWeights, dataset: Batches) -> ClientOutput:
        update, tally = model.train(weights, dataset, optimizer, hparams)
        if isinstance(weighting, ClientWeighting):
            weight = weight_of(weighting, tally)
        else:
            weight = tf.cast(with_autograph(weighting)(tally.metrics), tf.float32)
        return clients.output(weights, tally, update, weight)

    if client_learning_rate_fn is None:
        work = client_work.work_of(clients, train_client, ())
    else:
        work = client_work.work_by_round(clients, train_client, optimizer, client_learning_rate_fn)
    server = assembly.server_optimizer(model, server_optimizer_fn)
    return assembly.compose(model, model_distributor, work, factory, server)


def build_fed_recon_eval(
    model_fn: Callable[[], ReconstructionModel],
    *,
    loss_fn: Callable[[], LossFunction],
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
    model = global_model(
        model_fn, loss_fn, metrics_fn, reconstruction_optimizer_fn, dataset_split_fn
    )
    return evaluation.evaluation_process(model, model_distributor, metrics_aggregation_process)


def _as_weighted_factory(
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
