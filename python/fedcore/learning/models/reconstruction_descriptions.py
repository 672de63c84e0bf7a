"""Learns what FedRecon needs to know of a model, its loss and its metrics, from a call of each."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore import checks, structure
from fedcore.learning.metrics import keras_metrics
from fedcore.learning.models.descriptions import ModelDescription, floats_among, named_statistics
from fedcore.learning.models.keras.losses import Losses
from fedcore.learning.models.keras.network import Network, Output
from fedcore.learning.models.reconstruction import ReconstructionModel
from fedcore.learning.models.reconstruction_clients import Parts, PureStages, Stages, VariableStages
from fedcore.learning.models.reconstruction_keras import KerasReconstructionModel, stores_of
from fedcore.learning.models.variable import Batch
from fedcore.learning.models.weights import ModelWeights, type_of
from fedcore.learning.optimizers.traits import Traits
from fedcore.tensorflow import keras_versions
from fedcore.types.nests import Where

MetricsFn: TypeAlias = Callable[[], Sequence[Any]]


def describe_reconstruction(
    model_fn: Callable[[], ReconstructionModel],
    loss_fn: Callable[[], Any],
    metrics_fn: MetricsFn | None,
) -> tuple[ModelDescription, list[Traits]]:
    """The global weights' description, whose client models are `Stages`; the local ones' traits."""
    with tf.init_scope(), keras_versions.pointing_to_keras_2():
        parts = _made(model_fn, loss_fn, metrics_fn)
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
        new = _made(model_fn, loss_fn, metrics_fn)
        if not _ids(new.model).isdisjoint(_ids(model)):
            advice = "Each client needs its own, so build it inside model_fn."
            raise checks.invalid("model_fn", "a new model from each call", "the same one", advice)
        metrics = dict(zip(parts.metrics, new.metrics.values(), strict=True))
        return VariableStages(new._replace(metrics=metrics), weights)

    def first_weights() -> ModelWeights:
        if isinstance(model, KerasReconstructionModel):
            return weights
        return ReconstructionModel.get_global_variables(model_fn())

    fixed = structure.flatten(variables.non_trainable)
    description = ModelDescription(
        type_of(weights),
        model.input_spec,
        finalizers,
        first_weights,
        at_client,
        list(map(Traits.of, structure.flatten(variables.trainable))),
        is_mixed_float16=network is not None and network.is_mixed_float16,
        statistics=named_statistics(fixed) if network is None else _moving(network, fixed),
        possible_statistics=floats_among(fixed) if network is None else None,
    )
    return description, list(map(Traits.of, structure.flatten(model.local_trainable_variables)))


def _moving(network: Network, variables: Sequence[Any]) -> list[int]:
    moving = set(map(id, stores_of(network.non_trainable[i] for i in network.statistics)))
    return [place for place, variable in enumerate(variables) if id(variable) in moving]


def _ids(model: ReconstructionModel) -> set[int]:
    both = (model.global_trainable_variables, model.local_trainable_variables)
    return set(map(id, structure.flatten(both)))


def _made(
    model_fn: Callable[[], ReconstructionModel],
    loss_fn: Callable[[], Any],
    metrics_fn: MetricsFn | None,
) -> Parts:
    checks.function(model_fn, "model_fn")
    model = model_fn()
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
