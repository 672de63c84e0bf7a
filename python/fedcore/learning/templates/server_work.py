"""The server's parts of a round: sending the weights, and applying the update."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore import checks, structure
from fedcore.aggregators.stateless import nothing
from fedcore.arrays import stacks
from fedcore.learning import finite
from fedcore.learning.functions import with_autograph
from fedcore.learning.models.weights import ModelWeights, traits_by_field
from fedcore.learning.optimizers import adapting
from fedcore.learning.optimizers.traits import Traits
from fedcore.learning.options import OptimizerLike
from fedcore.learning.templates.processes import DistributionProcess, FinalizerProcess
from fedcore.templates import MeasuredProcessOutput
from fedcore.tensorflow import computation
from fedcore.tracing import intrinsics
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.values import Value
from fedcore.types import (
    SERVER,
    FederatedType,
    contains,
    is_structure_of_tensors,
    nests,
    to_type,
)
from fedcore.types.nests import Where

NO_STATE = FederatedType((), SERVER)


def build_broadcast_process(value_type: Any) -> DistributionProcess:
    """The distributor that sends every client the same value."""
    if contains(kind := to_type(value_type), lambda part: isinstance(part, FederatedType)):
        raise checks.TypeAndValueError(checks.message("value_type", "an unplaced type", kind))

    @federated_computation(NO_STATE, FederatedType(value_type, SERVER))
    def broadcast(state: Value, value: Value) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, intrinsics.federated_broadcast(value), nothing())

    return DistributionProcess(federated_computation(nothing), broadcast)


def reject_non_finite_update(state: Any, update: Any) -> tuple[Any, Any]:
    """Whether `update` holds an infinity or a NaN, and the measurement `update_non_finite`."""
    tensors = [tf.convert_to_tensor(leaf) for leaf in structure.flatten(update)]
    rejected = tf.logical_not(finite.all_finite(tensors))
    return rejected, collections.OrderedDict(update_non_finite=tf.cast(rejected, tf.int32))


def build_apply_optimizer_finalizer(
    optimizer_fn: OptimizerLike,
    model_weights_type: Any,
    should_reject_update: Callable[[Any, Any], tuple[Any, Any]] = reject_non_finite_update,
) -> FinalizerProcess:
    """The finalizer that takes the aggregate for a gradient of the trainable weights.

    `should_reject_update(new_optimizer_state, update)` gives a decision and measurements. After a
    rejection, the weights and the optimizer's state stay as they were.
    """
    kind: Any = to_type(model_weights_type)
    if getattr(kind, "python_container", None) is not ModelWeights or not is_structure_of_tensors(
        kind
    ):
        raise Where("model_weights_type").mismatch("the type of unplaced ModelWeights", kind)
    adapted = adapting.as_optimizer(optimizer_fn, "optimizer_fn", traits_by_field(kind.trainable))
    return _finalizer(adapted, kind, should_reject_update)


class OptimizerFinalizer(FinalizerProcess):
    """A type says nothing of constraints, so one that is composed by hand learns of them later."""

    rebuilt: Callable[[Sequence[Traits]], FinalizerProcess]
    traits: Sequence[Traits]

    def knowing(self, traits: Sequence[Traits]) -> FinalizerProcess:
        matter = any(item.constraint is not None or item.is_overwritten for item in traits)
        is_new = traits is not self.traits and len(traits) == len(self.traits)
        return self.rebuilt(traits) if matter and is_new else self


def _finalizer(
    adapted: adapting.Adapted, kind: Any, reject: Callable[[Any, Any], tuple[Any, Any]]
) -> FinalizerProcess:
    optimizer, step = adapting.for_server(adapted)
    leaves = nests.leaf_types(kind.trainable)
    specs = nests.pack(kind.trainable, (tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves))
    should_reject_update = reject if reject is reject_non_finite_update else with_autograph(reject)

    @computation
    def first_state() -> Any:
        return optimizer.initialize(specs)

    state_type = first_state.type_signature.result

    @computation(state_type, kind.trainable, kind.trainable)
    def apply_update(state: Any, trainable: Any, update: Any) -> Any:
        stepped = step(state, trainable, update)
        rejected, measurements = should_reject_update(stepped[0], update)
        old, new = structure.flatten((state, trainable)), structure.flatten(stepped)
        chosen = stacks.map_tensors(
            lambda x, y: x if x is y else tf.where(rejected, x, y), old, new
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
    def get_hparams(state: Any) -> Any:
        return optimizer.get_hparams(state)

    @computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: Any, hparams: Any) -> Any:
        return optimizer.set_hparams(state, hparams)

    process = OptimizerFinalizer(
        initialize, finalize, get_hparams_fn=get_hparams, set_hparams_fn=set_hparams
    )
    process.traits = adapted.traits
    process.rebuilt = lambda traits: _finalizer(adapted.for_weights(traits), kind, reject)
    return process
