"""Joins a distributor, client work, an aggregator and a finalizer into a learning process."""

import collections
from typing import NamedTuple

from fedcore import checks
from fedcore.arrays.typing import Hparams, State, Weights
from fedcore.learning.templates import batch_statistics, skipping, traffic
from fedcore.learning.templates.client_work import ModelWork
from fedcore.learning.templates.processes import (
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
    LearningProcessOutput,
)
from fedcore.learning.templates.server_work import OptimizerFinalizer, holding_frozen
from fedcore.runtime.formulas import formula, with_result
from fedcore.templates import AggregationProcess
from fedcore.tracing import reordering
from fedcore.tracing.computation import Computation, node_of
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_eval, federated_zip
from fedcore.tracing.values import Value
from fedcore.types import SERVER, FederatedType, Type, is_structure_of_tensors, to_type
from fedcore.types.nests import Where


class LearningAlgorithmState(NamedTuple):
    """The model's weights, and the state of each part."""

    global_model_weights: Weights
    distributor: State
    client_work: State
    aggregator: State
    finalizer: State


def compose_learning_process(
    initial_model_weights_fn: Computation,
    model_weights_distributor: DistributionProcess,
    client_work: ClientWorkProcess,
    model_update_aggregator: AggregationProcess,
    model_finalizer: FinalizerProcess,
) -> LearningProcess:
    """A process whose round runs the four parts in order. Its metrics are their measurements.

    The parts come from `build_broadcast_process`, `build_model_delta_client_work` or its functional
    form, a factory's `create`, and `build_apply_optimizer_finalizer`. With these builders, a
    composed process drops clients, keeps constraints and averages batch statistics as the
    algorithms do. Client work of your own that wraps theirs must pass on the measurement
    `statistics`.

    Args:
        initial_model_weights_fn: A local computation without parameters that gives the weights.
        model_weights_distributor: Brings the weights to the clients.
        client_work: From the weights and a client's data to its update and that update's
            weight.
        model_update_aggregator: A weighted process that joins the updates.
        model_finalizer: From the weights and the joined update to new weights.

    Returns:
        A process whose state is a `LearningAlgorithmState`.
    """
    parts = (model_weights_distributor, client_work, model_update_aggregator, model_finalizer)
    data_type = _check_parts(initial_model_weights_fn, *parts)
    batch_statistics.check_passed_on(client_work.next)
    work = batch_statistics.suited_to(model_update_aggregator, client_work.next)
    if isinstance(client_work, ModelWork) and isinstance(model_finalizer, OptimizerFinalizer):
        model_finalizer = model_finalizer.knowing(client_work.model)

    @federated_computation
    def initialize() -> Value:
        weights = holding_frozen(federated_eval(initial_model_weights_fn, SERVER))
        return federated_zip(LearningAlgorithmState(weights, *(p.initialize() for p in parts)))

    def one_round(state: Value, client_data: Value) -> tuple[LearningProcessOutput, Value]:
        weights = state.global_model_weights
        sent = model_weights_distributor.next(state.distributor, weights)
        worked = work(state.client_work, sent.result, client_data)
        aggregated = model_update_aggregator.next(
            state.aggregator, worked.result.update, worked.result.update_weight
        )
        finalized = model_finalizer.next(state.finalizer, weights, aggregated.result)
        outputs = (sent, worked, aggregated, finalized)
        names = LearningAlgorithmState._fields[1:]
        metrics = collections.OrderedDict(
            (name, out.measurements) for name, out in zip(names, outputs, strict=True)
        )
        weights, metrics["client_work"] = batch_statistics.move_into_weights(
            finalized.result, worked.measurements
        )
        new_state = LearningAlgorithmState(holding_frozen(weights), *(out.state for out in outputs))
        both = federated_zip(new_state), federated_zip(metrics)
        if skipping.may_skip(work, model_update_aggregator.next):
            both = skipping.unless_short(state, *both)
        return LearningProcessOutput(*both), worked.result

    @federated_computation(initialize.type_signature.result, data_type)
    def next(state: Value, client_data: Value) -> LearningProcessOutput:
        return one_round(state, client_data)[0]

    state_type = initialize.type_signature.result.member

    hparams_type = to_type(
        collections.OrderedDict(
            client_work=client_work.get_hparams.type_signature.result,
            finalizer=model_finalizer.get_hparams.type_signature.result,
        )
    )

    @formula(state_type)
    def get_model_weights(state: LearningAlgorithmState) -> Weights:
        return state.global_model_weights

    @formula(state_type, state_type.global_model_weights)
    def set_model_weights(
        state: LearningAlgorithmState, model_weights: Weights
    ) -> LearningAlgorithmState:
        return state._replace(global_model_weights=model_weights)

    @with_result(hparams_type, state_type)
    def get_hparams(state: LearningAlgorithmState) -> Hparams:
        return collections.OrderedDict(
            client_work=client_work.get_hparams(state.client_work),
            finalizer=model_finalizer.get_hparams(state.finalizer),
        )

    @with_result(state_type, state_type, hparams_type)
    def set_hparams(state: LearningAlgorithmState, hparams: Hparams) -> LearningAlgorithmState:
        return state._replace(
            client_work=client_work.set_hparams(state.client_work, hparams["client_work"]),
            finalizer=model_finalizer.set_hparams(state.finalizer, hparams["finalizer"]),
        )

    process = LearningProcess(
        initialize,
        next,
        get_model_weights,
        set_model_weights,
        get_hparams_fn=get_hparams,
        set_hparams_fn=set_hparams,
    )
    process._round = one_round
    worked = work.type_signature.result
    moving = batch_statistics.places_in(worked.measurements)
    weights_type, update_type = state_type.global_model_weights, worked.result.member.update
    if traffic.is_fixed(weights_type, update_type):
        process._traffic = traffic.of_round(weights_type, update_type, moving)
    return process


