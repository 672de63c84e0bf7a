"""The settings of Keras's optimizers that their configs leave out."""

import importlib
from collections.abc import Callable
from typing import Any

from fedcore.keras.typing import StatefulOptimizer, Weight
from fedcore.tensorflow.internals.assumptions import assumption


def optimizer_map(multi_optimizer: Any) -> Callable[[Weight | None], StatefulOptimizer]:
    """A `MultiOptimizer`'s function from a variable to its optimizer."""
    optimizer_maps.require()
    return multi_optimizer._optimizer_map


@assumption("where a MultiOptimizer keeps its map")
def optimizer_maps() -> bool:
    optimizers = importlib.import_module("keras").optimizers
    inner = optimizers.SGD()
    return optimizer_map(optimizers.MultiOptimizer(lambda _: inner))(None) is inner


def weight_decay_exclusions(optimizer: StatefulOptimizer) -> tuple[list[str], bool]:
    if getattr(optimizer, "weight_decay", None) is not None:
        decay_exclusions.require()
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    names = [pattern.pattern] if pattern else []
    return names, bool(getattr(optimizer, "_exclude_from_weight_decay", None))


@assumption("where a Keras optimizer keeps its exclusions from weight decay")
def decay_exclusions() -> bool:
    keras = importlib.import_module("keras")
    optimizer = keras.optimizers.AdamW()
    before = weight_decay_exclusions(optimizer)
    optimizer.exclude_from_weight_decay([keras.Variable(0.0)], ["bias"])
    return (before, weight_decay_exclusions(optimizer)) == (([], False), (["bias"], True))
