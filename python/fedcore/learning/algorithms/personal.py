"""FedAvg and FedProx with weights that stay at each client: FedPer, FedBN, personal adapters."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedcore import checks, structure
from fedcore.aggregators import WeightedAggregationFactory, nested, wrapping
from fedcore.arrays import Tensor, xp
from fedcore.arrays.typing import Metrics, State, Weights
from fedcore.learning.algorithms import assembly
from fedcore.learning.metrics.aggregation import finalizer, sum_then_finalize
from fedcore.learning.model import AnyOptimizer, Batches, Hparams, Model, Tally
from fedcore.learning.models.personal import LocalWeights, Own, Split
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.options import MetricsAggregator
from fedcore.learning.padded_labels import client_computation
from fedcore.learning.templates import traffic
from fedcore.learning.templates.clients import ClientFn, ClientOutput, Clients
from fedcore.learning.templates.composing import LearningAlgorithmState
from fedcore.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    LearningProcessOutput,
)
from fedcore.program.client_states import ClientStates, ids_of
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_broadcast, federated_map, federated_zip
from fedcore.tracing.operands import at_clients, at_server
from fedcore.tracing.values import Value
from fedcore.types import Type, arrays, nests, to_type
from fedcore.types.nests import Where


class PersonalState(NamedTuple):
    """That of FedAvg, and a `ClientStates` with the weights of each client that has trained."""

    global_model_weights: Weights
    distributor: State
    client_work: State
    aggregator: State
    finalizer: State
    client_weights: ClientStates


class PersonalClients(Clients):
    """Each has its `Own` beside its data. Its update is the shared part and its own changes."""

    def __init__(
        self,
        model: Model,
        metrics_aggregator: MetricsAggregator | None,
        average_batch_statistics: bool | None,
        local_weights: LocalWeights,
    ) -> None:
        super().__init__(model, metrics_aggregator, average_batch_statistics)
        self.split = split = Split(model, local_weights)
        self.own_type = arrays.infer_type(split.untrained(), Where("local_weights"))
        first = split.trainable_count
        self._kept = [place - first for place in split.local if place >= first]
        self.averaged = [place for place in self.averaged if place not in self._kept]

    def parameters(self, initialize: Computation) -> list[Type]:
        own = self.model.data_type, self.own_type
        return [*super().parameters(initialize)[:-1], at_clients(to_type(own))]

    def run(
        self, client_fn: ClientFn, sent: Value, weights: Value, client_data: Value
    ) -> tuple[Value, Value]:
        def train_client(
            hparams: Hparams, weights: ModelWeights, both: tuple[Batches, Own]
        ) -> ClientOutput:
            return client_fn(hparams, self.split.at_client(weights, both[1]), both[0])

        return super().run(train_client, sent, weights, client_data)

    def output(
        self,
        weights: ModelWeights,
        tally: Tally,
        update: Sequence[Tensor],
        weight: Tensor,
        beside: Sequence[Tensor] | None = None,
    ) -> ClientOutput:
        split, start = self.split, structure.flatten(weights.non_trainable)
        fallen = [start[place] - tally.statistics[place] for place in self._kept]
        (result, fallen), report, is_dropped = super().output(
            weights, tally, update, weight, fallen
        )
        flat: Any = dict(enumerate(structure.flatten(result.update)))
        flat.update(zip((split.trainable_count + x for x in self._kept), fallen, strict=True))
        parts = split.shared_part(flat), split.named(flat, split.local)
        return ClientResult(parts, result.update_weight), report, is_dropped


def _of_shared_part(
    model: Model, split: Split, factory: WeightedAggregationFactory | None
) -> AggregationProcess:
    """`factory` sees only the shared part. The aggregate has zeros for the rest."""
    shared = to_type(split.shared_part(split.kinds))
    local = to_type(split.named(split.kinds, split.local))
    inner = assembly.aggregation_of(model, factory, "model_aggregator", shared)
    kind = model.weights_type.trainable

    @formula(shared)
    def with_zeros(aggregate: Weights) -> Weights:
        kinds = enumerate(split.kinds[: split.trainable_count])
        both = (nested.flatten(nest, shared) for nest in (split.shared_places, aggregate))
        found = dict(zip(*both, strict=True))
        flat = [found[i] if i in found else xp.zeros(x.shape, x.dtype) for i, x in kinds]
        return structure.pack_sequence_as(nested.pack(kind, nests.leaf_types(kind)), flat)

    def one_round(state: Value, parts: Value, weight: Value) -> MeasuredProcessOutput:
        output = inner.next(state, parts[0], weight)
        result = federated_map(with_zeros, output.result)
        return MeasuredProcessOutput(output.state, result, output.measurements)

    return wrapping.process(
        inner.initialize, one_round, to_type((shared, local)), to_type(np.float32)
    )


class PersonalProcess:
    """What FedAvg and FedProx are with `local_weights`. `next` is a Python function.

    A client that has not trained has the server's first values. FedProx holds a client's own
    weights near those that it began the round with.

    The aggregator gets the update in its usual containers, without the local weights. A
    `SynchronousRounds` around this process has `get_client_weights` and `evaluate` too.
    """

    def __init__(
        self,
        clients: PersonalClients,
        distributor: DistributionProcess | None,
        work: ClientWorkProcess,
        aggregator: WeightedAggregationFactory | None,
        optimizer: AnyOptimizer,
    ) -> None:
        self._clients, model, split = clients, clients.model, clients.split
        aggregation = _of_shared_part(model, split, aggregator)
        self._server = server = assembly.compose(model, distributor, work, aggregation, optimizer)
        first = split.trainable_count
        places = [*split.shared, *(first + place for place in clients.averaged)]
        travelling = to_type(split.named(split.kinds, places))
        self._traffic = traffic.Traffic(0, 0).plus(travelling, travelling)

        @formula
        def own_after_training(
            weights: ModelWeights, own: Own, fallen: Mapping[str, Tensor]
        ) -> Own:
            start = split.local_part(split.at_client(weights, own))
            after = collections.OrderedDict((k, x - fallen[k]) for k, x in start.items())
            # A client that was dropped, or had no data, goes on taking the server's.
            moved = [xp.any(xp.not_equal(x, 0)) for x in fallen.values()]
            return Own(own.has_trained | xp.any(xp.stack(moved)), after)

        @formula
        def as_at_first(before: ModelWeights, after: ModelWeights) -> ModelWeights:
            """A server's optimizer, such as AdamW, may move a weight whose update is zero."""
            return split.replaced(after, split.local_part(before))

        kinds = server.state_type, at_clients(model.data_type), at_clients(clients.own_type)

        @federated_computation(*kinds)
        def personal_round(state: Value, cohort: Value, own: Value) -> tuple[Value, Value, Value]:
            before = state.global_model_weights
            (after, metrics), result = server._round(state, federated_zip((cohort, own)))
            weights = federated_map(as_at_first, (before, after.global_model_weights))
            kept = federated_map(
                own_after_training, (federated_broadcast(before), own, result.update[1])
            )
            return federated_zip(LearningAlgorithmState(weights, *list(after)[1:])), metrics, kept

        self._round = personal_round

    def initialize(self) -> PersonalState:
        """The first state, in which no client has weights of its own."""
        return PersonalState._make(
            (*self._server.initialize(), ClientStates(self._clients.split.untrained()))
        )

    def next(
        self, state: PersonalState, cohort: object, client_ids: Iterable[object] | None = None
    ) -> LearningProcessOutput:
        """Runs a round. `state` stays as it is.

        Args:
            state: From `initialize`, or from the round before.
            cohort: The datasets of distinct clients.
            client_ids: Their ids; by default, the cohort's own `client_ids`.
        """
        server, ids = _server_part(state), ids_of(cohort, client_ids)
        store = state.client_weights.copy()
        server, metrics, kept = self._round(server, cohort, store.get(ids))
        if not metrics.get("skipped"):
            store.put(ids, kept)
        return LearningProcessOutput(PersonalState._make((*server, store)), metrics)

    def get_model_weights(self, state: PersonalState) -> ModelWeights:
        """The server's weights. The local ones among them are what a new client starts from."""
        return self._server.get_model_weights(_server_part(state))

    def get_client_weights(self, state: PersonalState, client_id: object) -> ModelWeights:
        """The server's weights, with this client's own if it has trained."""
        weights, own = self.get_model_weights(state), state.client_weights.get([client_id])
        local = {name: rows[0] for name, rows in own.weights.items()}
        return self._clients.split.replaced(weights, local) if own.has_trained[0] else weights

    def set_model_weights(self, state: PersonalState, model_weights: ModelWeights) -> PersonalState:
        """Clients that have trained keep their own."""
        server = self._server.set_model_weights(_server_part(state), model_weights)
        return PersonalState._make((*server, state.client_weights))

    def get_hparams(self, state: PersonalState) -> Hparams:
        return self._server.get_hparams(_server_part(state))

    def set_hparams(self, state: PersonalState, hparams: Hparams) -> PersonalState:
        server = self._server.set_hparams(_server_part(state), hparams)
        return PersonalState._make((*server, state.client_weights))

    def evaluate(
        self,
        state: PersonalState,
        cohort: object,
        client_ids: Iterable[object] | None = None,
        *,
        per_client: bool = False,
    ) -> dict[str, Metrics]:
        """The model's metrics, with each client's own weights. It serves as an `evaluation_fn`.

        Args:
            state: Any state of this process.
            cohort: The clients' datasets, such as their held-out ones.
            client_ids: Their ids; by default, the cohort's own `client_ids`.
            per_client: Gives each metric a row for each client, in place of one value for all.
        """
        own = state.client_weights.get(ids_of(cohort, client_ids))
        is_each = checks.flag(per_client, "per_client")
        evaluation = self._each_evaluation if is_each else self._evaluation
        found = evaluation(_server_part(state).global_model_weights, cohort, own)
        if not is_each:
            return found
        kind = evaluation.type_signature.result.member
        rows = [nested.flatten(metrics, kind) for metrics in found]
        columns = range(len(nests.leaf_types(kind)))
        return nested.pack(kind, (np.array([row[i] for row in rows]) for i in columns))

    @functools.cached_property
    def _evaluation(self) -> Computation:
        return self._build_evaluation(sum_then_finalize(self._clients.model.finalizers))

    @functools.cached_property
    def _each_evaluation(self) -> Computation:
        finalizers = self._clients.model.finalizers
        return self._build_evaluation(
            lambda x: federated_map(finalizer(finalizers, x.type_signature.member), x)
        )

    def _build_evaluation(self, finalize: Callable[[Any], Value]) -> Computation:
        model, split, own_type = self._clients.model, self._clients.split, self._clients.own_type

        def evaluate_client(weights: ModelWeights, dataset: Batches, own: Own) -> Metrics:
            return model.evaluate(split.at_client(weights, own), dataset).metrics

        at_client = client_computation(
            model, evaluate_client, model.weights_type, model.data_type, own_type
        )
        kinds = at_server(model.weights_type), at_clients(model.data_type), at_clients(own_type)

        @federated_computation(*kinds)
        def evaluate(weights: Value, cohort: Value, own: Value) -> Value:
            return finalize(federated_map(at_client, (federated_broadcast(weights), cohort, own)))

        return evaluate


def _server_part(state: PersonalState) -> LearningAlgorithmState:
    checks.instance(state, PersonalState, "state")
    return LearningAlgorithmState(*state[:-1])
