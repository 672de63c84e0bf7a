"""The padding masks that Keras attaches to TensorFlow's tensors."""

import importlib
import sys

import tensorflow as tf

from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.typing import Tensor


def has_keras_mask(tensor: Tensor) -> bool:
    """Under Keras 3 it may miss one, unless `attached_masks` holds."""
    if "tf_keras" in sys.modules:
        attached_masks.require("tf_keras")
    return getattr(tensor, "_keras_mask", None) is not None


@assumption("how Keras attaches a mask to a tensor")
def attached_masks(library: str) -> bool:
    layer = importlib.import_module(library).layers.Masking(name="probe", dtype="float32")
    masked = layer(tf.constant([[[1.0], [0.0]]]))
    return bool(masked._keras_mask.numpy().tolist() == [[True, False]])
