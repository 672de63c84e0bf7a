"""Which clients fill each buffer of asynchronous training, and when. It knows no model."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from fedcore import checks
from fedcore.learning.fleets.devices import Devices
from fedcore.learning.fleets.timed import Turnout
from fedcore.types.arrays import Array

_Item = TypeVar("_Item")

# One client's work. `version` counts the server's steps before it started. At `end` it reports,
# or else drops out.
JOB = np.dtype([("client", np.int64), ("version", np.int64), ("end", np.float64), ("reports", "?")])

# A client, its seconds and its chance of dropping out.
_Asked: TypeAlias = tuple[int, float, float]

# If the busy clients could have more of all availability, too many draws would hit one of them.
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
        vacant, missing = self._concurrency - len(running), self._size
        # Mostly enough for all that start.
        block = missing + missing // 8 + max(vacant, 0)
        chances = _stream(lambda: rng.random(block).tolist())
        if self._is_crowded:
            asked = self._by_turns(running["client"], freed, rng, block)
        else:
            asked = _stream(lambda: self._draw(rng, block))
        events, latest = self._soonest(running)
        started, ended, following = list[tuple[int, int, float, bool]](), list[int](), len(running)
        while missing:
            if not events or events[0][0] > now:
                while vacant > 0:
                    client, seconds, dropout = next(asked)
                    if client in busy:
                        continue
                    reports = (chance := next(chances)) >= dropout
                    end = now + (seconds if reports else seconds * chance / dropout)
                    started.append((client, version, end, reports))
                    if end <= latest:
                        heapq.heappush(events, (end, following, client, reports))
                    busy.add(client)
                    following += 1
                    vacant -= 1
            now, number, client, reports = heapq.heappop(events)
            ended.append(number)
            busy.remove(client)
            freed.append(client)
            vacant += 1
            missing -= reports
        return self._sorted_out(running, np.array(started, JOB), ended, now, version)

    def _sorted_out(
        self, running: Array, started: Array, ended: list[int], now: float, version: int
    ) -> Buffer:
        jobs = np.concatenate([running, started])
        has_ended = np.zeros(len(jobs), bool)
        has_ended[ended] = True
        is_late = ~has_ended & (version + 1 - jobs["version"] > self._max_staleness)
        turnout = Turnout(len(started), self._size, len(ended) - self._size, int(is_late.sum()))
        reported, left = has_ended & jobs["reports"], ~has_ended & ~is_late
        return Buffer(jobs.compress(reported), jobs.compress(left), now, turnout)

    def _soonest(self, running: Array) -> tuple[list[tuple[float, int, int, bool]], float]:
        """A time by which the buffer is surely full, after a heap of the jobs that end by then."""
        ends, latest = running["end"].compress(running["reports"]), math.inf
        if len(ends) >= self._size:
            latest = float(np.partition(ends, self._size - 1)[self._size - 1])
        numbers = np.flatnonzero(running["end"] <= latest)
        soon = running.take(numbers)
        events = list(_rows(soon["end"], numbers, soon["client"], soon["reports"]))
        heapq.heapify(events)
        return events, latest

    def _draw(self, rng: np.random.Generator, count: int) -> Iterator[_Asked]:
        """Any clients, even busy ones."""
        shares = rng.random(count)
        if self._cumulative is None:
            clients = (shares * len(self._availability)).astype(np.int64)
        else:
            clients = np.searchsorted(self._cumulative, shares * self._cumulative[-1], "right")
        return _rows(clients, self._seconds[clients], self._dropout[clients])

    def _by_turns(
        self, busy: Array, freed: list[int], rng: np.random.Generator, block: int
    ) -> Iterator[_Asked]:
        """Each idle client waits an exponential time, so the first is drawn by its availability."""
        rates = self._availability
        idle = np.setdiff1d(np.flatnonzero(rates), busy, assume_unique=True)
        turns = rng.standard_exponential(len(idle)) / rates[idle]
        queue, turn = list(_rows(turns, idle)), 0.0
        heapq.heapify(queue)
        waits = _stream(lambda: rng.standard_exponential(block).tolist())
        while True:
            for client in freed:
                # A resumed run may have other devices.
                if rate := rates.item(client):
                    heapq.heappush(queue, (turn + next(waits) / rate, client))
            freed.clear()
            turn, client = heapq.heappop(queue)
            yield client, self._seconds.item(client), self._dropout.item(client)


def _rows(*columns: Array) -> Iterator[Any]:
    return zip(*(column.tolist() for column in columns), strict=True)


def _stream(draw_some: Callable[[], Iterable[_Item]]) -> Iterator[_Item]:
    return itertools.chain.from_iterable(draw_some() for _ in itertools.count())
