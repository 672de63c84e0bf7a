"""The settings of Keras's optimizers that their configs leave out."""

import importlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedcore.keras.internals.keras_models import library_of
from fedcore.tensorflow.internals.assumptions import assumption


def optimizer_map(multi_optimizer: Any) -> Callable[[Any], Any]:
    """A `MultiOptimizer`'s function from a variable to its optimizer."""
    optimizer_maps.require()
    return multi_optimizer._optimizer_map


@assumption("where a MultiOptimizer keeps its map")
def optimizer_maps() -> bool:
    optimizers = importlib.import_module("keras").optimizers
    inner = optimizers.SGD()
    return optimizer_map(optimizers.MultiOptimizer(lambda _: inner))(None) is inner


def weight_decay_exclusions(optimizer: Any) -> tuple[str | None, bool]:
    """The pattern of names that a Keras optimizer exempts, and whether it lists variables too."""
    _require_exclusions(optimizer)
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return pattern and pattern.pattern, bool(getattr(optimizer, "_exclude_from_weight_decay", None))


def keras_2_decay_exclusions(optimizer: Any) -> list[str]:
    """The patterns of names that a Keras 2 optimizer exempts from weight decay."""
    _require_exclusions(optimizer)
    return list(vars(optimizer).get("_exclude_from_weight_decay_names", ()))


def _require_exclusions(optimizer: Any) -> None:
    if getattr(optimizer, "weight_decay", None) is not None:
        decay_exclusions.require(library_of(optimizer))


@assumption("where a Keras optimizer keeps its exclusions from weight decay")
def decay_exclusions(library: str) -> bool:
    keras = importlib.import_module(library)
    optimizer = keras.optimizers.AdamW()
    variable = keras.Variable(0.0) if library == "keras" else tf.Variable(0.0)
    before = weight_decay_exclusions(optimizer)
    optimizer.exclude_from_weight_decay([variable], ["bias"])
    pattern, has_variables = weight_decay_exclusions(optimizer)
    names = [pattern] if library == "keras" else keras_2_decay_exclusions(optimizer)
    return before == (None, False) and has_variables and names == ["bias"]


def build_keras_2_optimizer(optimizer: Any, weights: list[Any]) -> Any:
    """Makes its variables, and gives the one that holds a constant learning rate, if any does."""
    legacy = importlib.import_module("tf_keras").optimizers.legacy
    built_optimizers.require(is_legacy := isinstance(optimizer, legacy.Optimizer))
    if is_legacy:
        optimizer._create_all_weights(weights)
        return optimizer._hyper.get("learning_rate")
    optimizer.build(weights)
    return getattr(optimizer, "_learning_rate", None)


@assumption("how a Keras 2 optimizer makes its variables")
def built_optimizers(is_legacy: bool) -> bool:
    optimizers = importlib.import_module("tf_keras").optimizers
    optimizer = (optimizers.legacy if is_legacy else optimizers).SGD(0.5, momentum=0.5)
    build_keras_2_optimizer(optimizer, [tf.Variable([0.0])]).assign(0.25)
    has_slot = any(variable.shape == [1] for variable in optimizer.variables())
    return has_slot and float(optimizer.learning_rate.numpy()) == 0.25
