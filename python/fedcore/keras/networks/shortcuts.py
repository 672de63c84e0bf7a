"""Shorter ways to results that Keras also gives. With small models, each op shows in a round."""

from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.typing import Loss, Metric, Nest
from fedcore.tensorflow.internals import keras_masks
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.typing import Tensor

_PLAIN_CROSSENTROPY = {
    "reduction": "sum_over_batch_size",
    "ignore_class": None,
    "axis": -1,
    "label_smoothing": 0.0,
}
# For comparisons with Keras. Two guesses are right, one of them by a tie.
_CLASSES = np.array([0, 1, 0])
_SCORES = np.array([[2, 2, -1], [0, 3, 1], [-2, 1, 4]], np.float32)


def class_labels(labels: Nest, predictions: Nest) -> Tensor | None:
    """The labels as a vector, if each names a class in one row of unmasked float32 scores."""
    if not (isinstance(labels, tf.Tensor) and isinstance(predictions, tf.Tensor)):
        return None
    has_rows = predictions.dtype == tf.float32 and predictions.shape.rank == 2
    if not has_rows or (predictions.shape[1] or 0) < 2 or not labels.dtype.is_integer:
        return None
    if keras_masks.has_keras_mask(predictions) or not keras_masks.attached_masks.holds("keras"):
        return None
    if labels.shape.rank == 2 and labels.shape[1] == 1:
        labels = tf.squeeze(labels, 1)
    if labels.shape.rank != 1:
        return None
    return labels if labels.dtype in (tf.int32, tf.int64) else tf.cast(labels, tf.int64)


def crossentropy_logits(loss: Any, predictions: Tensor) -> Tensor | None:
    """The logits behind `predictions`, if `loss` is the plain mean of their cross-entropy."""
    if type(loss) not in versions.classes("losses.SparseCategoricalCrossentropy"):
        return None
    config = versions.of(loss).loss_config(loss)
    if getattr(loss, "dtype", "float32") != "float32":
        return None
    if any(config.get(name, plain) != plain for name, plain in _PLAIN_CROSSENTROPY.items()):
        return None
    # Options that a later Keras adds are tried too.
    options = {k: v for k, v in config.items() if isinstance(v, bool | int | float | str | None)}
    kind: Any = type(loss)
    if not _plain_crossentropy.holds(kind, *{**options, "name": "probe"}.items()):
        return None
    if config["from_logits"]:
        return None if predictions.op.type in ("Softmax", "Sigmoid") else predictions
    return predictions.op.inputs[0] if predictions.op.type == "Softmax" else None


@assumption("the arithmetic of Keras's cross-entropy")
def _plain_crossentropy(kind: type[Loss], *options: tuple[str, object]) -> bool:
    loss, logits = kind.from_config(dict(options)), tf.constant(_SCORES)
    found = loss(_CLASSES, logits if dict(options)["from_logits"] else tf.nn.softmax(logits))
    wanted = np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(_CLASSES, logits))
    return np.allclose(found, wanted)


def is_accuracy(metric: Metric) -> bool:
    kinds = versions.classes("metrics.SparseCategoricalAccuracy")
    kind = type(metric)
    return kind in kinds and metric.dtype == "float32" and _plain_accuracy.holds(kind)


@assumption("the variables of Keras's accuracy")
def _plain_accuracy(kind: type[Metric]) -> bool:
    metric = kind(name="probe", dtype="float32")
    for _ in range(2):
        metric.update_state(tf.constant(_CLASSES), tf.constant(_SCORES))
    return [float(variable.numpy()) for variable in metric.variables] == [4, 6]


def count_correct(classes: Tensor, predictions: Tensor) -> Tensor:
    guesses = tf.argmax(predictions, 1, output_type=classes.dtype)
    return tf.reduce_sum(tf.cast(tf.equal(guesses, classes), tf.float32))
