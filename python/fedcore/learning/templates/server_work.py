"""The server's parts of a round: sending the weights, and applying the update."""

import collections
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks, structure
from fedcore.aggregators.stateless import nothing
from fedcore.arrays import stacks, xp
from fedcore.arrays.typing import Hparams, Metrics, Specs, State, Tensor, Weights
from fedcore.learning import finite, frameworks
from fedcore.learning.frameworks import AnyOptimizer, Framework
from fedcore.learning.model import Model
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers.rules import Rule
from fedcore.learning.options import OptimizerLike
from fedcore.learning.templates.processes import DistributionProcess, FinalizerProcess
from fedcore.templates import MeasuredProcessOutput
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.own_intrinsics import federated_frozen
from fedcore.tracing.values import Value
from fedcore.types import (
    SERVER,
    FederatedType,
    StructType,
    Type,
    contains,
    is_structure_of_tensors,
    nests,
    to_type,
)
from fedcore.types.core import member_of
from fedcore.types.nests import Where

# From the optimizer's new state and the update to a decision and measurements.
Rejection: TypeAlias = Callable[[State, Weights], tuple[Any, Metrics]]

NO_STATE = FederatedType((), SERVER)


def build_broadcast_process(value_type: object) -> DistributionProcess:
    """The distributor that sends every client the same value."""
    if contains(kind := to_type(value_type), lambda part: isinstance(part, FederatedType)):
        raise checks.mismatch("value_type", "an unplaced type", kind)

    @federated_computation(NO_STATE, FederatedType(value_type, SERVER))
    def broadcast(state: Value, value: Value) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, intrinsics.federated_broadcast(value), nothing())

    return DistributionProcess(federated_computation(nothing), broadcast)


def holding_frozen(weights: Value) -> Value:
    """`weights`, of which those that no round changes are held once."""
    if getattr(member_of(weights.type_signature), "python_container", None) is not ModelWeights:
        return weights
    fixed = federated_frozen(weights.non_trainable)
    return intrinsics.federated_zip(ModelWeights(weights.trainable, fixed))


def reject_non_finite_update(state: State, update: Weights) -> tuple[Tensor, Metrics]:
    """Whether `update` holds an infinity or a NaN, and the measurement `update_non_finite`."""
    rejected = xp.logical_not(finite.all_finite(list(map(xp.asarray, structure.flatten(update)))))
    return rejected, collections.OrderedDict(update_non_finite=xp.astype(rejected, np.int32))


def build_apply_optimizer_finalizer(
    optimizer_fn: OptimizerLike,
    model_weights_type: object,
    should_reject_update: Rejection = reject_non_finite_update,
) -> FinalizerProcess:
    """The finalizer that takes the aggregate for a gradient of the trainable weights.

    `should_reject_update(new_optimizer_state, update)` gives a decision and measurements. After a
    rejection, the weights and the optimizer's state stay as they were.

    For PyTorch's or optax's optimizers, give the model in place of `model_weights_type`.

    Without a model, your own optimizer, rule for rejecting or metric finalizer is traced as
    TensorFlow code if the program has imported TensorFlow, and otherwise runs on NumPy arrays.
    """
    model = model_weights_type if isinstance(model_weights_type, Model) else None
    kind: Any = to_type(model_weights_type) if model is None else model.weights_type
    if getattr(kind, "python_container", None) is not ModelWeights or not is_structure_of_tensors(
        kind
    ):
        raise Where("model_weights_type").mismatch("the type of unplaced ModelWeights", kind)

    def made_in(framework: Framework) -> OptimizerFinalizer:
        optimizer = framework.server_optimizer(optimizer_fn, "optimizer_fn")
        return optimizer_finalizer(framework, optimizer, kind, should_reject_update)

    if model is not None:
        return made_in(model)
    is_ours = isinstance(optimizer_fn, Rule) and should_reject_update is reject_non_finite_update
    process = made_in(frameworks.EAGER if is_ours else frameworks.without_model(kind.trainable))
    process.made_in = made_in
    return process


class OptimizerFinalizer(FinalizerProcess):
    """A type says nothing of constraints, so one that is composed by hand learns of them later."""

    made_in: Callable[[Framework], FinalizerProcess] | None = None

    def knowing(self, model: Model) -> FinalizerProcess:
        trainable = self.next.type_signature.parameter[2].member
        counts = {len(nests.leaf_types(x)) for x in (trainable, model.weights_type.trainable)}
        if self.made_in is None or not model.constrains_steps or len(counts) > 1:
            return self
        return self.made_in(model)


def optimizer_finalizer(
    framework: Framework,
    server_optimizer: AnyOptimizer,
    kind: StructType,
    reject: Rejection = reject_non_finite_update,
) -> OptimizerFinalizer:
    """`server_optimizer` is from `framework`, and `kind` is the type of the weights."""
    optimizer = framework.callable_optimizer(server_optimizer)
    if reject is not reject_non_finite_update:
        reject = framework.user_function(reject)

    def computation(*types: object) -> Callable[[Callable[..., object]], Computation]:
        return lambda function: framework.server_computation(function, *types)

    @computation()
    def first_state() -> State:
        return optimizer.initialize(specs_of(kind.trainable))

    state_type = first_state.type_signature.result

    @computation(state_type, kind.trainable, kind.trainable)
    def apply_update(
        state: State, trainable: Weights, update: Weights
    ) -> tuple[State, Weights, Metrics]:
        stepped = optimizer.next(state, trainable, update)
        rejected, measurements = reject(stepped[0], update)
        old, new = structure.flatten((state, trainable)), structure.flatten(stepped)
        chosen = stacks.map_tensors(
            lambda x, y: x if x is y else xp.where(rejected, x, y), old, new
        )
        state, trainable = structure.pack_sequence_as((state, trainable), chosen)
        return state, trainable, () if measurements is None else measurements

    @federated_computation
    def initialize() -> Value:
        return intrinsics.federated_eval(first_state, SERVER)

    @federated_computation(*(FederatedType(t, SERVER) for t in (state_type, kind, kind.trainable)))
    def finalize(state: Value, weights: Value, update: Value) -> MeasuredProcessOutput:
        state, trainable, measurements = intrinsics.federated_map(
            apply_update, (state, weights.trainable, update)
        )
        new_weights = intrinsics.federated_zip(ModelWeights(trainable, weights.non_trainable))
        return MeasuredProcessOutput(state, new_weights, measurements)

    @computation(state_type)
    def get_hparams(state: State) -> Hparams:
        return optimizer.get_hparams(state)

    @computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: State, hparams: Hparams) -> State:
        return optimizer.set_hparams(state, hparams)

    return OptimizerFinalizer(
        initialize, finalize, get_hparams_fn=get_hparams, set_hparams_fn=set_hparams
    )


def specs_of(kind: Type) -> Specs:
    """A nest of `TensorType`s, for an optimizer's `initialize`."""
    return nests.pack(kind, iter(nests.leaf_types(kind)))
