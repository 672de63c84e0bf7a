"""What a model is asked to do for a chunk of clients, and what comes of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedcore.runtime import twins
from fedcore.runtime.values.columns import Column
from fedcore.torch import namespace, randomness
from fedcore.torch.optimizers import Stepper
from fedcore.types.arrays import Array


@dataclasses.dataclass(frozen=True)
class Job:
    """Each tensor has a first axis of the clients, or of 1 for all. None may be written to."""

    weights: Sequence[Tensor]
    trainable_count: int
    data: Column
    training: bool
    # Training without one gives the mean gradient.
    stepper: Stepper | None = None
    proximal_strength: float = 0.0
    correction: Sequence[Tensor] | None = None
    # Until Python 3.12 a `cached_property` has one lock for all jobs, which could deadlock.
    _keys: list[Array] = dataclasses.field(default_factory=list, init=False)

    def _first_keys(self) -> Array:
        """Each client's first random key. The weights make it that of one round."""
        trainable = self.weights[: self.trainable_count]
        arrays = [namespace.namespace_of(tensor).to_host(tensor) for tensor in trainable]
        distinct = range(max(map(len, arrays), default=1))
        keys = [randomness.key_of([row(x, client) for x in arrays]) for client in distinct]
        own = np.array(keys, np.uint64) + twins.mixed(twins.ranks_in_chunk())
        return np.broadcast_to(own, len(self.data))

    def step_keys(self, clients: Array | slice, steps: Any, leaves: Sequence[Array]) -> Array:
        """The keys of these clients' batches, after so many steps."""
        if not self._keys:
            self._keys.append(self._first_keys())
        first = self._keys[0][clients] + np.asarray(steps, np.uint64)
        return twins.keys_after(twins.mixed(first), leaves)


class Outcome(NamedTuple):
    """Each has a first axis of the clients."""

    # How far each trainable weight fell, or its mean gradient. Empty for an evaluation.
    changes: list[Tensor]
    examples: Array
    batches: Array
    totals: list[Tensor]
    # By place among all the weights.
    statistics: dict[int, Tensor]


def row(tensor: Tensor, client: int) -> Tensor:
    return tensor[client if len(tensor) > 1 else 0]


def adjusted(
    gradient: Tensor | None, weight: Tensor, start: Tensor, strength: float, correction: Tensor
) -> Tensor | None:
    """With FedProx's term and SCAFFOLD's correction."""
    if strength and gradient is not None:
        gradient = (weight.detach() - start).mul_(strength) + gradient
    if correction is None:
        return gradient
    return correction.clone() if gradient is None else correction + gradient
