"""Running simulations, and data to run them on."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.program.client_states import ClientStates
from fedcore.simulation.best import KeepBest
from fedcore.simulation.round_metrics import EVALUATION_METRICS_PREFIX
from fedcore.simulation.sampling import build_uniform_sampling_fn
from fedcore.simulation.stopping import Patience
from fedcore.simulation.training_loop import (
    EVALUATION_TIME_KEY,
    ROUND_NUMBER_KEY,
    ROUND_TIME_KEY,
    TRAINING_TIME_KEY,
    run_training_process,
)

if TYPE_CHECKING:
    from fedcore.learning.fleets.devices import Devices
    from fedcore.learning.fleets.synchronous import SynchronousRounds
    from fedcore.simulation import baselines, datasets, models
    from fedcore.simulation.composing import (
        SequenceTypeNotAssignableError,
        SequenceTypeNotFoundError,
        compose_dataset_computation_with_computation,
        compose_dataset_computation_with_iterative_process,
        compose_dataset_computation_with_learning_process,
    )

__all__ = [
    "EVALUATION_METRICS_PREFIX",
    "EVALUATION_TIME_KEY",
    "ROUND_NUMBER_KEY",
    "ROUND_TIME_KEY",
    "TRAINING_TIME_KEY",
    "ClientStates",
    "Devices",
    "KeepBest",
    "Patience",
    "SequenceTypeNotAssignableError",
    "SequenceTypeNotFoundError",
    "SynchronousRounds",
    "baselines",
    "build_uniform_sampling_fn",
    "compose_dataset_computation_with_computation",
    "compose_dataset_computation_with_iterative_process",
    "compose_dataset_computation_with_learning_process",
    "datasets",
    "models",
    "run_training_process",
]
__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "baselines": None,
        "datasets": None,
        "models": None,
        "Devices": "fedcore.learning.fleets.devices",
        "SynchronousRounds": "fedcore.learning.fleets.synchronous",
        "SequenceTypeNotAssignableError": f"{__name__}.composing",
        "SequenceTypeNotFoundError": f"{__name__}.composing",
        "compose_dataset_computation_with_computation": f"{__name__}.composing",
        "compose_dataset_computation_with_iterative_process": f"{__name__}.composing",
        "compose_dataset_computation_with_learning_process": f"{__name__}.composing",
    },
)
