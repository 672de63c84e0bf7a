"""All that the algorithms know of a model. Each framework's package has a subclass of `Model`.

A flat list of weights is in the order of `structure.flatten`, and a place is an index in it.
"""

import abc
import dataclasses
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedcore import structure
from fedcore.arrays import Tensor as Tensor
from fedcore.arrays.typing import Hparams as Hparams
from fedcore.arrays.typing import Metrics, Specs, State
from fedcore.learning.frameworks import AnyOptimizer as AnyOptimizer
from fedcore.learning.frameworks import Framework
from fedcore.learning.frameworks import on_arrays as on_arrays
from fedcore.learning.frameworks import pure as pure
from fedcore.learning.metrics.signatures import Finalizers
from fedcore.learning.models.weights import ModelWeights
from fedcore.tracing.computation import Computation
from fedcore.types import SequenceType, TensorType, nests

# What a client's function sees of its batches: a traced dataset, or a chunk's `Column`.
Batches: TypeAlias = Any


def label_key(names: Container[object]) -> str | None:
    """Which of a batch's names is that of its labels, if any."""
    return next((key for key in ("y", "labels", "label", "target") if key in names), None)


class Tally(NamedTuple):
    """What a pass over a client's data counted."""

    # Two int64 scalars. The batches are needed only of training with a `correction`.
    examples: Tensor
    batches: Tensor
    # Unfinalized, as `metrics.usual.unfinalized` gives them.
    metrics: Metrics
    # By place, the last value of each of the model's `statistics`. An evaluation needs none.
    statistics: Mapping[int, Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class ClientOptimizer:
    """What `Model.train` steps with. A framework's own optimizers are a subclass."""

    # The user's name for it, for errors.
    argument: str
    # The hyperparameters that a round may set, by name, with their first values. A schedule needs
    # `learning_rate`.
    hparams: Mapping[str, Hparams]


@dataclasses.dataclass(frozen=True, eq=False)
class PureOptimizer(ClientOptimizer):
    """One of `learning.optimizers`, or a user's subclass of `Optimizer`."""

    # From a round's `Hparams`, as the framework's own tensors, and a tuple of the flat trainable
    # weights' specs, to the optimizer and its first state. Its `next` takes flat tuples.
    start: Callable[[Hparams, tuple[Specs, ...]], tuple[AnyOptimizer, State]]

    @classmethod
    def of(cls, optimizer: AnyOptimizer, argument: str) -> "PureOptimizer":
        def start(hparams: Hparams, specs: tuple[Specs, ...]) -> tuple[AnyOptimizer, State]:
            state = optimizer.initialize(specs)
            return optimizer, optimizer.set_hparams(state, hparams) if hparams else state

        hparams = optimizer.get_hparams(optimizer.initialize([TensorType(np.float32)]))
        return cls(argument, hparams, start)


class Model(Framework, abc.ABC):
    """A model, its loss and its metrics, as `from_torch` and `from_jax` give them.

    `train`, `gradient` and `evaluate` are called inside a function given to `computation`. Each
    takes a whole client, and must not write to its arguments.
    """

    # That of `ModelWeights`. Frozen weights are among the non-trainable ones.
    weights_type: Any
    data_type: SequenceType
    # As `metrics.usual.finalizers` gives them.
    finalizers: Finalizers
    # The places of the non-trainable weights that training moves, and that the server averages.
    statistics: Sequence[int] = ()
    # Those that a user may ask to have averaged, where fedcore cannot see which ones move.
    possible_statistics: Sequence[int] | None = None
    # The places of the trainable weights whose gradient is their next value, as in float8 layers.
    overwritten: Collection[int] = ()
    # Whether the server's step needs more than the weights' type, such as their constraints.
    constrains_steps = False
    # Whether FedAvg's state holds the clients' hyperparameters.
    keeps_hparams = True
    # Which part of a batch has the labels, if none is named so.
    label_position = -1

    @abc.abstractmethod
    def first_weights(self) -> ModelWeights:
        """The weights of a process's first state, as NumPy arrays."""

    @abc.abstractmethod
    def computation(self, client_fn: Callable[..., object], *types: object) -> Computation:
        """An algorithm's function of one client, written with `xp`, in this model's language."""

    @abc.abstractmethod
    def train(
        self,
        weights: ModelWeights,
        data: Batches,
        optimizer: ClientOptimizer,
        hparams: Hparams,
        proximal_strength: float = 0.0,
        correction: Sequence[Tensor] | None = None,
    ) -> tuple[list[Tensor], Tally]:
        """Takes a step for each batch. Gives how far each flat trainable weight fell.

        A weight's gradient, if it has one, gets `proximal_strength * (weight - first weight)`
        added. `correction` is added to all, and is the gradient of a weight that has none.
        `optimizer` is a `PureOptimizer` or is from `client_optimizer`, and is the same object in
        every round. Whatever `hparams` leaves out keeps its first value.
        """

    @abc.abstractmethod
    def gradient(
        self, weights: ModelWeights, data: Batches, optimizer: AnyOptimizer
    ) -> tuple[list[Tensor], Tally]:
        """The mean of the batches' flat gradients, weighted by their examples; zeros if none.

        `optimizer` will step along it, which matters only if it asks for a scaled loss.
        """

    @abc.abstractmethod
    def evaluate(self, weights: ModelWeights, data: Batches) -> Tally:
        """A pass that is not in training mode."""

    def paths(self) -> list[str]:
        """The name of each flat weight: the trainable ones, and then the others."""
        kind = self.weights_type
        names = ("/".join(map(str, path[1:])) for path, _ in nests.leaves(kind))
        return structure.flatten(nests.pack(kind, names))

    def as_optimizer(self, given: Any) -> Any:
        """`given`, or an `Optimizer` for one of the framework's that holds no variables."""
        return given

    def client_optimizer(self, given: object, argument: str) -> ClientOptimizer:
        """What a user gave. A subclass adapts its framework's, and passes the others on."""
        return PureOptimizer.of(pure(given, argument), argument)

    def initializer(self) -> Computation:
        """A computation without parameters that gives the first weights."""

        def initial_model_weights() -> ModelWeights:
            return self.first_weights()

        return self.server_computation(initial_model_weights)
