"""Residual networks with group normalisation, which needs no statistics across clients.

As in TFF, only the first convolution and the pooling after it shrink the image.
"""

from typing import Any

import tensorflow as tf

from fedcore.simulation.baselines.building import Seeds

# For each depth, how many blocks each of the four stages has.
_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_WEIGHT_DECAY = 1e-4


def resnet(depth: int, image_shape: tuple[int, int, int], classes: int, seeds: Seeds) -> Any:
    keras = tf.keras
    images = keras.Input(image_shape)
    x = _activated(_convolved(images, seeds, 64, 7, strides=2))
    x = stem = keras.layers.MaxPooling2D(3, 2, "same")(x)
    for stage, blocks in enumerate(_BLOCKS[depth]):
        width = 64 << stage
        sizes = [(width, 3)] * 2 if depth < 50 else [(width, 1), (width, 3), (4 * width, 1)]
        for _ in range(blocks):
            x = _block(x, seeds, sizes, is_activated=x is stem)
    probabilities = keras.layers.Dense(
        classes,
        "softmax",
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.01, seed=next(seeds)),
        kernel_regularizer=keras.regularizers.L2(_WEIGHT_DECAY),
        bias_regularizer=keras.regularizers.L2(_WEIGHT_DECAY),
    )(keras.layers.GlobalAveragePooling2D()(_activated(x)))
    return keras.Model(images, probabilities)


def _block(x: Any, seeds: Seeds, sizes: list[tuple[int, int]], is_activated: bool) -> Any:
    """`sizes` has the filters and the kernel size of each convolution."""
    residual = _convolved(x if is_activated else _activated(x), seeds, *sizes[0])
    for filters, kernel_size in sizes[1:]:
        residual = _convolved(_activated(residual), seeds, filters, kernel_size)
    if x.shape[-1] != residual.shape[-1]:
        x = tf.keras.layers.GroupNormalization()(_convolved(x, seeds, residual.shape[-1], 1))
    return tf.keras.layers.Add()([x, residual])


def _convolved(x: Any, seeds: Seeds, filters: int, kernel_size: int, strides: int = 1) -> Any:
    return tf.keras.layers.Conv2D(
        filters,
        kernel_size,
        strides,
        "same",
        use_bias=False,
        kernel_initializer=tf.keras.initializers.HeNormal(next(seeds)),
        kernel_regularizer=tf.keras.regularizers.L2(_WEIGHT_DECAY),
    )(x)


def _activated(x: Any) -> Any:
    return tf.keras.layers.Activation("relu")(tf.keras.layers.GroupNormalization()(x))
