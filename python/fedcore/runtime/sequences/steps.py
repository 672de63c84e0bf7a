"""The steps of a sequence, each taken by many clients at once. They mean what tf.data's do.

Clients share a step but for its numbers, such as a batch's size or a shuffle's seeds.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from fedcore import _core
from fedcore.runtime.sequences.elements import Each, Elements, merged
from fedcore.runtime.sequences.tensors import (
    INDEX_BYTES,
    MAX_BYTES,
    Tensors,
    check_size,
    count_within,
    spans,
    starts_of,
)
from fedcore.types import TensorType
from fedcore.types.arrays import Array

SPLITMIX_STEP = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
_MAX_PASSES = 100_000

# A step asks for a pass over its input: so many elements at least, of these clients or all.
Reads: TypeAlias = Generator[tuple[Each, Array | None], Elements, Elements]


class Pass(NamedTuple):
    """One pass of some clients over a step."""

    numbers: Sequence[Array]
    # The step gives at least so many of the first elements, or all.
    wanted: Each
    # How many passes each client has made before, and its place in the cohort.
    earlier: Array
    places: Array
    input_changes: bool
    # This call's random words for each function that takes keys.
    words: Mapping[Any, Array]


class Size(NamedTuple):
    """About how large each client's sequence is."""

    length: Each
    element_bytes: Each
    batch_rows: Each = 1


@dataclasses.dataclass(frozen=True)
class Step:
    """This one changes nothing."""

    # How many numbers it takes.
    width: ClassVar[int] = 0
    # Whether it takes elements without looking at them.
    only_chooses: ClassVar[bool] = True

    @property
    def is_random(self) -> bool:
        """Whether it can give other elements in each call of a computation."""
        return False

    @property
    def changes(self) -> bool:
        """Whether it can give other elements in each pass."""
        return self.is_random

    @property
    def rereads(self) -> bool:
        """Whether one pass over it can be several over its input."""
        return False

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        """How many of its input's elements decide the first that are `wanted`."""
        return wanted

    def apply(self, found: Elements, this: Pass) -> Elements:
        return found

    def run(self, this: Pass) -> Reads:
        return self.apply((yield self.needs(this.wanted, this.numbers), None), this)

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        return before


def _or_all(count: Array) -> Each:
    """Below 0, a count stands for all."""
    if not count.ndim:
        return math.inf if count < 0 else float(count)
    return np.where(count < 0, math.inf, count)


@dataclasses.dataclass(frozen=True)
class Prefetch(Step):
    width = 1


@dataclasses.dataclass(frozen=True)
class Cache(Step):
    """In memory. It changes nothing, as long as what it reads never changes."""


@dataclasses.dataclass(frozen=True)
class Reorder(Step):
    """Puts an element's tensors in another order."""

    order: tuple[int, ...]
    only_chooses = False

    def apply(self, found: Elements, this: Pass) -> Elements:
        return self.of(found)

    def of(self, found: Elements) -> Elements:
        return dataclasses.replace(found, tensors=[found.tensors[index] for index in self.order])


@dataclasses.dataclass(frozen=True)
class Range(Step):
    """Numbers the elements of a table with no tensors, given a start, a stop and a step."""

    kind: TensorType
    width = 3
    only_chooses = False

    def apply(self, found: Elements, this: Pass) -> Elements:
        counts = found.first(this.wanted).counts
        check_size(counts.sum(dtype=float) * INDEX_BYTES)
        start, _, step = (np.repeat(np.broadcast_to(x, counts.shape), counts) for x in this.numbers)
        values = (start + step * count_within(counts)).astype(self.kind.dtype)
        return Elements.end_to_end([Tensors([values])], counts)


@dataclasses.dataclass(frozen=True)
class Take(Step):
    width = 1

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        return np.minimum(wanted, _or_all(numbers[0]))

    def apply(self, found: Elements, this: Pass) -> Elements:
        return found.first(_or_all(this.numbers[0]))

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        return before._replace(length=self.needs(before.length, numbers))


