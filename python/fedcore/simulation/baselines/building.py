"""What the ready-made tasks are put together from."""

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from fedcore import checks
from fedcore.learning.models import VariableModel, from_keras_model
from fedcore.simulation.baselines.client_spec import ClientSpec, chosen_examples
from fedcore.simulation.baselines.task import BaselineTask
from fedcore.simulation.baselines.task_datasets import BaselineTaskDatasets
from fedcore.simulation.datasets.client_data import DatasetFn

_Model = TypeVar("_Model", bound=enum.Enum)
# A new Keras model, its loss and its metrics.
Parts = tuple[Any, Any, list[Any]]
Seeds = Iterator[int | None]


def chosen_model(model_id: object, models: type[_Model]) -> _Model:
    try:
        return models(model_id)
    except ValueError:
        expected = f"one of {[model.value for model in models]}"
        raise checks.invalid("model_id", expected, checks.brief(model_id)) from None


def checked_seed(debug_seed: int | None) -> int | None:
    return None if debug_seed is None else checks.integer(debug_seed, "debug_seed")


def seeds(seed: int | None) -> Seeds:
    """A seed for each random part of a model, in the order of its making."""
    return itertools.repeat(None) if seed is None else itertools.count(seed + 1)


def glorot(seeds: Seeds) -> Any:
    """Keras's default for a kernel."""
    return tf.keras.initializers.GlorotUniform(next(seeds))


def preprocessing(
    spec: ClientSpec, to_model_batch: Callable[[Any], Any], seed: int | None
) -> DatasetFn:
    """The map comes last, so that it runs once a batch, and inside the computation."""
    return lambda data: chosen_examples(spec, data, seed).batch(spec.batch_size).map(to_model_batch)


def classifier(model: Any) -> Parts:
    """For a model that gives each class's probability."""
    loss = tf.keras.losses.SparseCategoricalCrossentropy()
    return model, loss, [tf.keras.metrics.SparseCategoricalAccuracy()]


def keras_task(
    datasets: BaselineTaskDatasets, make_parts: Callable[[Seeds], Parts], seed: int | None
) -> BaselineTask:
    # So that `model_fn` holds none of the data.
    input_spec = datasets.element_type_structure

    def model_fn() -> VariableModel:
        model, loss, metrics = make_parts(seeds(seed))
        return from_keras_model(model, loss, input_spec, metrics=metrics)

    return BaselineTask(datasets, model_fn)
