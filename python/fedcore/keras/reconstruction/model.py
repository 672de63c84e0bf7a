"""Models with weights that never leave a client, which trains them anew in each round."""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from fedcore import checks, structure
from fedcore.keras.functions import unconverted
from fedcore.keras.metrics.keras_metrics import rows_of
from fedcore.keras.models.variable import split_batch
from fedcore.keras.networks.network import Network
from fedcore.keras.reconstruction.network import (
    check_partition,
    stores_of,
    traced_network,
    weights_of,
)
from fedcore.keras.typing import Layer, Metric, Model, Nest, PlainVariable, Specs, Weight
from fedcore.learning.models.weights import ModelWeights
from fedcore.tensorflow.optimise import endless
from fedcore.tensorflow.typing import Dataset, Tensor

# From a client's dataset to two: one to reconstruct the local weights with, and one for afterwards.
ReconstructionDatasetSplitFn: TypeAlias = Callable[[Dataset], tuple[Dataset, Dataset]]


class ReconstructionBatchOutput(NamedTuple):
    """What a forward pass gives. The algorithm has the loss."""

    predictions: Nest
    labels: Nest
    num_examples: Any


class ReconstructionModel(abc.ABC):
    """A model for `build_fed_recon`. The server has its global variables, but not its local ones.

    Make one with `from_keras_model_and_layers`, or subclass it and make all the variables in the
    constructor.
    """

    @property
    @abc.abstractmethod
    def global_trainable_variables(self) -> Nest:
        """The variables that clients train after reconstruction, and the server aggregates."""

    @property
    @abc.abstractmethod
    def global_non_trainable_variables(self) -> Nest:
        """The variables that are sent to clients. Only moving statistics come back."""

    @property
    @abc.abstractmethod
    def local_trainable_variables(self) -> Nest:
        """The variables that each client reconstructs, from their first values."""

    @property
    @abc.abstractmethod
    def local_non_trainable_variables(self) -> Nest:
        """The other variables that start anew on each client."""

    @property
    @abc.abstractmethod
    def input_spec(self) -> Specs:
        """The nest of `tf.TensorSpec`s that describes a batch."""

    @abc.abstractmethod
    def forward_pass(self, batch_input: Nest, training: bool = True) -> ReconstructionBatchOutput:
        """Runs the model. Any object with `predictions`, `labels` and `num_examples` will do."""

    @classmethod
    def get_global_variables(cls, model: ReconstructionModel) -> ModelWeights:
        """The variables whose values are the model weights of a process."""
        return ModelWeights(model.global_trainable_variables, model.global_non_trainable_variables)

    @classmethod
    def get_local_variables(cls, model: ReconstructionModel) -> ModelWeights:
        """The variables that stay at a client."""
        return ModelWeights(model.local_trainable_variables, model.local_non_trainable_variables)

    @classmethod
    @unconverted
    def has_only_global_variables(cls, model: ReconstructionModel) -> bool:
        """Whether there is nothing to reconstruct."""
        return not structure.flatten(cls.get_local_variables(model))

    @classmethod
    def simple_dataset_split_fn(cls, client_dataset: Dataset) -> tuple[Dataset, Dataset]:
        """Uses all of a client's data in both stages."""
        return client_dataset, client_dataset

    @classmethod
    def build_dataset_split_fn(
        cls,
        recon_epochs: int = 1,
        recon_steps_max: int | None = None,
        post_recon_epochs: int = 1,
        post_recon_steps_max: int | None = None,
        split_dataset: bool = False,
    ) -> ReconstructionDatasetSplitFn:
        """A `dataset_split_fn`, which chooses the batches of each stage.

        Args:
            recon_epochs: The passes that reconstruction makes.
            recon_steps_max: The most batches in all those passes together.
            post_recon_epochs: The passes that training or evaluation makes afterwards.
            post_recon_steps_max: The most batches in all those passes together.
            split_dataset: Whether the stages take turns at the batches, reconstruction first.
                Otherwise each has all.

        Returns:
            A function from a batched dataset to a pair of them.
        """
        before = _build_repeat_fn("recon", recon_epochs, recon_steps_max)
        after = _build_repeat_fn("post_recon", post_recon_epochs, post_recon_steps_max)
        takes_turns = checks.flag(split_dataset, "split_dataset")

        def dataset_split_fn(client_dataset: Dataset) -> tuple[Dataset, Dataset]:
            if not takes_turns:
                return before(client_dataset), after(client_dataset)
            fixed = _in_one_order(client_dataset, recon_steps_max, post_recon_steps_max)
            halves = _every_other(fixed, 0), _every_other(fixed, 1)
            return before(halves[0]), after(halves[1])

        return dataset_split_fn

    @classmethod
    def read_metric_variables(
        cls, metrics: Iterable[Metric]
    ) -> collections.OrderedDict[str, list[Tensor]]:
        """For each Keras metric's name, the values of its variables."""
        values: collections.OrderedDict[str, list[Tensor]] = collections.OrderedDict()
        for metric in metrics:
            if metric.name in values:
                raise checks.invalid("metrics", "different names", f"{metric.name!r} twice")
            values[metric.name] = [tf.convert_to_tensor(variable) for variable in metric.variables]
        return values

    @classmethod
    def from_keras_model_and_layers(
        cls,
        keras_model: Model,
        *,
        global_layers: Iterable[Layer],
        local_layers: Iterable[Layer],
        input_spec: Specs,
    ) -> ReconstructionModel:
        """A Keras model, each of whose weights is in a global layer or in a local one.

        Args:
            keras_model: A model that is not compiled.
            global_layers: The layers whose weights the server has.
            local_layers: The layers whose weights stay at a client.
            input_spec: A batch's `tf.TensorSpec`s: a pair of inputs and labels, or a mapping with
                the keys `x` and `y`.

        Returns:
            What the `model_fn` of `build_fed_recon` and `build_fed_recon_eval` is to return.
        """
        # The layers have no weights before the network has built the model.
        network = traced_network(keras_model, input_spec)
        shared = weights_of(global_layers, "global_layers")
        return KerasReconstructionModel(network, shared, weights_of(local_layers, "local_layers"))

    @classmethod
    def from_keras_model_and_variables(
        cls,
        keras_model: Model,
        *,
        global_trainable_variables: Iterable[Weight],
        global_non_trainable_variables: Iterable[Weight],
        local_trainable_variables: Iterable[Weight],
        local_non_trainable_variables: Iterable[Weight],
        input_spec: Specs,
    ) -> ReconstructionModel:
        """As `from_keras_model_and_layers`, for a built model whose weights are listed singly."""
        if not getattr(keras_model, "built", True):
            raise checks.invalid("keras_model", "a built model", "one without weights yet")
        shared = ModelWeights(global_trainable_variables, global_non_trainable_variables)
        local = ModelWeights(local_trainable_variables, local_non_trainable_variables)
        return KerasReconstructionModel(traced_network(keras_model, input_spec), shared, local)


