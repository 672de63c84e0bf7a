"""The clients' changes to non-trainable weights, such as BatchNormalization's statistics."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fedcore import checks, structure
from fedcore.learning import local
from fedcore.learning.models.client_models import ClientModel, StepResult
from fedcore.learning.models.descriptions import ModelDescription
from fedcore.learning.models.weights import ModelWeights


class Changes(NamedTuple):
    """A client's part of the statistics' weighted mean."""

    examples: Any
    # Each statistic's change times `examples`, named by its place among the non-trainable weights.
    weighted: Any


class Report(NamedTuple):
    """A client's unfinalized metrics, and its `Changes`."""

    metrics: Any
    changes: Changes


def name_of(place: int) -> str:
    return f"weight_{place}"


def averaging(model: ModelDescription, choice: bool | None) -> ModelDescription:
    """`model`, whose clients give a `Report` in place of their metrics if it has `statistics`.

    `choice` is the user's `average_batch_statistics`.
    """
    places = model.statistics
    if choice is not None and not checks.flag(choice, "average_batch_statistics"):
        places = ()
    elif choice and model.possible_statistics is not None:
        places = model.possible_statistics
    chosen = dataclasses.replace(model, statistics=places)
    return dataclasses.replace(
        chosen, at_client=lambda weights: reporting(chosen, model.at_client(weights), weights)
    )


def reporting(model: ModelDescription, inner: ClientModel, weights: ModelWeights) -> ClientModel:
    return _Reporting(inner, weights, model.statistics) if model.statistics else inner


class _Reporting(ClientModel):
    def __init__(self, inner: ClientModel, weights: ModelWeights, places: Sequence[int]) -> None:
        self._inner, self._places = inner, places
        self._start = structure.flatten(weights.non_trainable)
        self.first_state = inner.first_state

    def step(self, *args: Any, **kwargs: Any) -> StepResult:
        return self._inner.step(*args, **kwargs)

    def scale_gradients(self, factor: Any) -> bool:
        return self._inner.scale_gradients(factor)

    def report(self, state: Any, examples: Any) -> Report:
        now, count = self._inner.non_trainable(state), tf.cast(examples, tf.float64)
        changes = [count * tf.cast(now[i] - self._start[i], tf.float64) for i in self._places]
        changes, count = local.unless_finite(changes, count, tf.zeros_like(count))
        named = collections.OrderedDict(zip(map(name_of, self._places), changes, strict=True))
        return Report(self._inner.report(state, examples), Changes(count, named))
