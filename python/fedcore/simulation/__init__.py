"""Running simulations, and data to run them on."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.simulation.sampling import build_uniform_sampling_fn
from fedcore.simulation.training_loop import (
    EVALUATION_METRICS_PREFIX,
    EVALUATION_TIME_KEY,
    ROUND_NUMBER_KEY,
    ROUND_TIME_KEY,
    TRAINING_TIME_KEY,
    run_training_process,
)

if TYPE_CHECKING:
    from fedcore.simulation import datasets

__all__ = [
    "EVALUATION_METRICS_PREFIX",
    "EVALUATION_TIME_KEY",
    "ROUND_NUMBER_KEY",
    "ROUND_TIME_KEY",
    "TRAINING_TIME_KEY",
    "build_uniform_sampling_fn",
    "datasets",
    "run_training_process",
]
__getattr__, __dir__ = lazy_attributes(__name__, {"datasets": None})
