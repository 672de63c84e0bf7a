"""Reads the steps of a dataset that TensorFlow has made."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore.runtime.sequences import batches, recipes, steps
from fedcore.runtime.sequences.chains import Chain, Link
from fedcore.runtime.sequences.recipes import Recipe
from fedcore.runtime.sequences.steps import Step
from fedcore.runtime.sequences.tensors import Tensors
from fedcore.tensorflow.data.element_functions import ElementFunction
from fedcore.tensorflow.data.forms import ElementForm
from fedcore.tensorflow.internals.datasets import dataset_class, dataset_settings
from fedcore.tensorflow.specs import to_array
from fedcore.tensorflow.typing import Dataset

# A step and its numbers.
Read: TypeAlias = tuple[Step, Sequence[Any]]
# Gives one of a dataset's settings by its name.
_Settings: TypeAlias = Callable[[str], Any]

_LONGEST_RANGE = 2**62


def source_of(dataset: Dataset) -> Recipe | None:
    """That of an eager dataset of tensors or of a range; None for any other."""
    name, get = dataset_class(dataset), dataset_settings(dataset)
    if name not in ("TensorSliceDataset", "TensorDataset", "RangeDataset"):
        return None
    form = ElementForm.of(dataset.element_spec)
    if name == "RangeDataset":
        numbers = _numbers(get, "start", "stop", "step")
        rows = Recipe(Chain.of(form), recipes.NO_ROWS, (0, len(range(*numbers)[:_LONGEST_RANGE])))
        return rows.then([Link(steps.Range(form.components[0]), form, numbers)])
    if not form.is_dense:
        return None
    arrays = (x if name == "TensorSliceDataset" else x[None] for x in map(to_array, get("tensors")))
    return Recipe.of_rows(form, [Tensors([array]) for array in arrays])


def link_of(dataset: Dataset) -> Link | None:
    """The last step of an eager dataset; None if it is not one that a chain can hold."""
    read = _READERS.get(dataset_class(dataset))
    if read is None or (found := read(dataset_settings(dataset))) is None:
        return None
    return Link(found[0], ElementForm.of(dataset.element_spec), tuple(found[1]))


def _numbers(get: _Settings, *names: str) -> tuple[Any, ...]:
    return tuple(to_array(get(name)).item() for name in names)


def repeat(count: int) -> Read:
    return steps.Repeat.times(count), (count,)


def shuffle(numbers: Sequence[Any], reshuffles: bool) -> Read:
    return steps.Shuffle(any(numbers[1:]), reshuffles), numbers


def _shuffle(get: _Settings) -> Read:
    reshuffles = get("reshuffle_each_iteration") is not False
    return shuffle(_numbers(get, "buffer_size", "seed", "seed2"), reshuffles)


def _batch(get: _Settings, paddings: Any = None) -> Read:
    return batches.Batch(_numbers(get, "drop_remainder")[0], paddings), _numbers(get, "batch_size")


def _padded_batch(get: _Settings) -> Read:
    given = (map(to_array, tf.nest.flatten(get(x))) for x in ("padded_shapes", "padding_values"))
    return _batch(get, tuple(map(batches.Padding.of, *given)))


def _map(get: _Settings, parallel: Any = None) -> Read:
    return steps.Map(ElementFunction.of(get("map_func").function), parallel), ()


_READERS: dict[str, Callable[[_Settings], Read | None]] = {
    "RepeatDataset": lambda get: repeat(*_numbers(get, "count")),
    "TakeDataset": lambda get: (steps.Take(), _numbers(get, "count")),
    "SkipDataset": lambda get: (steps.Skip(), _numbers(get, "count")),
    "ShardDataset": lambda get: (steps.Shard(), _numbers(get, "num_shards", "index")),
    "PrefetchDataset": lambda get: (steps.Prefetch(), _numbers(get, "buffer_size")),
    "CacheDataset": lambda get: None if _numbers(get, "filename")[0] else (steps.Cache(), ()),
    "ShuffleDataset": _shuffle,
    "BatchDataset": _batch,
    "ParallelBatchDataset": _batch,
    "PaddedBatchDataset": _padded_batch,
    "MapDataset": _map,
    "ParallelMapDataset": lambda get: _map(
        get, (*_numbers(get, "num_parallel_calls"), get("deterministic"))
    ),
    "FilterDataset": lambda get: (steps.Filter(ElementFunction.of(get("predicate").function)), ()),
}
