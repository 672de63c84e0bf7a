"""FedAvg, FedProx and FedSGD."""

import math
import numbers
from typing import Any

from fedcore.aggregators import (
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from fedcore.learning.algorithms import assembly
from fedcore.learning.algorithms.personal import PersonalClients, PersonalProcess
from fedcore.learning.model import Model
from fedcore.learning.models.personal import LocalWeights
from fedcore.learning.options import (
    ClientWeighting,
    LoopImplementation,
    MetricsAggregator,
    ModelFn,
    OptimizerLike,
)
from fedcore.learning.rates import RateFn
from fedcore.learning.templates import client_work
from fedcore.learning.templates.clients import Clients
from fedcore.learning.templates.processes import (
    DistributionProcess,
    LearningProcess,
)

_REDUCE = LoopImplementation.DATASET_REDUCE


def build_weighted_fed_avg(
    model_fn: ModelFn,
    client_optimizer_fn: OptimizerLike,
    server_optimizer_fn: OptimizerLike | None = None,
    *,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
    local_weights: LocalWeights | None = None,
) -> Any:
    """Federated averaging: clients train, and the server applies the mean of their changes.

    A client whose update is not finite is left out, with a warning, and a round with no examples
    changes nothing.

    A client that is left out is in no sum, count, vote or metric, behind any aggregator; only a
    private mean keeps its divisor. Without examples, counts are 0 and ratios such as the loss are
    NaN. If the aggregate is not finite, the weights and the server optimizer's state stay, and
    `metrics["finalizer"]["update_non_finite"]` is 1. An endless dataset is a ValueError.

    Behind an aggregator that zeroes or clips, a client's batch statistics are left out, with a
    warning, if their largest change is over 256 times the median client's, rounded up to 1, 2, 4
    and so on. With `client_learning_rate_fn`, `set_hparams` does not reach the clients.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        client_optimizer_fn: Takes a step for each batch, and starts anew at each client. It is one
            of `learning.optimizers`, or an optimizer of the model's framework.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        client_weighting: Whether a client counts by its number of examples, or once.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, a `MeanFactory`.
        metrics_aggregator: From the model's finalizers to a computation on the clients' metrics;
            by default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        client_learning_rate_fn: Sets the clients' rate anew in each round. It takes the round's
            number, from 0. For a Keras model it is TensorFlow code on an int32 tensor.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.
        local_weights: From a weight's path, such as `head/bias`, to whether each client keeps its
            own. The process is then a `PersonalProcess`.

    Returns:
        A process whose `next(state, datasets)` gives the new state and the round's metrics. The
        model's are in `metrics["client_work"]["train"]`.

    Examples:
        >>> data = [tf.data.Dataset.from_tensors(([[1.0]], [[2.0]]))] * 3
        >>> def model_fn():
        ...     network = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        ...     return tff.learning.models.from_keras_model(network, "mse", data[0].element_spec)
        >>> sgd = tff.learning.optimizers.build_sgdm(0.1)
        >>> process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)
        >>> state, metrics = process.next(process.initialize(), data)
        >>> print(metrics["client_work"]["train"]["loss"])
        4.0
    """
    model = assembly.model_for(model_fn, loop_implementation)
    clients = _clients(model, metrics_aggregator, average_batch_statistics, local_weights)
    optimizer = model.client_optimizer(client_optimizer_fn, "client_optimizer_fn")
    work = client_work.training_work(
        clients, optimizer, client_weighting, None, client_learning_rate_fn
    )
    server = assembly.server_optimizer(model, server_optimizer_fn)
    return _compose_process(clients, model_distributor, work, model_aggregator, server)


def build_unweighted_fed_avg(
    model_fn: ModelFn,
    client_optimizer_fn: OptimizerLike,
    server_optimizer_fn: OptimizerLike | None = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: UnweightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    *,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
    local_weights: LocalWeights | None = None,
) -> Any:
    """FedAvg with an unweighted aggregator, such as a private one.

    Every client counts once, and one without examples sends zeros. One whose update is not finite
    is left out, but a private mean keeps its fixed divisor.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        client_optimizer_fn: Takes a step for each batch, and starts anew at each client. It is one
            of `learning.optimizers`, or an optimizer of the model's framework.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, an `UnweightedMeanFactory`.
        metrics_aggregator: From the model's finalizers to a computation on the clients' metrics;
            by default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        client_learning_rate_fn: Sets the clients' rate anew in each round. It takes the round's
            number, from 0. For a Keras model it is TensorFlow code on an int32 tensor.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.
        local_weights: From a weight's path, such as `head/bias`, to whether each client keeps its
            own. The process is then a `PersonalProcess`.

    Returns:
        A process whose `next(state, datasets)` gives the new state and the round's metrics. The
        model's are in `metrics["client_work"]["train"]`.
    """
    return build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn,
        server_optimizer_fn,
        client_weighting=ClientWeighting.UNIFORM,
        model_distributor=model_distributor,
        model_aggregator=assembly.ignoring_weights(model_aggregator),
        metrics_aggregator=metrics_aggregator,
        loop_implementation=loop_implementation,
        client_learning_rate_fn=client_learning_rate_fn,
        average_batch_statistics=average_batch_statistics,
        local_weights=local_weights,
    )


