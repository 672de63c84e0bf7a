"""Which clients fill each buffer of asynchronous training, and when. It knows no model."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fedcore import checks
from fedcore.learning.fleets.devices import Devices
from fedcore.learning.fleets.timed import Turnout
from fedcore.types.arrays import Array

# One client's work. `version` counts the server's steps before it started. At `end` it reports,
# or else drops out.
JOB = np.dtype([("client", np.int64), ("version", np.int64), ("end", np.float64), ("reports", "?")])

# Until the running clients can have this share of all availability, a draw that hits one is redrawn.
_MOST_BUSY = 0.8


class Buffer(NamedTuple):
    """Jobs are in the order in which they started."""

    jobs: Array
    still_running: Array
    seconds: float
    turnout: Turnout


class Arrivals:
    """Keeps `concurrency` distinct clients at work, drawn in proportion to their availability."""

    def __init__(
        self,
        devices: Devices,
        population: int,
        buffer_size: int,
        concurrency: int,
        max_staleness: int | None,
    ) -> None:
        self._size = checks.integer(buffer_size, "buffer_size", 1)
        self._concurrency = checks.integer(concurrency, "concurrency", 1)
        self._max_staleness = (
            math.inf if max_staleness is None else checks.integer(max_staleness, "max_staleness", 0)
        )
        self._seconds, self._availability, self._dropout = devices._traits(population)
        rates = self._availability
        if (present := np.count_nonzero(rates)) < concurrency:
            expected = f"at most the {present:,} clients that are ever available"
            raise checks.invalid("concurrency", expected, f"{concurrency:,}")
        if not rates[self._dropout < 1].any():
            raise checks.invalid("devices", "one that can report", "that all of them drop out")
        # None if all are equally likely.
        self._cumulative = np.cumsum(rates) if np.ptp(rates) else None
        busiest = np.partition(rates, -concurrency)[-concurrency:]
        self._is_crowded = busiest.sum() > _MOST_BUSY * rates.sum()

    def fill(self, running: Array, now: float, version: int, rng: np.random.Generator) -> Buffer:
        """Goes on from `now` until the buffer is full.

        All that end at one instant do so before another starts, even if they fill several buffers.
        """
        busy, freed = set(running["client"].tolist()), list[int]()
        block = self._size + max(self._concurrency - len(running), 0)
        chances = _stream(lambda: rng.random(block))
        if self._is_crowded:
            idle = self._by_turns(running["client"], freed, rng, block)
        else:
            idle = itertools.filterfalse(busy.__contains__, _stream(lambda: self._draw(rng, block)))
        events, vacant = self._soonest(running), self._concurrency - len(running)
        started, ended = list[tuple[float, int, int, bool]](), list[int]()
        seconds_of, dropout_of = self._seconds.item, self._dropout.item
        numbers, missing = itertools.count(len(running)), self._size
        while missing:
            if not events or events[0][0] > now:
                while vacant > 0:
                    client, chance = next(idle), next(chances)
                    dropout = dropout_of(client)
                    reports = chance >= dropout
                    seconds = seconds_of(client) * (1.0 if reports else chance / dropout)
                    started.append(event := (now + seconds, next(numbers), client, reports))
                    heapq.heappush(events, event)
                    busy.add(client)
                    vacant -= 1
            now, number, client, reports = heapq.heappop(events)
            ended.append(number)
            busy.remove(client)
            freed.append(client)
            vacant += 1
            missing -= reports

        new = np.empty(len(started), JOB)
        new["version"] = version
        if started:
            new["end"], _, new["client"], new["reports"] = zip(*started, strict=True)
        jobs = np.concatenate([running, new])
        has_ended = np.zeros(len(jobs), bool)
        has_ended[ended] = True
        is_late = ~has_ended & (version + 1 - jobs["version"] > self._max_staleness)
        turnout = Turnout(len(new), self._size, len(ended) - self._size, int(is_late.sum()))
        return Buffer(jobs[has_ended & jobs["reports"]], jobs[~has_ended & ~is_late], now, turnout)

    def _soonest(self, running: Array) -> list[tuple[float, int, int, bool]]:
        """A heap of the jobs that could end before the buffer is full."""
        ends, last = running["end"][running["reports"]], math.inf
        if len(ends) >= self._size:
            last = np.partition(ends, self._size - 1)[self._size - 1]
        numbers = np.flatnonzero(running["end"] <= last)
        numbers = numbers[np.argsort(running["end"][numbers], kind="stable")]
        soon = running[numbers]
        fields = soon["end"], numbers, soon["client"], soon["reports"]
        return list(zip(*(field.tolist() for field in fields), strict=True))

    def _draw(self, rng: np.random.Generator, count: int) -> Array:
        if self._cumulative is None:
            return (rng.random(count) * len(self._availability)).astype(np.int64)
        return np.searchsorted(self._cumulative, rng.random(count) * self._cumulative[-1], "right")

    def _by_turns(
        self, busy: Array, freed: list[int], rng: np.random.Generator, block: int
    ) -> Iterator[int]:
        """Each idle client waits an exponential time, so the first is drawn by its availability."""
        rates = self._availability
        idle = np.setdiff1d(np.flatnonzero(rates), busy, assume_unique=True)
        turns = rng.standard_exponential(len(idle)) / rates[idle]
        queue, turn = list(zip(turns.tolist(), idle.tolist(), strict=True)), 0.0
        heapq.heapify(queue)
        waits = _stream(lambda: rng.standard_exponential(block))
        while True:
            for client in freed:
                # A resumed run may have other devices.
                if rate := rates.item(client):
                    heapq.heappush(queue, (turn + next(waits) / rate, client))
            freed.clear()
            turn, client = heapq.heappop(queue)
            yield client


def _stream(draw_some: Callable[[], Array]) -> Iterator[Any]:
    return itertools.chain.from_iterable(draw_some().tolist() for _ in itertools.count())
