"""`BaselineTask`: data, and a model that takes it."""

import dataclasses
from collections.abc import Callable

from fedcore import checks
from fedcore.learning.models import VariableModel
from fedcore.simulation.baselines.task_datasets import BaselineTaskDatasets
from fedcore.types import to_type


@dataclasses.dataclass(frozen=True)
class BaselineTask:
    """A learning task.

    Args:
        datasets: Its data and preprocessing.
        model_fn: Makes a new model, which takes the preprocessed training batches. It is called
            once here, to check that.

    Examples:
        >>> baselines = tff.simulation.baselines
        >>> spec = baselines.ClientSpec(num_epochs=1, batch_size=4)
        >>> task = baselines.emnist.create_character_recognition_task(spec, use_synthetic_data=True)
        >>> print(tff.to_type(task.datasets.element_type_structure))
        <float32[?,28,28,1],int32[?]>
    """

    datasets: BaselineTaskDatasets
    model_fn: Callable[[], VariableModel]

    def __post_init__(self) -> None:
        checks.instance(self.datasets, BaselineTaskDatasets, "datasets")
        checks.function(self.model_fn, "model_fn")
        model = self.model_fn()
        checks.instance(model, VariableModel, "model_fn, result")
        taken, given = to_type(model.input_spec), to_type(self.datasets.element_type_structure)
        if not taken.is_assignable_from(given):
            raise checks.invalid("model_fn", f"a model that takes {given}", f"one for {taken}")
