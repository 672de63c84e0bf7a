"""Which of a model's weights each client keeps, and how those join the server's."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedcore import checks, structure
from fedcore.arrays import Tensor, xp
from fedcore.arrays.typing import Nest
from fedcore.learning.model import Model
from fedcore.learning.models.weights import ModelWeights
from fedcore.types import containers, nests

_Item = TypeVar("_Item")

# From a weight's path, such as `dense/kernel`, to whether it stays at the clients.
LocalWeights = Callable[[str], object]


class Own(NamedTuple):
    """What a client keeps. Until it has trained, it takes the server's values for these."""

    has_trained: Any
    # Named by their places among all the flat weights.
    weights: Mapping[str, Tensor]


class Split:
    """Places are those in the flat trainable weights, and then the flat others."""

    def __init__(self, model: Model, is_local: LocalWeights) -> None:
        checks.function(is_local, "local_weights")
        paths, leaves = model.paths(), nests.leaf_types(model.weights_type)
        template = nests.pack(model.weights_type, iter(leaves))
        self.kinds = structure.flatten(template)
        self.trainable_count = count = len(structure.flatten(template.trainable))
        # A frozen weight is the same wherever it is kept.
        changing = [*range(count), *(count + place for place in model.statistics)]
        self.local = [place for place in changing if is_local(paths[place])]
        self.shared = sorted(set(range(count)).difference(self.local))
        places = structure.pack_sequence_as(template.trainable, list(range(count)))
        # The trainable weights' nest, with their places for leaves and without the local ones.
        self.shared_places = _among(places, set(self.shared))
        if not self.local:
            expected = f"a function that chooses some of {[paths[place] for place in changing]}"
            raise checks.invalid("local_weights", expected, "none chosen")

    def named(self, flat: Sequence[_Item], places: Sequence[int]) -> dict[str, _Item]:
        return collections.OrderedDict((f"weight_{place}", flat[place]) for place in places)

    def shared_part(self, flat: Sequence[object] | Mapping[int, object]) -> Nest:
        return structure.map_structure(flat.__getitem__, self.shared_places)

    def untrained(self) -> Own:
        kinds = self.named(self.kinds, self.local)
        return Own(np.False_, structure.map_structure(lambda x: np.zeros(x.shape, x.dtype), kinds))

    def replaced(self, weights: ModelWeights, local: Mapping[str, Tensor]) -> ModelWeights:
        flat = structure.flatten(weights)
        for place in self.local:
            flat[place] = local[f"weight_{place}"]
        return structure.pack_sequence_as(weights, flat)

    def local_part(self, weights: ModelWeights) -> dict[str, Tensor]:
        return self.named(structure.flatten(weights), self.local)

    def at_client(self, weights: ModelWeights, own: Own) -> ModelWeights:
        """In a formula: the server's `weights`, with the client's own if it has any."""
        server = self.local_part(weights)
        chosen = {k: xp.where(own.has_trained, own.weights[k], x) for k, x in server.items()}
        return self.replaced(weights, chosen)


def _among(nest: Nest, places: set[int]) -> Nest:
    if (fields := containers.fields(nest)) is None:
        return nest if nest in places else ()
    kept = [
        (name, _among(item, places))
        for name, item in zip(*fields, strict=True)
        if not places.isdisjoint(structure.flatten(item))
    ]
    if None in fields[0]:
        return (list if isinstance(nest, list) else tuple)(item for _, item in kept)
    return (dict if type(nest) is dict else collections.OrderedDict)(kept)
