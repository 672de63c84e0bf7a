"""Optimizers as pure functions of a state, weights and gradients."""

from fedcore._lazy import explain_missing_names
from fedcore.learning.optimizers.base import (
    LEARNING_RATE_KEY,
    Optimizer,
    check_weights_gradients_match,
    handle_indexed_slices_gradients,
)
from fedcore.learning.optimizers.rules import (
    build_adagrad,
    build_adam,
    build_adamw,
    build_rmsprop,
    build_sgdm,
    build_yogi,
)
from fedcore.learning.optimizers.scheduling import schedule_learning_rate

__all__ = [
    "LEARNING_RATE_KEY",
    "Optimizer",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_rmsprop",
    "build_sgdm",
    "build_yogi",
    "check_weights_gradients_match",
    "handle_indexed_slices_gradients",
    "schedule_learning_rate",
]
explain_missing_names(__name__)
