"""The step that turns the numbers of rows into examples, by calling a user's Python."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fedcore.runtime.sequences.elements import Elements
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.steps import Pass, Size, Step, splitmix
from fedcore.runtime.sequences.tensors import Tensors, check_size, count_within
from fedcore.types.arrays import Array


class Loader(Protocol):
    # That of one example, whose shapes are fixed.
    form: Form
    row_bytes: int

    def load(self, rows: Array, lengths: Array, seeds: Array | None) -> list[Array]:
        """Each tensor of the examples, stacked. The rows are in runs, which have a seed each."""


class Seeding(enum.Enum):
    """What decides the random numbers that an element is loaded with."""

    # The key, the client's place in its cohort and the element's in its sequence.
    ELEMENT = enum.auto()
    # Those, and the number of the pass.
    PASS = enum.auto()
    # The global generators, as they are.
    NONE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Load(Step):
    """An element is a row's number, or a batch of them. It is given a key and a client's place."""

    loader: Loader
    seeding: Seeding
    width = 2
    only_chooses = False

    @property
    def is_random(self) -> bool:
        return self.seeding is Seeding.NONE

    @property
    def changes(self) -> bool:
        return self.seeding is not Seeding.ELEMENT

    @staticmethod
    def streams(key: Any, places: Any, earlier: Array) -> Array:
        """A word for each client's pass, which has nothing to do with those of its shuffles."""
        word = ~np.atleast_1d(key).astype(np.uint64)
        return splitmix(splitmix(word, np.atleast_1d(places)), earlier)

    def seeds(self, streams: Array, places: Array) -> Array | None:
        """For the elements that are at these places of their sequences."""
        return None if self.seeding is Seeding.NONE else splitmix(streams, places)

    def apply(self, found: Elements, this: Pass) -> Elements:
        found, (key, places) = found.first(this.wanted).settled(), this.numbers
        streams = np.repeat(self.streams(key, places, this.earlier), found.counts)
        loaded = self.of(found.tensors[0], streams, count_within(found.counts))
        return Elements.end_to_end(loaded, found.counts)

    def of(self, numbers: Tensors, streams: Array, places: Array) -> list[Tensors]:
        lengths = numbers.lengths
        check_size(lengths.sum(dtype=float) * self.loader.row_bytes)
        seeds, stops = self.seeds(streams, places), lengths.cumsum()
        runs = () if numbers.starts is None else (stops - lengths, stops)
        return [Tensors([x], *runs) for x in self.loader.load(numbers.values(), lengths, seeds)]

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        return before._replace(element_bytes=self.loader.row_bytes * before.batch_rows)
