"""Which clients take which steps together, and in batches of what width."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedcore.runtime.sequences.tensors import starts_of
from fedcore.types.arrays import Array

_LEAST_WIDTH = 8
# Up to this many rows, all short batches share the program of the full ones.
_SHARED_WIDTH = 32
# What a step costs besides its clients' work, as a share of the work of the most lanes.
_OVERHEAD = 1 / 16


def full_width(batch_size: int, largest: int, has_several: bool) -> int:
    """That of a chunk's `largest` batch. There are few such numbers, whatever the cohorts.

    `batch_size` is 0 if it is not known. If a client `has_several` batches, one is likely full.
    """
    if largest <= batch_size:
        return min(batch_size, _LEAST_WIDTH) if largest <= _LEAST_WIDTH else batch_size
    unit = 1 << max(largest.bit_length() - 3, 0)
    return -(-largest // unit) * unit if has_several else max(_power(largest), _LEAST_WIDTH)


def width_for(size: int, full: int) -> int:
    """The rows that a batch is padded to."""
    return min(full, max(_power(size), _SHARED_WIDTH))


def _power(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Runs(NamedTuple):
    """Each client takes `counts` batches in a row from `firsts`, which are all of one `form`."""

    form: int
    clients: Array
    firsts: Array
    counts: Array
    # Whether they are their clients' first runs, and whether any of these has a later one.
    are_first: bool
    go_on: bool

    def at(self, start: int, stop: int) -> "Runs":
        own = self.clients[start:stop], self.firsts[start:stop], self.counts[start:stop]
        return Runs(self.form, *own, self.are_first, self.go_on)


def runs_of(counts: Array, forms: Array) -> Iterator[Runs]:
    """For clients with `counts` batches of these `forms`. Each has its longest runs first."""
    clients = np.flatnonzero(counts)
    starts = firsts = starts_of(counts)[clients]
    changes = np.flatnonzero(forms[1:] != forms[:-1]) + 1
    stops = starts + counts[clients]
    while len(clients):
        ends = stops
        if len(changes):
            following = np.append(changes, len(forms))[np.searchsorted(changes, firsts, "right")]
            ends = np.minimum(following, stops)
        lengths, own, go_on = ends - firsts, forms[firsts], ends < stops
        for form in np.flatnonzero(np.bincount(own)).tolist():
            chosen = np.flatnonzero(own == form)
            shorter = lengths.max() - lengths[chosen]
            # NumPy sorts narrow integers in linear time.
            order = chosen[shorter.astype(np.min_scalar_type(shorter.max())).argsort(kind="stable")]
            found = clients[order], firsts[order], lengths[order]
            yield Runs(form, *found, firsts is starts, bool(go_on[order].any()))
        clients, firsts, stops = clients[go_on], ends[go_on], stops[go_on]


def groups(runs: Runs, choices: Sequence[int]) -> Iterator[tuple[int, Runs]]:
    """Those that go together, with the one of the `choices` of lanes that wastes least."""
    ends, start = np.append(0, runs.counts.cumsum()), 0
    while start < len(runs.counts):
        useful = [int(ends[min(start + x, len(runs.counts))] - ends[start]) for x in choices]
        rates = [
            steps / (x + _OVERHEAD * choices[0]) for x, steps in zip(choices, useful, strict=True)
        ]
        lanes = choices[rates.index(max(rates))]
        yield lanes, runs.at(start, start + lanes)
        start += lanes
