"""The padding masks that Keras attaches to TensorFlow's tensors."""

import importlib
import sys
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.internals.assumptions import assumption


def has_keras_mask(tensor: Any) -> bool:
    """Under Keras 3 it may miss one, unless `attached_masks` holds."""
    if "tf_keras" in sys.modules:
        attached_masks.require("tf_keras")
    return getattr(tensor, "_keras_mask", None) is not None


@assumption("how Keras attaches a mask to a tensor")
def attached_masks(library: str) -> bool:
    layer = importlib.import_module(library).layers.Masking(name="probe", dtype="float32")
    masked = layer(tf.constant([[[1.0], [0.0]]]))
    return bool(masked._keras_mask.numpy().tolist() == [[True, False]])
