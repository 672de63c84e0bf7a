"""Labels and sample weights in the form in which `fit` hands them to a loss or a metric."""

from typing import Any

import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.functions import unconverted
from fedcore.keras.metrics.identifiers import is_chosen_by_shape
from fedcore.keras.typing import Loss, Metric, Nest
from fedcore.tensorflow.typing import Tensor


def is_keras_own(consumer: object) -> bool:
    """Whether a loss or a metric is of one of Keras's classes, and not of a user's."""
    return versions.is_stock(type(consumer))


@unconverted
def fitted(
    consumer: Loss | Metric, labels: Nest, predictions: Nest, weight: Nest
) -> tuple[Nest, Nest]:
    """The labels and the sample weights for a Keras loss or metric."""
    if not all(isinstance(x, tf.Tensor) for x in (labels, predictions)):
        return labels, weight
    if not predictions.shape.rank:
        return labels, weight
    if labels.shape.rank is None and is_chosen_by_shape(consumer):
        labels = _one_for_each_score(predictions, labels)
    elif labels.shape.rank is None:
        labels = _shaped_like(predictions, labels, _takes_classes(consumer, labels, predictions))
    if isinstance(weight, tf.Tensor) and weight.shape.rank is None:
        steps = [-1] if predictions.shape.rank > 2 else []
        weight = tf.reshape(weight, [tf.shape(predictions)[0], *steps])
    return versions.of(consumer).targets(consumer, labels, predictions, weight)


def _takes_classes(consumer: Any, labels: Tensor, predictions: Tensor) -> bool:
    """Whether there is one label for each row of scores."""
    function = getattr(consumer, "fn", None)
    if "sparse" in f"{type(consumer).__name__} {getattr(function, '__name__', '')}".lower():
        return True
    if hasattr(consumer, "sparse_y_true"):
        return bool(consumer.sparse_y_true and not consumer.sparse_y_pred)
    is_wrapper = type(consumer).__name__.endswith("Wrapper")
    if versions.is_stock(function if is_wrapper else type(consumer)):
        return False
    # Of a user's own code, only the name and the labels' dtype tell.
    is_dense = "categorical" in consumer.name.lower() or "binary" in consumer.name.lower()
    return labels.dtype.is_integer and not is_dense and (predictions.shape[-1] or 0) > 1


def _shaped_like(predictions: Tensor, labels: Tensor, are_classes: bool) -> Tensor:
    """Labels of another size fail here, and are never broadcast."""
    kept = slice(-1 if are_classes else None)
    return tf.ensure_shape(tf.reshape(labels, tf.shape(predictions)[kept]), predictions.shape[kept])


def _one_for_each_score(predictions: Tensor, labels: Tensor) -> Tensor:
    """Labels that turn out to be classes become one-hot."""
    labels = tf.cast(labels, tf.float32)

    def one_hot() -> Tensor:
        classes = tf.cast(_shaped_like(predictions, labels, True), tf.int32)
        return tf.one_hot(classes, tf.shape(predictions)[-1])

    labels = tf.cond(tf.equal(tf.size(labels), tf.size(predictions)), lambda: labels, one_hot)
    return _shaped_like(predictions, labels, False)
