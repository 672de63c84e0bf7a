"""Functional models that were made of layers, which do more in training than predict."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fedcore import checks, structure
from fedcore.keras.functions import unconverted
from fedcore.keras.models.functional import FunctionalModel
from fedcore.keras.models.variable import Batch
from fedcore.keras.optimizers.traits import Traits
from fedcore.keras.typing import Nest, Training
from fedcore.tensorflow.typing import Tensor

_CALL = "_fedcore_call"


class Forward(NamedTuple):
    predictions: Nest
    # The scalar to minimise.
    loss: Tensor
    # The flat non-trainable weights after the batch.
    non_trainable: list[Tensor]
    # What a `loss` metric shows, which is without the regularisers.
    reported: Tensor


class LayeredModel(FunctionalModel):
    """The algorithms call `forward(weights, batch, training)`.

    Args:
        forward: Gives a `Forward`.
        has_own_terms: Whether its loss is more than `loss_fn`, as with regularisers.
        traits: Those of the flat trainable weights.
        statistics: The places of the flat non-trainable weights that training moves.
        is_mixed_float16: Whether its loss needs scaling.
        **parts: The arguments of `FunctionalModel`.
    """

    def __init__(
        self,
        forward: Callable[[Nest, Batch, Training], Forward],
        has_own_terms: bool,
        traits: Sequence[Traits],
        statistics: Sequence[int],
        is_mixed_float16: bool,
        **parts: Any,
    ) -> None:
        self.forward, self.has_own_terms = forward, has_own_terms
        self.traits, self.statistics, self.is_mixed_float16 = traits, statistics, is_mixed_float16
        self._bare_predict, self.bare_loss = parts["predict_on_batch_fn"], parts["loss_fn"]
        if has_own_terms:
            parts |= {"predict_on_batch_fn": self._noting_call, "loss_fn": self._whole_loss}
        super().__init__(**parts)
        self._are_metrics_sized = True

    @unconverted
    def _noting_call(self, weights: Nest, x: Nest, training: bool = True) -> Nest:
        """`loss` is not given the weights, so the output brings them, as it does Keras's mask."""
        output = self._bare_predict(weights, x, training)
        setattr(_carrier(output), _CALL, (weights, x, training))
        return output

    @unconverted
    def _whole_loss(self, output: Nest, label: Nest, sample_weight: Nest = None) -> Tensor:
        if (call := getattr(_carrier(output), _CALL, None)) is None:
            advice = "The model's regularisers or compute_loss need the weights behind it."
            expected = "what predict_on_batch returned"
            raise checks.invalid("output", expected, "another value", advice)
        weights, x, training = call
        return self.forward(weights, Batch(x, label, sample_weight), training).loss


def _carrier(output: Nest) -> Tensor | None:
    return next(filter(tf.is_tensor, structure.flatten(output)), None)
