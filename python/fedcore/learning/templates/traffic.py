"""The bytes of weights that travel between the server and one client in a round."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fedcore import structure
from fedcore.learning.models.weights import ModelWeights
from fedcore.runtime.values import layouts
from fedcore.types import TensorType, Type, nests


class Traffic(NamedTuple):
    down: int
    up: int

    def plus(self, down: Type, up: Type) -> "Traffic":
        return Traffic(self.down + _bytes_of(down), self.up + _bytes_of(up))


def of_round(weights_type: Any, update_type: Type, statistics: Sequence[int]) -> Traffic:
    """Of the non-trainable weights only the `statistics` travel: a device has the others."""
    if getattr(weights_type, "python_container", None) is not ModelWeights:
        return Traffic(0, 0).plus(weights_type, update_type)
    fixed = weights_type.non_trainable
    others = structure.flatten(nests.pack(fixed, iter(nests.leaf_types(fixed))))
    moving = sum(_bytes_of(others[place]) for place in statistics)
    return Traffic(moving, moving).plus(weights_type.trainable, update_type)


def is_fixed(*kinds: Type) -> bool:
    """Whether the types alone give their values' sizes."""
    leaves = (leaf for kind in kinds for leaf in nests.leaf_types(kind))
    return all(isinstance(leaf, TensorType) and layouts.is_fixed(leaf) for leaf in leaves)


def _bytes_of(kind: Type) -> int:
    return sum(map(layouts.fixed_size, nests.leaf_types(kind)))
