"""FedBuff (Nguyen et al., 2022): the server steps whenever a buffer of updates is full."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from fedcore import _core, checks, structure
from fedcore.aggregators import WeightedAggregationFactory
from fedcore.aggregators.factory import AggregationFactory
from fedcore.arrays import Tensor, stacks, xp
from fedcore.learning.algorithms import assembly
from fedcore.learning.fleets.arrivals import JOB, Arrivals
from fedcore.learning.fleets.devices import Devices
from fedcore.learning.fleets.running import Running
from fedcore.learning.fleets.timed import TimedProcess, TimedState
from fedcore.learning.model import Batches, Hparams
from fedcore.learning.models.resolving import as_model
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.options import ClientWeighting, MetricsAggregator, ModelFn, OptimizerLike
from fedcore.learning.rates import RateFn
from fedcore.learning.templates import client_work, protection
from fedcore.learning.templates.clients import ClientFn, ClientOutput, Clients
from fedcore.learning.templates.processes import LearningProcess, LearningProcessOutput
from fedcore.program import FederatedDataSource
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_zip
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import Type, nests, to_type
from fedcore.types.arrays import Array
from fedcore.types.nests import Where


def _inverse_root(staleness: int) -> float:
    return 1 / math.sqrt(1 + staleness)


def build_fed_buff(
    model_fn: ModelFn,
    client_optimizer_fn: OptimizerLike,
    server_optimizer_fn: OptimizerLike | None = None,
    *,
    buffer_size: int,
    concurrency: int,
    devices: Devices,
    data_source: FederatedDataSource,
    staleness_weight: Callable[[int], float] = _inverse_root,
    max_staleness: int | None = None,
    client_weighting: ClientWeighting = ClientWeighting.UNIFORM,
    model_aggregator: AggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    client_learning_rate_fn: RateFn | None = None,
    average_batch_statistics: bool | None = None,
    bytes_per_client: tuple[int, int] | None = None,
) -> "FedBuffProcess":
    """Asynchronous training in simulated time. A round is one step of the server.

    When a client reports or drops out, an idle one starts from the server's newest weights. The
    step takes the mean of `staleness_weight(staleness) * update` over the buffer, where an update's
    staleness is the number of steps since its client started. One that is not finite is left out.

    All updates of one instant are taken before any client starts.

    - Batch statistics: they are never stale: a client moves the server's newest, since changes to
      old ones would overshoot.
    - Speed: a client trains when its update is due, so a buffer is one pass. Each client gets its
      own copy of its weights, so a large Keras `Embedding` costs its whole size, where FedAvg pays
      only for the rows that are used.
    - Memory and checkpoints: they hold the trainable weights once for each step from which a client
      is still running, and 25 bytes for each such client. `max_staleness` bounds those copies.

    Batch statistics are weighted by examples, whatever `client_weighting` is. For a secure
    aggregator's `min_clients`, a client that reports twice into a buffer is one survivor, and a
    skipped step loses its buffer.

    Args:
        model_fn: A model of `from_torch` or `from_jax`, a function that returns a `VariableModel`
            such as `from_keras_model`'s, or a `FunctionalModel`.
        client_optimizer_fn: Takes a step for each batch, and starts anew at each client.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        buffer_size: The number of updates in a step.
        concurrency: The number of clients that are at work at any time.
        devices: One for each client. Idle ones are drawn in proportion to their availability.
        data_source: A `ClientData`'s, or a `DatasetDataSource`. Its seed fixes who is drawn.
        staleness_weight: A plain Python function; by default, `1 / sqrt(1 + staleness)`.
        max_staleness: A client that falls further behind is stopped, and another starts.
        client_weighting: Whether a client counts once, as in the paper, or by its examples.
        model_aggregator: Joins the scaled updates; by default, a mean. It must not be private.
        metrics_aggregator: By default, `metrics.sum_then_finalize`.
        client_learning_rate_fn: As `build_weighted_fed_avg`'s. A client has the rate of the round
            in which its update arrives.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.
        bytes_per_client: What a client receives and what it sends, if you compress them. By
            default, the sizes of the weights that travel. Frozen ones do not.

    Returns:
        A process whose `next(state)` takes no cohort, so `simulation.run_training_process` takes
        None for its selection function.
    """
    source: Any = data_source
    if not isinstance(data_source, FederatedDataSource) or not hasattr(source, "_sampler"):
        expected = "one from ClientData.as_data_source, or a DatasetDataSource"
        raise checks.mismatch("data_source", expected, checks.brief(source))
    checks.instance(devices, Devices, "devices")
    checks.function(staleness_weight, "staleness_weight")
    population = source._sampler.population
    arrivals = Arrivals(devices, population, buffer_size, concurrency, max_staleness)
    model = as_model(model_fn)
    clients = _StaleClients(model, metrics_aggregator, average_batch_statistics)
    optimizer = model.client_optimizer(client_optimizer_fn, "client_optimizer_fn")
    work = client_work.training_work(
        clients, optimizer, client_weighting, rate_fn=client_learning_rate_fn
    )
    factory = _as_weighted_factory(model_aggregator, client_weighting)
    aggregation = assembly.aggregation_of(model, factory, "model_aggregator")
    if protection.is_private(aggregation):
        advice = (
            "One client's arrival moves others between buffers, which the noise does not cover. "
            "Use simulation.SynchronousRounds with a deadline."
        )
        raise checks.invalid("model_aggregator", "one that is not private", "a private one", advice)
    server = assembly.server_optimizer(model, server_optimizer_fn)
    process = assembly.compose(model, None, work, aggregation, server)
    return FedBuffProcess(process, devices, bytes_per_client, arrivals, source, staleness_weight)


def _as_weighted_factory(
    factory: AggregationFactory | None, weighting: ClientWeighting
) -> WeightedAggregationFactory | None:
    if weighting is not ClientWeighting.UNIFORM or isinstance(factory, WeightedAggregationFactory):
        return cast(WeightedAggregationFactory | None, factory)
    return assembly.ignoring_weights(factory)


class _StaleClients(Clients):
    """Beside its data, each has the trainable weights that it started from, and its update's scale.

    The statistics are the newest, since changes to stale ones would add up and overshoot.
    """

    def parameters(self, initialize: Computation) -> list[Type]:
        own = self.model.data_type, self.model.weights_type.trainable, np.float32
        return [*super().parameters(initialize)[:-1], at_clients(to_type(own))]

    def run(
        self, client_fn: ClientFn, sent: Value, weights: Value, client_data: Value
    ) -> tuple[Value, Value]:
        def scaled(
            hparams: Hparams, weights: ModelWeights, own: tuple[Batches, Tensor]
        ) -> ClientOutput:
            def scale(x: Tensor) -> Tensor:
                return x * xp.astype(own[1], xp.dtype(x))

            result, report, is_dropped = client_fn(hparams, weights, own[0])
            flat = stacks.map_tensors(scale, structure.flatten(result.update))
            update = structure.pack_sequence_as(result.update, flat)
            return result._replace(update=update), report, is_dropped

        data, start, scale = client_data
        stale = federated_zip(ModelWeights(start, weights.non_trainable))
        return super().run(scaled, sent, stale, federated_zip((data, scale)))


class FedBuffProcess(TimedProcess):
    """What `build_fed_buff` gives. A buffer is one pass, whatever its clients started from."""

    def __init__(
        self,
        process: LearningProcess,
        devices: Devices,
        bytes_per_client: tuple[int, int] | None,
        arrivals: Arrivals,
        source: Any,
        staleness_weight: Callable[[int], float],
    ) -> None:
        super().__init__(process, devices, bytes_per_client)
        self._arrivals, self._source, self._staleness_weight = arrivals, source, staleness_weight
        self._population = source._sampler.population
        state_type, own = process.next.type_signature.parameter
        data_type, self._trainable, scale_type = own.member
        self._kinds = nests.leaf_types(self._trainable)

        # Each tensor is an argument of its own, so that no nest is walked for each client.
        starts_type = tuple(map(at_clients, self._kinds))

        @federated_computation(
            state_type, at_clients(data_type), starts_type, at_clients(scale_type)
        )
        def fed_buff(state: Value, cohort: Value, starts: Value, scales: Value) -> Value:
            start = nests.pack(self._trainable, iter(starts))
            return process.next(state, federated_zip((cohort, start, scales)))

        self._round = fed_buff

    def initialize(self) -> TimedState:
        """The first state, at 0 seconds, before any client has started."""
        nobody = Running(self._population, self._kinds, np.empty(0, JOB), {})
        return super().initialize()._replace(running=nobody)

    def next(self, state: TimedState) -> LearningProcessOutput:
        """Waits for a full buffer, and takes a step. `state` stays as it is."""
        inner, (_, clock, running) = self._inner(state), state
        checks.instance(running, Running, "state.running")
        if running.population != self._population:
            expected = f"the {running.population:,} clients that the run began with"
            raise checks.invalid("data_source", expected, f"{self._population:,}")
        version = int(clock.rounds)
        rng = self._devices._generator(self._source.seed, version)
        buffer = self._arrivals.fill(running.jobs, float(clock.seconds), version, rng)
        newest = nests.flatten(
            inner.global_model_weights.trainable, self._trainable, Where("state")
        )
        held = {**running.weights, version: [np.array(leaf) for leaf, _, _ in newest]}

        versions, which = np.unique(buffer.jobs["version"], return_inverse=True)
        tensors = zip(*(held[each] for each in versions.tolist()), strict=True)
        starts = tuple(_core.take_items(each, which.astype(np.uint64)) for each in tensors)
        scales = self._scales((version - versions).tolist())[which]
        cohort = self._source._cohort(buffer.jobs["client"].astype(np.uint64), version + 1)
        trained = self._round(inner, cohort, starts, scales)

        state, metrics = self._output(clock, buffer.seconds, trained, buffer.turnout)
        metrics["devices"]["staleness"] = version - buffer.jobs["version"].mean()
        jobs = buffer.still_running
        awaited = {
            each: held[each] for each in np.unique(jobs["version"][jobs["reports"]]).tolist()
        }
        running = Running(self._population, self._kinds, jobs, awaited)
        return LearningProcessOutput(state._replace(running=running), metrics)

    def _scales(self, stalenesses: Sequence[int]) -> Array:
        weigh = self._staleness_weight
        scales = [checks.nonnegative(weigh(x), f"staleness_weight({x})") for x in stalenesses]
        return np.array(scales, np.float32)