def _check_parts(
    initial: Computation,
    distributor: DistributionProcess,
    work: ClientWorkProcess,
    aggregator: AggregationProcess,
    finalizer: FinalizerProcess,
) -> Type:
    """Checks that each part takes what the one before gives. Returns the type of the data."""
    first = node_of(initial, "initial_model_weights_fn").type
    if first.parameter is not None or not is_structure_of_tensors(first.result):
        expected = "a computation without parameters that gives unplaced tensors"
        raise Where("initial_model_weights_fn").mismatch(expected, first)
    checks.instance(distributor, DistributionProcess, "model_weights_distributor")
    checks.instance(work, ClientWorkProcess, "client_work")
    checks.instance(aggregator, AggregationProcess, "model_update_aggregator")
    checks.instance(finalizer, FinalizerProcess, "model_finalizer")
    if not aggregator.is_weighted:
        raise Where("model_update_aggregator").mismatch("a weighted process", "an unweighted one")

    weights = FederatedType(first.result, SERVER)
    sends, works, joins, ends = (
        part.next.type_signature for part in (distributor, work, aggregator, finalizer)
    )
    client_result = works.result.result.member
    for taken, given, link in (
        (sends.parameter[1], weights, "model_weights_distributor, given the model's weights"),
        (works.parameter[1], sends.result.result, "client_work, given the distributor's result"),
        (joins.parameter[1].member, client_result[0], "model_update_aggregator, given updates"),
        (joins.parameter[2].member, client_result[1], "model_update_aggregator, given weights"),
        (ends.parameter[1], weights, "model_finalizer, given the model's weights"),
        (ends.parameter[2], joins.result.result, "model_finalizer, given the aggregate"),
        (weights, ends.result.result, "model_finalizer, result"),
    ):
        reordering.check_fits(taken, given, Where(link))
    return works.parameter[2]
