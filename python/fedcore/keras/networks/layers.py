"""Finds the layers of a Keras model, and adjusts those that are no function of their weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.typing import Nest, Normalization
from fedcore.tensorflow.internals.patches import attributes_replaced


def layers_within(model: object, kind: type | tuple[type, ...]) -> list[Any]:
    """The layers of this class at any depth. `model.layers` stops at layers that are no models."""
    found: dict[int, Any] = {}
    waiting, seen = [model], set()
    any_layer = versions.classes("layers.Layer")
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        if isinstance(item, any_layer):
            found[id(item)] = item
            waiting.extend(vars(item).values())
        elif isinstance(item, list | tuple | dict):
            waiting.extend(item.values() if isinstance(item, dict) else item)
        else:
            continue
        seen.add(id(item))
    return [layer for layer in found.values() if isinstance(layer, kind)]


def normalizations(model: object) -> list[Normalization]:
    """The `Normalization` layers with weights. Each computes with a copy of those."""
    found = layers_within(model, versions.classes("layers.Normalization"))
    return [layer for layer in found if layer.weights]


@contextlib.contextmanager
def reading_their_weights(layers: list[Normalization]) -> Iterator[None]:
    """For a while, these `normalizations` copy their weights again whenever they are called."""
    with contextlib.ExitStack() as changes:
        for layer in layers:
            call = functools.partial(_call_afresh, layer, layer.call)
            changes.enter_context(attributes_replaced(layer, call=call))
        yield


@tf.autograph.experimental.do_not_convert
def _call_afresh(
    layer: Normalization, call: Callable[..., Nest], *args: object, **kwargs: object
) -> Nest:
    with attributes_replaced(layer, mean=None, variance=None):
        layer.finalize_state()
        return call(*args, **kwargs)
