"""Mini-batch k-means, in which a round's clients are the batch."""

import collections
import math
import random
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from fedcore import checks
from fedcore.aggregators import SumFactory, UnweightedAggregationFactory, as_weighted_aggregator
from fedcore.aggregators.stateless import nothing
from fedcore.keras.clients.client_models import fold
from fedcore.learning import finite
from fedcore.learning.templates.composing import compose_learning_process
from fedcore.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
)
from fedcore.learning.templates.server_work import NO_STATE, build_broadcast_process
from fedcore.templates import MeasuredProcessOutput
from fedcore.tensorflow import computation
from fedcore.tensorflow.typing import Dataset, Tensor
from fedcore.tracing.dropping import federated_without
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_sum, federated_value, federated_zip
from fedcore.tracing.own_intrinsics import federated_warn
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, SERVER, FederatedType, SequenceType, TensorType, Type, to_type

# A batch of points has at most about this many differences from the centroids.
_DIFFERENCES_A_BATCH = 2**18
_DROPPED = "This round left out {} of its clients, because some of their points are not finite."


def build_fed_kmeans(
    num_clusters: int,
    data_shape: Sequence[int],
    random_seed: Sequence[int] | None = None,
    distributor: DistributionProcess | None = None,
    sum_aggregator: UnweightedAggregationFactory | None = None,
) -> LearningProcess:
    """Clusters the clients' points. A centroid is the mean of its start and all its points so far.

    Args:
        num_clusters: The number of centroids.
        data_shape: The shape of one float32 point. The clients' datasets are not batched.
        random_seed: Two integers for the first centroids, which are standard normal.
        distributor: Brings the centroids to the clients; by default, a broadcast.
        sum_aggregator: Adds up each cluster's points and their number; by default, a `SumFactory`.

    Returns:
        A process whose model weights are the centroids. `state.finalizer` counts each one's
        points, from 1. A centroid stays where it is while its count would not be above 0.

    Examples:
        >>> process = tff.learning.algorithms.build_fed_kmeans(2, data_shape=(1,))
        >>> state = process.set_model_weights(process.initialize(), [[0.0], [10.0]])
        >>> state, _ = process.next(state, [[[1.0], [2.0]], [[12.0]]])
        >>> process.get_model_weights(state).tolist()
        [[1.0], [11.0]]
    """
    num_clusters = checks.integer(num_clusters, "num_clusters", 1)
    shape = _integers(data_shape, "data_shape", 1)
    if random_seed is None:
        random_seed = random.getrandbits(31), random.getrandbits(31)
    seed = _integers(random_seed, "random_seed")
    if len(seed) != 2:
        raise checks.invalid("random_seed", "two integers", checks.brief(random_seed))
    factory = SumFactory() if sum_aggregator is None else sum_aggregator
    checks.instance(factory, UnweightedAggregationFactory, "sum_aggregator")

    @computation
    def first_centroids() -> Tensor:
        return tf.random.stateless_normal([num_clusters, *shape], tf.constant(seed, tf.int64))

    centroids_type = first_centroids.type_signature.result
    update_type = to_type((centroids_type, TensorType(np.float32, [num_clusters])))
    return compose_learning_process(
        first_centroids,
        distributor or build_broadcast_process(centroids_type),
        _work(centroids_type, SequenceType(TensorType(np.float32, shape))),
        as_weighted_aggregator(factory).create(update_type, TensorType(np.float32)),
        _finalizer(num_clusters, centroids_type, update_type),
    )


def _integers(given: object, argument: str, minimum: int | None = None) -> list[int]:
    if not np.iterable(given):
        raise checks.mismatch(argument, "a tuple of integers", checks.brief(given))
    return [checks.integer(item, argument, minimum) for item in given]


def _totals(centroids: Tensor, dataset: Dataset) -> list[Tensor]:
    """For each centroid, the sum and the number of the points that are nearest to it."""
    clusters, size = centroids.shape[0], math.prod(centroids.shape[1:])
    flat = tf.reshape(centroids, [1, clusters, size])

    def add(totals: tuple[Tensor, Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        differences = tf.math.squared_difference(tf.reshape(points, [-1, 1, size]), flat)
        nearest = tf.argmin(tf.reduce_sum(differences, 2), 1)
        sums = tf.math.unsorted_segment_sum(points, nearest, clusters)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(nearest), nearest, clusters)
        return totals[0] + sums, totals[1] + counts

    batches = dataset.batch(max(1, _DIFFERENCES_A_BATCH // (clusters * size)))
    sums, counts = fold(batches, (tf.zeros_like(centroids), tf.zeros([clusters], tf.int64)), add)
    return [sums, tf.cast(counts, tf.float32)]


def _work(centroids_type: Type, data_type: Type) -> ClientWorkProcess:
    @computation(centroids_type, data_type)
    def assign_points(centroids: Tensor, dataset: Dataset) -> tuple[ClientResult, Tensor, object]:
        totals, is_dropped = finite.unless_finite(_totals(centroids, dataset), tf.constant(0), 1)
        vote = 1 - tf.cast(is_dropped, tf.float32)
        return ClientResult(tuple(totals), vote), tf.reduce_sum(totals[1]), is_dropped

    at_clients = (FederatedType(kind, CLIENTS) for kind in (centroids_type, data_type))

    @federated_computation(NO_STATE, *at_clients)
    def work(state: Value, centroids: Value, client_data: Value) -> MeasuredProcessOutput:
        result, examples, is_dropped = federated_map(assign_points, (centroids, client_data))
        federated_warn(is_dropped, _DROPPED)
        measurements = collections.OrderedDict(num_examples=federated_sum(examples))
        result = federated_without(result, is_dropped)
        return MeasuredProcessOutput(state, result, federated_zip(measurements))

    return ClientWorkProcess(federated_computation(nothing), work)


def _finalizer(clusters: int, centroids_type: Type, update_type: Type) -> FinalizerProcess:
    @federated_computation
    def initialize() -> Value:
        return federated_value(np.ones(clusters, np.float32), SERVER)

    kinds = (initialize.type_signature.result.member, centroids_type, update_type)

    @computation(*kinds)
    def move(
        counts: Tensor, centroids: Tensor, update: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        # In float32, a count past 2**24 would not grow with its sum.
        old, start, sums, added = (tf.cast(x, tf.float64) for x in (counts, centroids, *update))
        column = [clusters] + [1] * (centroids.shape.rank - 1)
        means = (start * tf.reshape(old, column) + sums) / tf.reshape(old + added, column)
        moved = tf.cast(means, tf.float32)
        # A count may start at 0, noise may take it below, and the mean of no clients is NaN.
        is_finite = tf.reduce_all(tf.math.is_finite(tf.reshape(moved, [clusters, -1])), 1)
        moves = is_finite & (old + added > 0)
        return (
            tf.where(moves, tf.cast(old + added, tf.float32), counts),
            tf.where(tf.reshape(moves, column), moved, centroids),
        )

    @federated_computation(*(FederatedType(kind, SERVER) for kind in kinds))
    def finalize(state: Value, centroids: Value, update: Value) -> MeasuredProcessOutput:
        state, centroids = federated_map(move, (state, centroids, update))
        return MeasuredProcessOutput(state, centroids, nothing())

    return FinalizerProcess(initialize, finalize)
