"""The choices and the kinds of argument that algorithms share."""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from fedcore.learning.model import AnyOptimizer, Model
from fedcore.tracing.values import Value

if TYPE_CHECKING:
    from fedcore.keras.models.functional import FunctionalModel
    from fedcore.keras.models.variable import VariableModel

ModelFn: TypeAlias = "Model | FunctionalModel | Callable[[], VariableModel | Model]"
# The Any is for an optimizer of the model's framework, or a function that makes one.
OptimizerLike: TypeAlias = AnyOptimizer | Any
# From a model's finalizers to a computation that aggregates the clients' metrics.
MetricsAggregator: TypeAlias = Callable[..., Callable[[Value], Value]]


class ClientWeighting(enum.Enum):
    """How much a client's update counts in the mean."""

    UNIFORM = 1
    NUM_EXAMPLES = 2


class LoopImplementation(enum.Enum):
    """TFF's ways of looping over a client's data. Here both give the same, fastest loop."""

    DATASET_ITERATOR = 1
    DATASET_REDUCE = 2
