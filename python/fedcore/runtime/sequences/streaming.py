"""One client's elements a block at a time, for a sequence that is too large to work out at once."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from fedcore.runtime.sequences import tensors
from fedcore.runtime.sequences.batches import Batch, Epochs
from fedcore.runtime.sequences.elements import Elements
from fedcore.runtime.sequences.following import Sequences
from fedcore.runtime.sequences.loading import Load, Seeding
from fedcore.runtime.sequences.steps import Reorder, Repeat, Step, Take
from fedcore.types.arrays import Array

BLOCK_BYTES = 1 << 20

_Steps: TypeAlias = Sequence[tuple[Step, Sequence[Array]]]


def can_stream(steps: Sequence[Step]) -> bool:
    """Those of `as_data_source` can."""
    first = steps[0] if steps else None
    cuts_rows = isinstance(first, Batch) or (isinstance(first, Epochs) and first.sorts_rows)
    if any(isinstance(step, Load) and step.seeding is Seeding.PASS for step in steps):
        return False
    return all(isinstance(step, Repeat | Take | Reorder | Load) for step in steps[cuts_rows:])


def blocks(one: Sequences) -> Iterator[Elements]:
    """Beside a block, it holds the order of the rows in one epoch."""
    (rows,) = dataclasses.replace(one, steps=(), numbers=()).passes(1)
    most = int(BLOCK_BYTES // (one.table.element_bytes + tensors.INDEX_BYTES))
    numbers = ([x.reshape(()) for x in own] for own in one.numbers_of_steps())
    found = _after(list(zip(one.steps, numbers, strict=True)), rows, most)
    return tensors.of_any_size(map(Elements.settled, found))


def _after(steps: _Steps, rows: Elements, most: int) -> Iterator[Elements]:
    if not steps:
        yield from _cut(rows, most, None, np.array(1))
        return
    *before, (step, numbers) = steps
    match step:
        case Batch():
            yield from _cut(rows, most, step, numbers[0])
        case Epochs():
            key, place, size = numbers
            unbatched = dataclasses.replace(step, batch=None)
            for stream in step.streams(key, place[None])[:, None]:
                yield from _cut(unbatched.each(rows, stream, size), most, step.batch, size)
        case Repeat():
            left, has_any = int(numbers[0]), True
            while left and has_any:
                left, has_any = left - 1, False
                for block in _after(before, rows, most):
                    has_any |= bool(block.counts.any())
                    yield block
        case Take():
            left = int(numbers[0])
            for block in _after(before, rows, most):
                yield block if left < 0 else block.first(float(left))
                if 0 <= left <= block.counts[0]:
                    return
                left -= int(block.counts[0])
        case Load():
            stream, done = step.streams(numbers[0], numbers[1], np.zeros(1, np.int64)), 0
            for block in map(Elements.settled, _after(before, rows, most)):
                for place in np.arange(block.counts[0])[:, None]:
                    loaded = step.of(block.tensors[0].at(place), stream, place + done)
                    yield Elements.end_to_end(loaded, np.ones(1, np.int64))
                done += int(block.counts[0])
        case Reorder():
            yield from map(step.of, _after(before, rows, most))


def _cut(rows: Elements, most: int, batch: Batch | None, size: Array) -> Iterator[Elements]:
    """Into blocks of whole batches."""
    step = max(most // int(size), 1) * int(size)
    for start in range(0, int(rows.counts[0]), step):
        block = rows.narrowed(rows.firsts + start, np.minimum(rows.counts - start, step))
        yield block if batch is None else batch.of(block, size)
