"""Models that keep their weights and metrics in variables."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from fedcore import checks
from fedcore.keras.functions import unconverted
from fedcore.keras.typing import Finalizer, Nest, Specs
from fedcore.tensorflow.typing import Tensor
from fedcore.types import containers

BATCH_FORMS = "(x, y), (x, y, sample_weight), or a mapping with those keys"


class BatchOutput(NamedTuple):
    """What a forward pass gives: the scalar to minimise, the predictions and the batch's size."""

    loss: Any = None
    predictions: Nest = None
    num_examples: Any = None


class VariableModel(abc.ABC):
    """A model for the algorithms. Make all its variables in the constructor.

    Its batch statistics, which the server averages, are the non-trainable floats whose names start
    with `moving_`. `average_batch_statistics=True` makes them all its non-trainable floats.
    """

    @property
    @abc.abstractmethod
    def trainable_variables(self) -> Nest:
        """The variables that clients train and the server aggregates."""

    @property
    @abc.abstractmethod
    def non_trainable_variables(self) -> Nest:
        """The variables that are sent to clients. Only moving statistics come back."""

    @property
    @abc.abstractmethod
    def local_variables(self) -> Nest:
        """The variables that start anew on each client, such as those of metrics."""

    @property
    @abc.abstractmethod
    def input_spec(self) -> Specs:
        """The nest of `tf.TensorSpec`s that describes a batch."""

    @abc.abstractmethod
    def forward_pass(self, batch_input: Nest, training: bool = True) -> BatchOutput:
        """Runs the model on a batch and updates the metrics."""

    @abc.abstractmethod
    def predict_on_batch(self, batch_input: Nest, training: bool = True) -> Nest:
        """The predictions for a batch's inputs, without labels."""

    @abc.abstractmethod
    def report_local_unfinalized_metrics(self) -> Nest:
        """For each metric's name, values that can be summed over clients."""

    @abc.abstractmethod
    def metric_finalizers(self) -> Mapping[str, Finalizer]:
        """For each metric's name, a function from those sums to the metric."""

    @abc.abstractmethod
    def reset_metrics(self) -> None:
        """Puts the metrics back to their first values."""


def as_tensor(value: Any) -> Tensor | None:
    """Leaves None, and ragged and sparse tensors, as they are."""
    return value if value is None or tf.is_tensor(value) else tf.convert_to_tensor(value)


class Batch(NamedTuple):
    x: Nest
    y: Nest = None
    sample_weight: Nest = None


def is_absent(part: object) -> bool:
    """Inside a computation, the None in a dataset's element is an empty tuple."""
    return isinstance(part, tuple) and not part


@unconverted
def split_batch(batch: Nest) -> Batch:
    """A batch's inputs, labels and sample weights. The last two may be None."""
    inputs, labels, weight = _parts_of(batch)
    return Batch(inputs, labels, None if is_absent(weight) else weight)


def _parts_of(batch: Nest) -> Batch:
    if not isinstance(batch, Mapping) and not tf.is_tensor(batch):
        names, items = containers.fields(batch) or ((), ())
        if len(items) in (2, 3):
            keys = Batch._fields[: len(items)]
            is_named = set(names) == set(keys)
            return Batch(*(items[names.index(key)] for key in keys) if is_named else items)
    if isinstance(batch, Mapping) and "x" in batch:
        return Batch(*map(batch.get, Batch._fields))
    raise checks.invalid("batch", BATCH_FORMS, f"{batch!r:.300}")
