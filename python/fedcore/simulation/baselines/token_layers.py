"""Layers that treat padding as TFF's models do, whatever the release of Keras.

An LSTM skips the padded steps, but the loss is the mean over every step.
"""

from typing import Any

import tensorflow as tf

from fedcore.simulation.baselines.building import Seeds

_layers: Any = tf.keras.layers


def embedding(tokens: int, width: int, seeds: Seeds) -> Any:
    uniform = tf.keras.initializers.RandomUniform(seed=next(seeds))
    return _layers.Embedding(tokens, width, embeddings_initializer=uniform, mask_zero=True)


def lstm(units: int, kernel_initializer: Any, seeds: Seeds) -> Any:
    layer = _layers.LSTM(
        units,
        return_sequences=True,
        kernel_initializer=kernel_initializer,
        recurrent_initializer=tf.keras.initializers.Orthogonal(seed=next(seeds)),
    )
    # In some releases, it would not hand the mask on to the next one.
    layer.supports_masking = True
    return layer


class Logits(_layers.Dense):
    """A dense layer that keeps the mask from the loss."""

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None
