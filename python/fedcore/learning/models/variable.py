"""Models that keep their weights and metrics in variables."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class BatchOutput(NamedTuple):
    """What a forward pass gives: the scalar to minimise, the predictions and the batch's size."""

    loss: Any = None
    predictions: Any = None
    num_examples: Any = None


class VariableModel(abc.ABC):
    """A model for the algorithms. Make all its variables in the constructor."""

    @property
    @abc.abstractmethod
    def trainable_variables(self) -> Any:
        """The variables that clients train and the server aggregates."""

    @property
    @abc.abstractmethod
    def non_trainable_variables(self) -> Any:
        """The variables that are sent to clients, and never sent back."""

    @property
    @abc.abstractmethod
    def local_variables(self) -> Any:
        """The variables that start anew on each client, such as those of metrics."""

    @property
    @abc.abstractmethod
    def input_spec(self) -> Any:
        """The nest of `tf.TensorSpec`s that describes a batch."""

    @abc.abstractmethod
    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        """Runs the model on a batch and updates the metrics."""

    @abc.abstractmethod
    def predict_on_batch(self, batch_input: Any, training: bool = True) -> Any:
        """The predictions for a batch's inputs, without labels."""

    @abc.abstractmethod
    def report_local_unfinalized_metrics(self) -> Any:
        """For each metric's name, values that can be summed over clients."""

    @abc.abstractmethod
    def metric_finalizers(self) -> Any:
        """For each metric's name, a function from those sums to the metric."""

    @abc.abstractmethod
    def reset_metrics(self) -> None:
        """Puts the metrics back to their first values."""


def split_batch(batch: Any) -> tuple[Any, Any]:
    """A batch's inputs and labels."""
    if isinstance(batch, Mapping) and "x" in batch:
        return batch["x"], batch.get("y")
    if not isinstance(batch, Sequence) or len(batch) != 2:
        raise ValueError(
            "Expected a batch to be a pair (inputs, labels) or a mapping with the keys x and y, "
            f"found {batch!r:.300}."
        )
    if getattr(batch, "_fields", None) == ("y", "x"):
        return batch[1], batch[0]
    return batch[0], batch[1]
