"""Learning processes, and the four parts that they are composed of."""

from fedcore._lazy import explain_missing_names
from fedcore.learning.templates.client_work import (
    build_functional_model_delta_client_work,
    build_model_delta_client_work,
)
from fedcore.learning.templates.composing import LearningAlgorithmState, compose_learning_process
from fedcore.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
    LearningProcessOutput,
)
from fedcore.learning.templates.server_work import (
    build_apply_optimizer_finalizer,
    build_broadcast_process,
    reject_non_finite_update,
)

__all__ = [
    "ClientResult",
    "ClientWorkProcess",
    "DistributionProcess",
    "FinalizerProcess",
    "LearningAlgorithmState",
    "LearningProcess",
    "LearningProcessOutput",
    "build_apply_optimizer_finalizer",
    "build_broadcast_process",
    "build_functional_model_delta_client_work",
    "build_model_delta_client_work",
    "compose_learning_process",
    "reject_non_finite_update",
]
explain_missing_names(__name__)