class KerasReconstructionModel(ReconstructionModel):
    def __init__(self, network: Network, shared: ModelWeights, local: ModelWeights) -> None:
        self.network = network
        self._shared = ModelWeights(*map(stores_of, shared))
        self._local = ModelWeights(*map(stores_of, local))
        check_partition(network.model, structure.flatten((self._shared, self._local)))

    @property
    def global_trainable_variables(self) -> list[PlainVariable]:
        return list(self._shared.trainable)

    @property
    def global_non_trainable_variables(self) -> list[PlainVariable]:
        return list(self._shared.non_trainable)

    @property
    def local_trainable_variables(self) -> list[PlainVariable]:
        return list(self._local.trainable)

    @property
    def local_non_trainable_variables(self) -> list[PlainVariable]:
        return list(self._local.non_trainable)

    @property
    def input_spec(self) -> Specs:
        return self.network.input_spec

    @unconverted
    def forward_pass(self, batch_input: Nest, training: bool = True) -> ReconstructionBatchOutput:
        inputs, labels, _ = tf.nest.map_structure(
            lambda x: x if x is None or tf.is_tensor(x) else tf.convert_to_tensor(x),
            split_batch(batch_input),
        )
        rows = tf.cast(rows_of(inputs), tf.int32)
        predictions = self.network.on_variables(inputs, training).predictions
        return ReconstructionBatchOutput(predictions, labels, rows)


def _in_one_order(dataset: Dataset, first_steps: int | None, second_steps: int | None) -> Dataset:
    """Each half makes a pass of its own, in which a shuffle would give it the other's examples."""
    limits = [steps for steps in (first_steps, second_steps) if steps is not None and steps >= 0]
    if len(limits) == 2:
        dataset = dataset.take(2 * max(limits))
    # Of the halves, TensorFlow no longer knows whether they end.
    with tf.control_dependencies([endless.require_end(dataset)]):
        cached = dataset.cache()
    if first_steps is None:
        return cached
    # A pass that stops early leaves the cache empty.
    size = cached.reduce(tf.constant(0, tf.int64), unconverted(lambda count, _: count + 1))
    return cached.take(size)


def _every_other(dataset: Dataset, first: int) -> Dataset:
    """As `shard`, in steps that a computation can follow on packed arrays for several readers."""
    numbered = dataset.scan(0, unconverted(lambda turn, batch: (1 - turn, (turn, batch))))
    chosen = numbered.filter(unconverted(lambda turn, batch: turn == first))
    return chosen.map(unconverted(lambda turn, batch: batch))


def _build_repeat_fn(stage: str, epochs: int, steps: int | None) -> Callable[[Dataset], Dataset]:
    limit = None if steps is None else checks.integer(steps, f"{stage}_steps_max", -1)
    # TensorFlow takes -1 for no end, which is of use with a limit on the steps.
    passes = checks.integer(epochs, f"{stage}_epochs", -1)

    def repeat(dataset: Dataset) -> Dataset:
        dataset = dataset if passes == 1 else dataset.repeat(passes)
        return dataset if limit is None else dataset.take(limit)

    return repeat
