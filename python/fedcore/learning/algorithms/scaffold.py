"""SCAFFOLD (Karimireddy et al., 2020): control variates keep the clients from drifting apart."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedcore import checks, structure
from fedcore.aggregators import WeightedAggregationFactory
from fedcore.learning import local, rates
from fedcore.learning.algorithms import assembly
from fedcore.learning.models.client_models import ClientModel, StepResult
from fedcore.learning.models.descriptions import ModelDescription
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers import build_sgdm
from fedcore.learning.optimizers.adapting import Adapted, as_optimizer
from fedcore.learning.options import LoopImplementation, MetricsAggregator, ModelFn, OptimizerLike
from fedcore.learning.templates import batch_statistics, client_work, protection
from fedcore.learning.templates.processes import (
    ClientResult,
    FinalizerProcess,
    LearningProcessOutput,
)
from fedcore.learning.templates.server_work import build_apply_optimizer_finalizer
from fedcore.program.client_states import ClientStates
from fedcore.templates import AggregationProcess
from fedcore.tensorflow import computation
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_eval,
    federated_map,
    federated_sum,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SERVER, nests


class ScaffoldState(NamedTuple):
    """The controls have an array for each of the flat trainable weights, named by its place."""

    global_model_weights: Any
    round_number: Any
    server_control: Any
    aggregator: Any
    finalizer: Any
    # A `ClientStates` between rounds. A round's computation has nothing here.
    client_controls: Any = ()


class ScaffoldProcess:
    """As a `LearningProcess`, but `next` is a Python function: it keeps the clients' controls."""

    def __init__(self, initialize: Computation, one_round: Computation, population: int) -> None:
        self._initialize, self._round, self._population = initialize, one_round, population

    def initialize(self) -> ScaffoldState:
        """The first state, in which every control is zero."""
        state: ScaffoldState = self._initialize()
        return state._replace(client_controls=ClientStates(state.server_control))

    def next(
        self, state: ScaffoldState, cohort: Any, client_ids: Iterable[object] | None = None
    ) -> LearningProcessOutput:
        """Runs a round. `state` stays as it is.

        Args:
            state: From `initialize`, or from the round before.
            cohort: The datasets of distinct clients.
            client_ids: Their ids; by default, the cohort's own `client_ids`.
        """
        checks.instance(state, ScaffoldState, "state")
        ids = getattr(cohort, "client_ids", None) if client_ids is None else client_ids
        if ids is None:
            advice = "Pass their ids too, or take the cohort from a ClientData's data source."
            raise checks.mismatch("cohort", "one with client_ids", type(cohort).__name__, advice)
        ids = list(ids)
        controls, server = state.client_controls.copy(), state._replace(client_controls=())
        server, metrics, changed = self._round(server, cohort, controls.get(ids))
        controls.put(ids, changed)
        if len(controls) > self._population:
            expected = f"at least the {len(controls):,} clients that have come"
            raise checks.invalid("population", expected, f"{self._population:,}")
        return LearningProcessOutput(server._replace(client_controls=controls), metrics)

    def get_model_weights(self, state: ScaffoldState) -> ModelWeights:
        return state.global_model_weights

    def set_model_weights(self, state: ScaffoldState, model_weights: ModelWeights) -> ScaffoldState:
        return state._replace(global_model_weights=model_weights)


def build_scaffold(
    model_fn: ModelFn,
    client_learning_rate: float | rates.RateFn,
    population: int,
    server_optimizer_fn: OptimizerLike | None = None,
    *,
    model_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator | None = None,
    average_batch_statistics: bool | None = None,
) -> ScaffoldProcess:
    """FedAvg in which each client corrects its gradients for how its data differs from the rest.

    With the server's control `c` and its own `c_i`, a client steps from `x` along
    `gradient - c_i + c`. After `K` steps it is at `y`, and changes `c_i` by
    `(x - y) / (K * rate) - c`, which is the paper's option II. The server adds the sum of those
    changes, over `population`, to `c`. A client without data, or whose update is not finite, keeps
    its control and has no part in the round.

    Args:
        model_fn: A function that returns a `VariableModel`, or a `FunctionalModel`.
        client_learning_rate: The rate of the clients' plain SGD: a number, or TensorFlow code on
            the round's number, an int32 tensor that starts at 0.
        population: The number of clients from which the cohorts are drawn.
        server_optimizer_fn: Takes the aggregate for a gradient; by default, SGD at a rate of 1.
        model_aggregator: Joins the updates, each with a weight of 1; by default, a `MeanFactory`.
            The controls are summed without it, and securely if it is secure.
        metrics_aggregator: By default, `metrics.sum_then_finalize`.
        average_batch_statistics: False keeps BatchNormalization's statistics from the server.

    Returns:
        A process for `simulation.run_training_process`, or a loop of your own. Its state holds a
        copy of the trainable weights for each client that has taken part.
    """
    population = checks.integer(population, "population", 1)
    rate_at = rates.by_round(_as_schedule(client_learning_rate), "client_learning_rate")
    model = assembly.described(
        model_fn, LoopImplementation.DATASET_REDUCE, average_batch_statistics
    )
    aggregation = assembly.aggregation_of(model, model_aggregator, "model_aggregator")
    if protection.is_private(aggregation):
        advice = "The server would get the clients' controls without noise."
        raise checks.invalid("model_aggregator", "one that is not private", "a private one", advice)
    sum_changes = protection.secure_sum if protection.is_secure(aggregation) else federated_sum
    given = build_sgdm(1.0) if server_optimizer_fn is None else server_optimizer_fn
    optimizer = as_optimizer(given, "server_optimizer_fn", model.keras_weights)
    finalizer = build_apply_optimizer_finalizer(optimizer, model.weights_type)
    initialize = _initializer(model, aggregation, finalizer)
    state_type = initialize.type_signature.result
    control_type = state_type.member.server_control

    def train_client(sent: Any, weights: ModelWeights, own: Any) -> client_work.ClientOutput:
        (rate, shared), (dataset, control) = sent, own
        return _trained(model, rate, shared, weights, dataset, control)

    @computation(control_type, control_type)
    def move_control(control: Any, total: Any) -> Any:
        return _named(
            c + t / population for c, t in zip(control.values(), total.values(), strict=True)
        )

    @computation(control_type, control_type)
    def add_change(control: Any, change: Any) -> Any:
        return _named(c + d for c, d in zip(control.values(), change.values(), strict=True))

    @federated_computation(state_type, at_clients(model.data_type), at_clients(control_type))
    def scaffold_round(state: Value, cohort: Value, client_controls: Value) -> Any:
        weights, rate = state.global_model_weights, federated_map(rate_at, state.round_number)
        (result, change), metrics = client_work.run_clients(
            train_client,
            federated_zip((rate, state.server_control)),
            federated_broadcast(weights),
            federated_zip((cohort, client_controls)),
        )
        joined = aggregation.next(state.aggregator, result.update, result.update_weight)
        stepped = finalizer.next(state.finalizer, weights, joined.result)
        worked = client_work.measured(model, metrics_aggregator, metrics, client_learning_rate=rate)
        weights, worked = batch_statistics.applied(stepped.result, worked)
        control = federated_map(move_control, (state.server_control, sum_changes(change)))
        controls = federated_map(add_change, (client_controls, change))
        number = rates.following(state.round_number)
        after = weights, number, control, joined.state, stepped.state, state.client_controls
        measurements = collections.OrderedDict(
            client_work=worked, aggregator=joined.measurements, finalizer=stepped.measurements
        )
        return federated_zip(ScaffoldState(*after)), federated_zip(measurements), controls

    one_round = batch_statistics.suited_to(aggregation, scaffold_round)
    return ScaffoldProcess(initialize, one_round, population)


