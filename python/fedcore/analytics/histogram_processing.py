"""Steps on a histogram that is held as a vector of keys and a vector of values."""

from typing import Any

import tensorflow as tf

from fedcore import checks
from fedcore._lazy import explain_missing_names

__all__ = ["threshold_histogram"]
explain_missing_names(__name__)


def threshold_histogram(
    histogram_keys: object, histogram_values: object, threshold: object
) -> tuple[Any, Any]:
    """Returns the keys whose values are at least `threshold`, and those values, as tensors."""
    keys, values = tf.convert_to_tensor(histogram_keys), tf.convert_to_tensor(histogram_values)
    if not keys.shape.is_compatible_with(values.shape):
        raise checks.invalid("histogram_values", f"the keys' shape {keys.shape}", values.shape)
    is_kept = values >= threshold
    return tf.boolean_mask(keys, is_kept), tf.boolean_mask(values, is_kept)
