"""Copies Keras optimizers, with what their configs leave out."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.internals.keras_optimizers import optimizer_map
from fedcore.keras.typing import StatefulOptimizer

# Older versions of Keras have none.
_MULTI_OPTIMIZER: Any = getattr(keras.optimizers, "MultiOptimizer", None)


def parts(optimizer: StatefulOptimizer) -> Iterator[StatefulOptimizer]:
    """An optimizer, and those that it wraps at any depth."""
    yield optimizer
    for value in list(vars(optimizer).values()):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, keras.Optimizer):
                yield from parts(item)


def chooses_by_name(optimizer: StatefulOptimizer) -> bool:
    """Whether an optimizer treats weights differently by their names."""
    return any(type(part) is _MULTI_OPTIMIZER or _exempt_names(part) for part in parts(optimizer))


def _exempt_names(optimizer: StatefulOptimizer) -> list[str]:
    return versions.of(optimizer).decay_exclusions(optimizer)[0]


def refuse_listed_variables(optimizer: StatefulOptimizer, argument: str) -> None:
    if any(versions.of(part).decay_exclusions(part)[1] for part in parts(optimizer)):
        raise ValueError(
            f"{argument}: exclude_from_weight_decay(var_list=...) names the variables of one "
            "model, but each client trains a copy. Use var_names."
        )


def copier(original: StatefulOptimizer, argument: str) -> Callable[[], StatefulOptimizer]:
    """Makes unused optimizers with the settings of `original`, which is left as it is."""
    refuse_listed_variables(original, argument)
    if type(original) is keras.optimizers.LossScaleOptimizer:
        inner = copier(original.inner_optimizer, argument)
        settings = (original.initial_scale, original.dynamic_growth_steps)
        return lambda: type(original)(inner(), *settings, name=original.name)
    if type(original) is _MULTI_OPTIMIZER:
        return functools.partial(_copy_multi_optimizer, original, argument)
    try:
        with tf.init_scope():
            config = original.get_config()
            type(original).from_config(dict(config))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise TypeError(
            f"{argument}: this {type(original).__name__} cannot be copied through its config. "
            "Pass a function that makes a new one."
        ) from error

    def copy() -> StatefulOptimizer:
        optimizer = type(original).from_config(dict(config))
        for source, target in zip(parts(original), parts(optimizer), strict=False):
            _copy_other_settings(source, target)
        return optimizer

    return copy


def _copy_multi_optimizer(original: StatefulOptimizer, argument: str) -> StatefulOptimizer:
    """Its config could not hold a function, nor an optimizer that two patterns share."""
    choose = optimizer_map(original)
    copy_of = functools.cache(lambda inner: copier(inner, argument)())
    return type(original)(
        lambda variable: copy_of(choose(variable)), original.loss_scale_factor, original.name
    )


def _copy_other_settings(source: StatefulOptimizer, target: StatefulOptimizer) -> None:
    """No config has the exclusions, and that of a user's class may lack its own arguments."""
    if patterns := _exempt_names(source):
        target.exclude_from_weight_decay(var_names=patterns)
    for name, value in vars(source).items():
        is_setting = name in vars(target) and not name.startswith("_") and name != "built"
        if is_setting and isinstance(value, float | int | str | None):
            setattr(target, name, value)