def _as_schedule(rate: float | rates.RateFn) -> rates.RateFn:
    if callable(rate):
        return rate
    constant = checks.positive(rate, "client_learning_rate")
    return lambda round_number: constant


def _named(flat: Iterable[Any]) -> dict[str, Any]:
    """A list of arrays would be taken for a list of clients."""
    return collections.OrderedDict((f"weight_{i}", item) for i, item in enumerate(flat))


def _initializer(
    model: ModelDescription, aggregation: AggregationProcess, finalizer: FinalizerProcess
) -> Computation:
    kind = model.weights_type.trainable
    zeros = nests.pack(kind, (np.zeros(leaf.shape, leaf.dtype) for leaf in nests.leaf_types(kind)))
    first_weights = model.initializer()

    @federated_computation
    def initialize() -> Value:
        number, control, nothing = (
            federated_value(value, SERVER) for value in (0, _named(structure.flatten(zeros)), ())
        )
        parts = aggregation.initialize(), finalizer.initialize()
        weights = federated_eval(first_weights, SERVER)
        return federated_zip(ScaffoldState(weights, number, control, *parts, nothing))

    return initialize


def _trained(
    model: ModelDescription, rate: Any, shared: Any, weights: ModelWeights, dataset: Any, own: Any
) -> client_work.ClientOutput:
    """A client's result and the change of its control, for `run_clients`."""
    start, shared, own = structure.flatten(weights.trainable), [*shared.values()], [*own.values()]
    # A weight that its gradient overwrites takes no steps, so its controls stay zero.
    is_stepped = [not traits.is_overwritten for traits in model.keras_weights]
    inner = model.at_client(weights)
    corrected = _Corrected(inner, [c - c_i for c, c_i in zip(shared, own, strict=True)])
    sgd = Adapted(build_sgdm(rate), "client_learning_rate", model.keras_weights)
    update, _, (metrics, steps) = local.train(
        corrected, start, dataset, sgd, (), 0.0, model.is_mixed_float16
    )
    length = steps * tf.cast(rate, tf.float32)
    change = [
        tf.where(length > 0, fall / tf.cast(length, c.dtype) - c, tf.zeros([], c.dtype))
        if stepped
        else tf.zeros_like(c)
        for fall, c, stepped in zip(update, shared, is_stepped, strict=True)
    ]
    result, metrics, is_dropped = client_work.screened(
        (weights.trainable, start), update + change, tf.minimum(steps, 1.0), metrics
    )
    update, change = result.update
    return (ClientResult(update, result.update_weight), _named(change)), metrics, is_dropped


class _Corrected(ClientModel):
    """Adds a constant to each gradient, and reports the number of steps beside the metrics."""

    def __init__(self, inner: ClientModel, corrections: Sequence[Any]) -> None:
        self._inner, self._corrections = inner, corrections
        self.first_state = inner.first_state, tf.constant(0.0)

    def step(
        self,
        trainable: Sequence[Any],
        state: Any,
        batch: Any,
        training: bool,
        loss_scale: Any = None,
    ) -> StepResult:
        stepped = self._inner.step(trainable, state[0], batch, training, loss_scale)
        terms = self._corrections
        if loss_scale is not None:
            terms = [term * tf.cast(loss_scale, term.dtype) for term in terms]
        gradients = [
            term if gradient is None else term + tf.convert_to_tensor(gradient)
            for term, gradient in zip(terms, stepped.gradients, strict=True)
        ]
        state = stepped.state, state[1] + 1
        return dataclasses.replace(stepped, gradients=gradients, state=state)

    def report(self, state: Any, examples: Any) -> Any:
        return self._inner.report(state[0], examples), state[1]
