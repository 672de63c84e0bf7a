"""Seeds for Keras's random layers, as a pure function of weights and data.

A stateful stream would depend on the order in which clients run, and would start again when a run
is resumed. A fingerprint differs for each round, client and step, and needs no state.
"""

import tensorflow as tf

from fedcore.keras.typing import Nest, Weight
from fedcore.tensorflow.internals.keras_seeds import KERAS_SEED
from fedcore.tensorflow.typing import Tensor


def key_of(values: Nest) -> Tensor:
    """An int64[2] that depends on every bit of a nest of tensors."""
    tensors = tf.nest.flatten(values, expand_composites=True)
    prints = [_fingerprint(tensor) for tensor in tensors if tensor is not None]
    whole = _fingerprint(tf.concat(prints, axis=1) if prints else tf.constant(0))
    return tf.cast(tf.bitcast(tf.reshape(whole, [2, 4]), tf.int32), tf.int64)


def _fingerprint(tensor: Tensor) -> Tensor:
    return tf.fingerprint(tf.reshape(tf.stop_gradient(tensor), [1, -1]))


def is_seed(variable: Weight) -> bool:
    """Whether a Keras variable is the state of a `keras.random.SeedGenerator`."""
    return variable.name == KERAS_SEED
