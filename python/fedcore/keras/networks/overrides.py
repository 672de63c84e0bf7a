"""The parts of `fit` that a Keras model may replace with its own."""

import inspect

import tensorflow as tf

from fedcore import checks
from fedcore.keras import versions
from fedcore.keras.models.variable import Batch
from fedcore.keras.networks.losses import Losses
from fedcore.keras.typing import Model, Nest, Training
from fedcore.tensorflow.typing import Tensor

_NOT_CALLED = (
    "train_step",
    "test_step",
    "compute_metrics",
    "get_metrics_result",
    "make_train_function",
    "make_test_function",
    "fit",
    "evaluate",
)


def has_own(model: Model, method: str) -> bool:
    found = getattr(model, method)
    function = getattr(found, "__func__", found)
    return not versions.of(model).is_inherited(function, method)


def refuse_uncalled_methods(model: Model) -> None:
    if names := [name for name in _NOT_CALLED if has_own(model, name)]:
        raise checks.invalid(
            "keras_model",
            "one that trains and evaluates with Keras's own methods",
            f"a {type(model).__name__} with its own {', '.join(names)}",
            "fedcore cannot call that. Put a loss of your own in compute_loss and metrics in "
            "metrics=, or write a VariableModel.",
        )


def own_loss(
    model: Model, losses: Losses, batch: Batch, training: Training, predictions: Nest
) -> Tensor:
    """The model's `compute_loss`, as if the model were compiled with `losses`."""
    takes_training = "training" in inspect.signature(model.compute_loss).parameters
    options = {"training": training} if takes_training else {}
    version = versions.of(model)
    dtype = version.loss_dtype(model)

    # Keras adds the penalties to this, so it must have their dtype.
    def compiled(*arguments: Nest) -> Tensor:
        return tf.cast(losses(*arguments), dtype or tf.float32)

    # Keras asks the losses of a compiled model for their metrics.
    vars(compiled)["metrics"] = ()
    with version.compiled_with(model, losses.given, None if losses.is_empty else compiled):
        loss = model.compute_loss(batch.x, batch.y, predictions, batch.sample_weight, **options)
    if loss is None:
        raise ValueError("compute_loss: expected a scalar, found None.")
    loss = tf.convert_to_tensor(loss)
    return loss if loss.dtype == tf.float64 else tf.cast(loss, tf.float32)
