"""In TensorFlow: a whole dataset as tensors."""

import tensorflow as tf

from fedcore import checks, structure
from fedcore.arrays.typing import Nest
from fedcore.tensorflow import failures
from fedcore.tensorflow.optimise import endless
from fedcore.tensorflow.typing import Dataset, Tensor

_ALL = 2**62


def ending(dataset: Dataset) -> Dataset:
    """The dataset, or a ValueError if it is known to be endless."""
    if not tf.executing_eagerly():
        with tf.control_dependencies([endless.require_end(dataset)]):
            return dataset.take(-1)
    try:
        endless.require_end(dataset)
    except tf.errors.InvalidArgumentError as error:
        raise failures.explain(error, "dataset") from None
    return dataset


def stacked(dataset: Dataset) -> Nest:
    """Elements of known shapes, along a new first axis."""
    return _one_batch(ending(dataset))


def concatenated(dataset: Dataset) -> Tensor:
    """Vectors, end to end."""
    return _one_batch(ending(dataset).unbatch())


def _one_batch(dataset: Dataset) -> Nest:
    # A reduction that appends would copy its state for every element.
    empty = structure.map_structure(
        lambda spec: tf.zeros([0, *spec.shape], spec.dtype), dataset.element_spec
    )
    latest = tf.autograph.experimental.do_not_convert(lambda _, batch: batch)
    return dataset.batch(_ALL).reduce(empty, latest)


def whole_batches(most: int, batch_size: int, argument: str) -> int:
    """How many batches a limit on a client's strings allows, which must be at least one."""
    if most < batch_size:
        advice = "Otherwise no client would give anything."
        raise checks.invalid(argument, f"at least the batch_size of {batch_size}", most, advice)
    return most // batch_size


def limit(value: int | None, argument: str) -> int | None:
    """Checks a positive limit, where None is no limit."""
    return None if value is None else checks.integer(value, argument, 1, 2**63 - 1)
