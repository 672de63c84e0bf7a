"""Keras's layers that lose a padding mask, in `fit` too."""

import warnings
from typing import Any

from fedcore.keras import versions
from fedcore.keras.networks.layers import layers_within
from fedcore.keras.typing import Model


def warn_of_dropped_masks(model: Model) -> None:
    if names := _dropping_masks(model):
        warnings.warn(
            f"In this version of Keras, the layers {names} do not pass a padding mask on, so later "
            "layers, the loss and the metrics take padded steps for data. Set "
            "`layer.supports_masking = True` on each before it goes into the model.",
            stacklevel=3,
        )


def _dropping_masks(model: Model) -> list[str]:
    def found(name: str) -> list[Any]:
        return layers_within(model, versions.classes(f"layers.{name}"))

    if not found("Masking") and not any(layer.mask_zero for layer in found("Embedding")):
        return []
    wrappers = found("Bidirectional")
    wrapped = {id(inner) for outer in wrappers for inner in layers_within(outer, object)}
    recurrent = [*wrappers, *(layer for layer in found("RNN") if id(layer) not in wrapped)]
    sequences = [layer for layer in recurrent if layer.return_sequences] + found("TimeDistributed")
    return sorted(layer.name for layer in sequences if not layer.supports_masking)