def build_weighted_fed_prox(
    model_fn: ModelFn,
    proximal_strength: float,
    client_optimizer_fn: OptimizerLike,
    server_optimizer_fn: OptimizerLike | None = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    *,
    as_published: bool = True,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
    local_weights: LocalWeights | None = None,
) -> Any:
    """FedAvg with a proximal term in each client's gradient.

    The term is the paper's, `proximal_strength * (w - w_server)`, which holds a client near the
    server's weights.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        proximal_strength: The factor of the term; 0 gives FedAvg.
        client_optimizer_fn: Takes a step for each batch, and starts anew at each client. It is one
            of `learning.optimizers`, or an optimizer of the model's framework.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        client_weighting: Whether a client counts by its number of examples, or once.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, a `MeanFactory`.
        metrics_aggregator: From the model's finalizers to a computation on the clients' metrics;
            by default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        as_published: False gives TFF 0.87's term, of the opposite sign.
        client_learning_rate_fn: Sets the clients' rate anew in each round. It takes the round's
            number, from 0. For a Keras model it is TensorFlow code on an int32 tensor.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.
        local_weights: From a weight's path, such as `head/bias`, to whether each client keeps its
            own. The process is then a `PersonalProcess`.

    Returns:
        A process whose `next(state, datasets)` gives the new state and the round's metrics. The
        model's are in `metrics["client_work"]["train"]`.
    """
    if (
        not isinstance(proximal_strength, numbers.Real)
        or not 0 <= float(proximal_strength) < math.inf
    ):
        raise ValueError(
            f"proximal_strength: expected a number of at least 0, found {proximal_strength!r}."
        )
    model = assembly.model_for(model_fn, loop_implementation)
    clients = _clients(model, metrics_aggregator, average_batch_statistics, local_weights)
    optimizer = model.client_optimizer(client_optimizer_fn, "client_optimizer_fn")
    signed_strength = float(proximal_strength if as_published else -proximal_strength)
    work = client_work.training_work(
        clients, optimizer, client_weighting, signed_strength, client_learning_rate_fn
    )
    server = assembly.server_optimizer(model, server_optimizer_fn)
    return _compose_process(clients, model_distributor, work, model_aggregator, server)


def build_unweighted_fed_prox(
    model_fn: ModelFn,
    proximal_strength: float,
    client_optimizer_fn: OptimizerLike,
    server_optimizer_fn: OptimizerLike | None = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: UnweightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    *,
    as_published: bool = True,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
    local_weights: LocalWeights | None = None,
) -> Any:
    """`build_weighted_fed_prox` with an unweighted aggregator: every client counts once.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        proximal_strength: The factor of the term; 0 gives FedAvg.
        client_optimizer_fn: Takes a step for each batch, and starts anew at each client. It is one
            of `learning.optimizers`, or an optimizer of the model's framework.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, an `UnweightedMeanFactory`.
        metrics_aggregator: From the model's finalizers to a computation on the clients' metrics;
            by default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        as_published: False gives TFF 0.87's term, of the opposite sign.
        client_learning_rate_fn: Sets the clients' rate anew in each round. It takes the round's
            number, from 0. For a Keras model it is TensorFlow code on an int32 tensor.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.
        local_weights: From a weight's path, such as `head/bias`, to whether each client keeps its
            own. The process is then a `PersonalProcess`.

    Returns:
        A process whose `next(state, datasets)` gives the new state and the round's metrics. The
        model's are in `metrics["client_work"]["train"]`.
    """
    return build_weighted_fed_prox(
        model_fn,
        proximal_strength,
        client_optimizer_fn,
        server_optimizer_fn,
        ClientWeighting.UNIFORM,
        model_distributor,
        assembly.ignoring_weights(model_aggregator),
        metrics_aggregator,
        loop_implementation,
        as_published=as_published,
        client_learning_rate_fn=client_learning_rate_fn,
        average_batch_statistics=average_batch_statistics,
        local_weights=local_weights,
    )


def build_fed_sgd(
    model_fn: ModelFn,
    server_optimizer_fn: OptimizerLike | None = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    loop_implementation: LoopImplementation = _REDUCE,
    *,
    average_batch_statistics: bool | None = None,
) -> LearningProcess:
    """One step a round along the gradient over all the clients' examples.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 0.1.
        model_distributor: Brings the weights to the clients; by default, a broadcast.
        model_aggregator: Joins the clients' updates; by default, a `MeanFactory`.
        metrics_aggregator: From the model's finalizers to a computation on the clients' metrics;
            by default, `metrics.sum_then_finalize`.
        loop_implementation: Changes nothing.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.

    Returns:
        A process whose `next(state, datasets)` gives the new state and the round's metrics. The
        model's are in `metrics["client_work"]["train"]`.
    """
    model = assembly.model_for(model_fn, loop_implementation)
    clients = Clients(model, metrics_aggregator, average_batch_statistics)
    server = assembly.server_optimizer(model, server_optimizer_fn, default_rate=0.1)
    work = client_work.gradient_work(clients, server)
    return assembly.compose(model, model_distributor, work, model_aggregator, server)


def _clients(
    model: Model,
    metrics_aggregator: MetricsAggregator | None,
    average_batch_statistics: bool | None,
    local_weights: LocalWeights | None,
) -> Clients:
    if local_weights is None:
        return Clients(model, metrics_aggregator, average_batch_statistics)
    return PersonalClients(model, metrics_aggregator, average_batch_statistics, local_weights)


def _compose_process(clients: Clients, *parts: Any) -> LearningProcess | PersonalProcess:
    if isinstance(clients, PersonalClients):
        return PersonalProcess(clients, *parts)
    return assembly.compose(clients.model, *parts)
