"""The variables of Keras 2's optimizers, and the settings that their configs leave out."""

import importlib
from typing import Any

import tensorflow as tf

from fedcore.keras.typing import StatefulOptimizer, Weight
from fedcore.tensorflow.internals.assumptions import assumption


def weight_decay_exclusions(optimizer: StatefulOptimizer) -> tuple[list[str], bool]:
    if getattr(optimizer, "weight_decay", None) is not None:
        decay_exclusions.require()
    names = list(vars(optimizer).get("_exclude_from_weight_decay_names", ()))
    return names, bool(getattr(optimizer, "_exclude_from_weight_decay", None))


@assumption("where a Keras 2 optimizer keeps its exclusions from weight decay")
def decay_exclusions() -> bool:
    keras = importlib.import_module("tf_keras")
    optimizer = keras.optimizers.AdamW()
    before = weight_decay_exclusions(optimizer)
    optimizer.exclude_from_weight_decay([tf.Variable(0.0)], ["bias"])
    return (before, weight_decay_exclusions(optimizer)) == (([], False), (["bias"], True))


def build(optimizer: Any, weights: list[Weight]) -> Any:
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
    build(optimizer, [tf.Variable([0.0])]).assign(0.25)
    has_slot = any(variable.shape == [1] for variable in optimizer.variables())
    return has_slot and float(optimizer.learning_rate.numpy()) == 0.25