@dataclasses.dataclass(frozen=True)
class Skip(Step):
    width = 1

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        return np.where(numbers[0] < 0, 0, wanted + numbers[0])

    def apply(self, found: Elements, this: Pass) -> Elements:
        skipped = found.first(_or_all(this.numbers[0])).counts
        return found.narrowed(found.firsts + skipped, found.counts - skipped)

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        return before._replace(length=np.maximum(before.length - np.maximum(numbers[0], 0), 0))


@dataclasses.dataclass(frozen=True)
class Shard(Step):
    """Given the number of shards and the index of one."""

    width = 2

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        return wanted * numbers[0]

    def apply(self, found: Elements, this: Pass) -> Elements:
        shards, index = (np.broadcast_to(x, found.counts.shape) for x in this.numbers)
        counts = -((index - found.counts) // shards)
        check_size(counts.sum(dtype=float) * INDEX_BYTES)
        firsts, strides = (np.repeat(x, counts) for x in (found.firsts + index, shards))
        places = firsts + strides * count_within(counts)
        return found.reordered(places if found.order is None else found.order[places], counts)

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        return before._replace(length=np.ceil(before.length / numbers[0]))


@dataclasses.dataclass(frozen=True)
class Repeat(Step):
    is_once: bool
    width = 1

    @classmethod
    def times(cls, count: int) -> Repeat:
        return cls(is_once=count in (0, 1))

    @property
    def rereads(self) -> bool:
        return not self.is_once

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        return np.where(numbers[0] == 0, 0, wanted)

    def run(self, this: Pass) -> Reads:
        needed = self.needs(this.wanted, this.numbers)
        found = (yield needed, None).first(needed)
        if self.is_once:
            return found
        if this.input_changes:
            return (yield from self._in_passes(found, this))
        total = np.minimum(self.size(Size(found.counts, 0), this.numbers).length, this.wanted)
        check_size(total.sum() * INDEX_BYTES)
        times = np.ceil(total / np.maximum(found.counts, 1)).astype(np.int64)
        order = spans(np.repeat(found.firsts, times), np.repeat(found.counts, times), found.order)
        return dataclasses.replace(found.reordered(order, found.counts * times), may_repeat=True)

    def _in_passes(self, found: Elements, this: Pass) -> Reads:
        clients = len(found.counts)
        owners, pieces, size = np.arange(clients), [], 0
        times = np.broadcast_to(_or_all(this.numbers[0]), clients)
        missing = np.full(clients, this.wanted, float)
        while True:
            pieces.append((owners, found))
            size += sum(item.nbytes for item in found.settled().tensors)
            check_size(max(size, len(pieces) * MAX_BYTES // _MAX_PASSES))
            missing[owners] -= found.counts
            # An endless repeat stops at a pass that has no elements.
            goes_on = (times[owners] < math.inf) | (found.counts > 0)
            owners = owners[goes_on & (len(pieces) < times[owners]) & (missing[owners] > 0)]
            if not len(owners):
                return merged(pieces, clients)
            found = yield missing[owners], owners

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        # No elements stay none, however often they come.
        times = np.where(np.equal(before.length, 0), 0, _or_all(numbers[0]))
        return before._replace(length=np.where(times == 0, 0, before.length) * times)


@dataclasses.dataclass(frozen=True)
class Shuffle(Step):
    """Given the size of its buffer and two seeds."""

    is_seeded: bool
    reshuffles: bool
    width = 3

    @property
    def is_random(self) -> bool:
        return not self.is_seeded

    @property
    def changes(self) -> bool:
        return self.reshuffles

    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        # The last place that is wanted chooses among a buffer's worth of elements from there on.
        return wanted + _or_all(numbers[0])

    def apply(self, found: Elements, this: Pass) -> Elements:
        buffer, *seeds = this.numbers
        if not self.is_seeded:
            seeds = list(np.random.default_rng().integers(2**63, size=(2, len(found.counts))))
        number = this.earlier if self.reshuffles else -1
        return shuffled(found, buffer, seeds, number).first(this.wanted)


def shuffled(found: Elements, buffer: Any, seeds: Sequence[Any], number: Any) -> Elements:
    """In tf.data's order for that `number` of a pass, which is -1 if all passes are alike."""
    order, settings = found.positions(), np.empty((len(found.counts), 5), np.int64)
    for column, value in enumerate((found.counts, buffer, *seeds, number)):
        settings[:, column] = value
    _core.shuffle_each(order, settings.ravel())
    return found.reordered(order, found.counts)


class Function(Protocol):
    """From an element's tensors to others."""

    # Whether equal tensors always give equal results.
    is_pure: bool
    # Above 0, it takes a last tensor of so many rows of two random words.
    key_rows: int
    results: Sequence[TensorType]

    def apply(self, elements: Sequence[Tensors]) -> list[Tensors]: ...


@dataclasses.dataclass(frozen=True)
class Keys(Step):
    """Gives each element the random words for a function, as a last tensor."""

    function: Any
    only_chooses = False

    @property
    def is_random(self) -> bool:
        return True

    def apply(self, found: Elements, this: Pass) -> Elements:
        found = found.first(this.wanted).settled()
        streams = np.repeat(
            splitmix(splitmix(np.uint64(0), this.places), this.earlier), found.counts
        )
        own = splitmix(streams[:, None], count_within(found.counts)[:, None] * 2 + np.arange(2))
        keys = this.words[self.function] ^ own.view(np.int64)[:, None]
        return Elements.end_to_end([*found.tensors, Tensors([keys])], found.counts)


def splitmix(state: Any, index: Array) -> Array:
    """Output number `index` of SplitMix64 from `state`, which needs none of the earlier ones."""
    word = state + (index + 1).astype(np.uint64) * np.uint64(SPLITMIX_STEP)
    for shift, factor in SPLITMIX_ROUNDS:
        word ^= word >> np.uint64(shift)
        word *= np.uint64(factor)
    return word ^ (word >> np.uint64(31))


@dataclasses.dataclass(frozen=True)
class WithFunction(Step):
    function: Any
    only_chooses = False

    @property
    def is_random(self) -> bool:
        return not self.function.is_pure or self.function.key_rows > 0

    def _results(self, found: Elements) -> Elements:
        """What comes many times is worked out once."""
        function: Function = self.function
        held, order = (found if function.is_pure else found.settled()).distinct()
        results = function.apply(held)
        if order is None:
            return Elements.end_to_end(results, found.counts)
        return Elements(results, starts_of(found.counts), found.counts, order, may_repeat=True)


@dataclasses.dataclass(frozen=True)
class Map(WithFunction):
    # The `num_parallel_calls`, and whether their results must keep their order.
    parallel: tuple[int, str] | None = None

    def apply(self, found: Elements, this: Pass) -> Elements:
        return self._results(found.first(this.wanted))

    def size(self, before: Size, numbers: Sequence[Array]) -> Size:
        total: Each = 0.0
        for kind in self.function.results:
            known = math.prod(size for size in kind.shape or () if size is not None)
            total = total + known * kind.dtype.itemsize * (
                before.batch_rows if None in (kind.shape or ()) else 1
            )
        return before._replace(element_bytes=np.maximum(total, before.element_bytes))


@dataclasses.dataclass(frozen=True)
class Filter(WithFunction):
    def needs(self, wanted: Each, numbers: Sequence[Array]) -> Each:
        return math.inf

    def apply(self, found: Elements, this: Pass) -> Elements:
        is_kept = self._results(found).settled().tensors[0].values()
        kept_before = np.append(0, is_kept.cumsum())
        counts = np.diff(kept_before[found.counts.cumsum()], prepend=0)
        found = found.reordered(found.positions()[is_kept], counts)
        keyless = found.tensors[: -1 if self.function.key_rows else None]
        return dataclasses.replace(found, tensors=keyless)
