"""The clients' changes to non-trainable weights, such as BatchNormalization's statistics."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedcore import checks, structure
from fedcore.arrays import Tensor, xp
from fedcore.arrays.typing import Metrics
from fedcore.learning import finite
from fedcore.learning.model import Model, Tally
from fedcore.learning.models.weights import ModelWeights
from fedcore.types import tensors


class Changes(NamedTuple):
    """A client's part of the statistics' weighted mean."""

    examples: Tensor
    # Each statistic's change times `examples`, named by its place among the non-trainable weights.
    weighted: Mapping[str, Tensor]


class Report(NamedTuple):
    """A client's unfinalized metrics, and its `Changes`."""

    metrics: Metrics
    changes: Changes


def name_of(place: int) -> str:
    return f"weight_{place}"


def place_of(name: str) -> int:
    return int(name.removeprefix("weight_"))


def averaged(model: Model, choice: bool | None) -> Sequence[int]:
    """The places of those that the server averages. `choice` is `average_batch_statistics`."""
    if choice is None:
        return model.statistics
    if not checks.flag(choice, "average_batch_statistics"):
        return ()
    return model.statistics if model.possible_statistics is None else model.possible_statistics


def signed(statistic: Tensor) -> Tensor:
    """In a dtype that can hold its changes, as a boolean or an unsigned one cannot."""
    is_float = tensors.is_floating(xp.dtype(statistic))
    return statistic if is_float else xp.astype(statistic, np.int64)


def changes_of(tally: Tally, weights: ModelWeights, places: Sequence[int]) -> Changes:
    start, count = structure.flatten(weights.non_trainable), xp.astype(tally.examples, np.float64)
    moves = (signed(tally.statistics[i]) - signed(start[i]) for i in places)
    changes = [count * xp.astype(move, np.float64) for move in moves]
    changes, count = finite.unless_finite(changes, count, xp.zeros_like(count))
    return Changes(count, collections.OrderedDict(zip(map(name_of, places), changes, strict=True)))
