"""What an optimizer is."""

import abc
import collections
from typing import Any, Generic, TypeVar

import tensorflow as tf

LEARNING_RATE_KEY = "learning_rate"

State = TypeVar("State")
Weights = TypeVar("Weights")
Hparams = TypeVar("Hparams")


class Optimizer(abc.ABC, Generic[State, Weights, Hparams]):
    """An optimizer that holds no variables: its state goes in and comes out of `next`."""

    @abc.abstractmethod
    def initialize(self, specs: Any) -> State:
        """The first state, for weights described by a nest of `tf.TensorSpec`s."""

    @abc.abstractmethod
    def next(self, state: State, weights: Weights, gradients: Any) -> tuple[State, Weights]:
        """The state and weights after one step. A gradient of None leaves its weight alone."""

    def get_hparams(self, state: State) -> Any:
        """The hyperparameters in `state`, by name."""
        return collections.OrderedDict()

    def set_hparams(self, state: State, hparams: Hparams) -> State:
        """`state` with these hyperparameters."""
        return state


def check_like_weights(weights: Any, others: Any, name: str) -> None:
    try:
        tf.nest.assert_same_structure(weights, others)
    except (TypeError, ValueError):
        expected, found = (tf.nest.map_structure(lambda _: "*", x) for x in (weights, others))
        raise ValueError(
            f"{name}: expected the weights' structure {expected}, found {found}."
        ) from None
    pairs = zip(tf.nest.flatten(weights), tf.nest.flatten(others), strict=True)
    for index, (weight, other) in enumerate(pairs):
        if other is None:
            continue
        expected, found = (tf.TensorSpec(x.shape, x.dtype) for x in (weight, other))
        if not expected.is_compatible_with(found):
            raise ValueError(
                f"{name}, tensor {index}: expected {expected.dtype.name} of shape "
                f"{expected.shape} like its weight, found {found.dtype.name} of shape "
                f"{found.shape}."
            )


def check_weights_gradients_match(weights: Any, gradients: Any) -> None:
    """Raises a ValueError unless the two agree in structure, shapes and dtypes."""
    check_like_weights(weights, gradients, "gradients")


def handle_indexed_slices_gradients(gradients: Any) -> Any:
    """`gradients` with each `tf.IndexedSlices` made dense."""
    return tf.nest.map_structure(
        lambda g: tf.convert_to_tensor(g) if isinstance(g, tf.IndexedSlices) else g, gradients
    )
