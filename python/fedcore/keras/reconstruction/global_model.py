"""The `Model` of the global weights, whose clients first reconstruct their local ones."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import tensorflow as tf

from fedcore import checks, structure
from fedcore.keras.clients import loops
from fedcore.keras.clients.client_models import ClientModel
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.model import TensorFlowModel, floats_among, named_statistics
from fedcore.keras.models.variable import Batch
from fedcore.keras.models.weights import type_of
from fedcore.keras.networks.losses import Losses
from fedcore.keras.networks.network import Network, Output
from fedcore.keras.optimizers import adapting
from fedcore.keras.optimizers.traits import Traits
from fedcore.keras.reconstruction.model import (
    KerasReconstructionModel,
    ReconstructionDatasetSplitFn,
    ReconstructionModel,
)
from fedcore.keras.reconstruction.network import stores_of
from fedcore.keras.reconstruction.stages import Parts, PureStages, Stages, VariableStages
from fedcore.keras.typing import LossFunction, Metric, Weight
from fedcore.learning.model import Batches, ClientOptimizer
from fedcore.learning.models.resolving import refuse_other_frameworks
from fedcore.learning.models.weights import ModelWeights
from fedcore.tensorflow.typing import Tensor
from fedcore.types import SequenceType
from fedcore.types.nests import Where

MetricsFn: TypeAlias = Callable[[], Sequence[Metric]]


@dataclasses.dataclass(eq=False, kw_only=True)
class _GlobalModel(TensorFlowModel):
    """Its client models are `Stages`."""

    local_traits: Sequence[Traits]
    local_optimizer: ClientOptimizer
    split: ReconstructionDatasetSplitFn

    def begin(self, weights: ModelWeights, data: Batches) -> tuple[ClientModel, Batches]:
        both = self.split(data)
        if not isinstance(both, tuple | list) or len(both) != 2:
            raise checks.mismatch("dataset_split_fn, result", "two datasets", checks.brief(both))
        stages = cast(Stages, self.at_client(weights))
        values: Sequence[Tensor] = stages.first_local()
        state = stages.first_state
        if values:
            traits, optimizer = self.local_traits, self.local_optimizer
            values, (state, _, _) = loops.descend(
                stages, values, traits, both[0], optimizer, (), self.is_mixed_float16
            )
        stages.fix_local(values, state)
        return stages, both[1]


def global_model(
    model_fn: Callable[[], ReconstructionModel],
    loss_fn: Callable[[], LossFunction],
    metrics_fn: MetricsFn | None,
    optimizer: object,
    split: ReconstructionDatasetSplitFn | None,
) -> TensorFlowModel:
    """The arguments are those of `build_fed_recon`."""
    with tf.init_scope(), pointing_to_keras_2():
        parts = _make_parts(model_fn, loss_fn, metrics_fn)
        model = parts.model
        network = model.network if isinstance(model, KerasReconstructionModel) else None
        is_pure = network is not None and _is_pure(network, parts)
        variables = ReconstructionModel.get_global_variables(model)
        weights = structure.map_structure(tf.convert_to_tensor, variables)
        finalizers = collections.OrderedDict(
            (name, keras_metrics.create_keras_metric_finalizer(metric))
            for name, metric in parts.metrics.items()
        )
    finalizers["loss"] = lambda sums: tf.math.divide_no_nan(sums[0], sums[1])

    def at_client(weights: ModelWeights) -> Stages:
        if network is not None and is_pure:
            return PureStages(parts, network, weights)
        new = _make_parts(model_fn, loss_fn, metrics_fn)
        if not _trainable_ids(new.model).isdisjoint(_trainable_ids(model)):
            advice = "Each client needs its own, so build it inside model_fn."
            raise checks.invalid("model_fn", "a new model from each call", "the same one", advice)
        metrics = dict(zip(parts.metrics, new.metrics.values(), strict=True))
        return VariableStages(new._replace(metrics=metrics), weights)

    def first_weights() -> ModelWeights:
        if isinstance(model, KerasReconstructionModel):
            return weights
        return ReconstructionModel.get_global_variables(model_fn())

    fixed = structure.flatten(variables.non_trainable)
    local_traits = list(map(Traits.of, structure.flatten(model.local_trainable_variables)))
    split = split or ReconstructionModel.build_dataset_split_fn(split_dataset=True)
    checks.function(split, "dataset_split_fn")
    return _GlobalModel(
        type_of(weights),
        SequenceType(model.input_spec),
        finalizers,
        first_weights,
        at_client,
        list(map(Traits.of, structure.flatten(variables.trainable))),
        is_mixed_float16=network is not None and network.is_mixed_float16,
        statistics=named_statistics(fixed)
        if network is None
        else _places_of_statistics(network, fixed),
        possible_statistics=floats_among(fixed) if network is None else None,
        local_traits=local_traits,
        local_optimizer=adapting.for_clients(
            optimizer, "reconstruction_optimizer_fn", local_traits
        ),
        split=split,
    )


def _places_of_statistics(network: Network, variables: Sequence[Weight]) -> list[int]:
    moving = set(map(id, stores_of(network.non_trainable[i] for i in network.statistics)))
    return [place for place, variable in enumerate(variables) if id(variable) in moving]


def _trainable_ids(model: ReconstructionModel) -> set[int]:
    both = (model.global_trainable_variables, model.local_trainable_variables)
    return set(map(id, structure.flatten(both)))


def _make_parts(
    model_fn: Callable[[], ReconstructionModel],
    loss_fn: Callable[[], LossFunction],
    metrics_fn: MetricsFn | None,
) -> Parts:
    refuse_other_frameworks(model_fn, "model_fn", "FedRecon")
    checks.function(model_fn, "model_fn")
    model = model_fn()
    refuse_other_frameworks(model, "model_fn, result", "FedRecon")
    checks.instance(model, ReconstructionModel, "model_fn, result")
    if not callable(loss_fn) or hasattr(loss_fn, "reduction"):
        raise checks.mismatch("loss_fn", "a function that returns a loss", checks.brief(loss_fn))
    loss = loss_fn()
    checks.function(loss, "loss_fn, result")
    if isinstance(model, KerasReconstructionModel):
        loss = Losses(
            model.network.model, loss, None, "loss_fn, result", takes_whole_functions=True
        )
    if metrics_fn is None:
        return Parts(model, loss, {})
    checks.function(metrics_fn, "metrics_fn")
    where, given = Where("metrics_fn, result"), metrics_fn()
    checks.instance(given, list | tuple, str(where))
    metrics = [keras_metrics.as_metric(item, where.field(i)) for i, item in enumerate(given)]
    for index, metric in enumerate(metrics):
        keras_metrics.check_compares(metric, where.field(index))
    names = keras_metrics.stable_names(metrics)
    if len({*names, "loss"}) <= len(names):
        raise checks.invalid(where, "different names, none of them 'loss'", names)
    return Parts(model, loss, dict(zip(names, metrics, strict=True)))


def _is_pure(network: Network, parts: Parts) -> bool:
    """Traces a batch, which also sizes metrics such as `F1Score`."""
    are_pure = []

    def try_metrics(output: Output, batch: Batch) -> None:
        for metric in parts.metrics.values():
            are_pure.append(keras_metrics.try_update(metric, batch.y, output.predictions))

    network.trace_trial_batch(try_metrics, parts.own_loss_of)
    return all(are_pure) and not network.impurity
