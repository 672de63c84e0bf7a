"""Watches one round, to learn how its cohort was drawn and what noise covers its new state."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedcore.privacy import bounds
from fedcore.privacy.observing import Draw, DrawWithReplacement, Noise, Place, Step, Thinning
from fedcore.privacy.record import Record
from fedcore.privacy.sampling import DeclaredDraw
from fedcore.program import values
from fedcore.runtime.calls import Call
from fedcore.runtime.repeats import identities
from fedcore.runtime.values import frozen

_NO_NOISE = (
    "no private aggregator added noise. Use one, or declare the noise of your own with "
    "aggregators.declare_noise"
)
_REPEATED_NOISE = "the same seeded noise was added twice. Give each factory a seed of its own"
_REPEATED_CLIENT = (
    "a client was drawn twice, and its data could not be told from another's. Draw with "
    "`poisson_selection_fn`, or with `replace=False`"
)
_BROKEN_STREAM = (
    "correlated noise went on from a state that the run's last round did not leave: one that was "
    "used before, was changed, or has no record of who took part. Pass each round's state on, and "
    "resume with a `FileProgramStateManager`, or start from the aggregator's first state"
)
_UNCOVERED = (
    "the state's {} was learnt from the clients without noise. A count of them, their weights "
    "and an adaptive norm around a private factory all need noise too. So does what Python puts "
    "in the state after the private call, since it may come from the metrics: set it before"
)


class ObservedRound:
    """A listener for the time from a round's draw to its new state.

    The runtime knows which results of a call tell of the clients without noise. Python may do
    anything with those, so once one is out, only values that are known by identity stay trusted.
    """

    def __init__(self, state: object, runs_python: bool) -> None:
        self._first_state = state
        self._runs_python = runs_python
        self._draws: dict[Place, Draw] = {}
        self._declared: DeclaredDraw | None = None
        self._replaced: list[DrawWithReplacement] = []
        self._thinning: Thinning | None = None
        self._most_clients = 0
        self._noises: list[Noise] = []
        # Each draw of correlated noise, and the ids of the clients that it covers.
        self._steps: list[tuple[Step, float, list[int | str] | None]] = []
        self._ran_on_draw = True
        self._has_exposed = False
        self._trusted: dict[int, tuple[object, int]] = {}

    def __call__(self, event: object) -> None:
        if isinstance(event, Draw):
            self._draws[event.place] = event
        elif isinstance(event, DrawWithReplacement):
            self._replaced.append(event)
        elif isinstance(event, DeclaredDraw):
            self._declared = event
        elif isinstance(event, Thinning):
            self._thinning = event
        elif isinstance(event, Call):
            if event.noises or self._noises:
                self._follow(event)
            self._has_exposed |= event.exposes_clients

    def _follow(self, call: Call) -> None:
        if not self._noises:
            self._trust(leaf for _, leaf in _tensors(self._first_state))
        if not self._has_exposed:
            self._trust(call.shared_inputs())
        if all(map(self._is_trusted, call.shared_inputs())):
            self._trust(call.covered_results())
        if call.noises:
            self._noises += call.noises
            self._steps += [(x.step, x.multiplier, call.client_ids) for x in call.noises if x.step]
            self._most_clients = max(self._most_clients, call.clients)
            cohorts = [self._thinned(draw.cohort()) for draw in self._draws.values()]
            self._ran_on_draw &= len(cohorts) == 1 and call.ran_on(cohorts[0])

    def _thinned(self, drawn: Sequence[object]) -> Sequence[object]:
        """A client that its device keeps away is as one that sends zeros, so the rate holds."""
        if self._thinning and list(identities(self._thinning.cohort)) == list(identities(drawn)):
            return self._thinning.kept
        return drawn

    def _trust(self, leaves: Iterator[object]) -> None:
        self._trusted.update((id(leaf), (leaf, self._checksum(leaf))) for leaf in leaves)

    def _is_trusted(self, leaf: object) -> bool:
        if not self._has_exposed or leaf is None:
            return True
        return id(leaf) in self._trusted and self._trusted[id(leaf)][1] == self._checksum(leaf)

    def _checksum(self, leaf: object) -> int:
        """An array that is changed in place keeps its identity."""
        if self._runs_python and isinstance(leaf, np.ndarray) and not frozen.is_frozen(leaf):
            return zlib.crc32(leaf.tobytes())
        return 0

    @property
    def has_declared_noise(self) -> bool:
        return any(noise.mechanism == bounds.DECLARED for noise in self._noises)

    @property
    def has_correlated_noise(self) -> bool:
        return bool(self._steps)

    @property
    def lacks_client_ids(self) -> bool:
        return any(ids is None for _, _, ids in self._steps)

    def is_declared(self, cohort: object) -> bool:
        return self._declared is not None and self._declared.cohort is cohort

    def outcome(self, cohort: object, state: object, record: Record) -> tuple[bounds.Round, str]:
        """What the round amounts to and, if nothing bounds its privacy, why."""
        rate = self._sampling_rate(cohort, record)
        # A stream is charged for who came, so chance hides nobody from any of the round's noise.
        rate = 1.0 if self._steps else rate
        places = [noise.place for noise in self._noises if noise.place]
        multipliers = [noise.multiplier for noise in self._noises if noise.multiplier != math.inf]
        if not self._noises or not all(multiplier > 0 for multiplier in multipliers):
            return bounds.Round(0.0, rate), _NO_NOISE
        if sum(map(record.use, places)) < len(places):
            return bounds.Round(0.0, rate), _REPEATED_NOISE
        if not all(record.streams.add(*step) for step in self._steps):
            return bounds.Round(0.0, rate), _BROKEN_STREAM
        distinct = sum(len(np.unique(draw.indices)) for draw in self._replaced)
        if distinct < min(self._most_clients, sum(len(draw.indices) for draw in self._replaced)):
            return bounds.Round(0.0, rate), _REPEATED_CLIENT
        for path, leaf in _tensors(state):
            if not self._is_trusted(leaf):
                return bounds.Round(0.0, rate), _UNCOVERED.format(values.path_text(path))
        if not multipliers:
            return bounds.Round(0.0, rate), _NO_NOISE
        independent = [x.multiplier for x in self._noises if not x.step and x.multiplier < math.inf]
        if not independent:
            return bounds.Round(_joint(multipliers), rate, bounds.CORRELATED), ""
        joint = _joint(independent)
        is_gaussian = all(noise.mechanism != bounds.SKELLAM for noise in self._noises)
        return bounds.Round(joint, rate, bounds.GAUSSIAN if is_gaussian else bounds.SKELLAM), ""

    def _sampling_rate(self, cohort: object, record: Record) -> float:
        """1 unless chance is known to have hidden who took part."""
        if self._declared is not None and self.is_declared(cohort):
            return self._declared.rate
        new = [draw for place, draw in self._draws.items() if self._noises and record.use(place)]
        return new[0].rate if self._ran_on_draw and len(new) == len(self._draws) == 1 else 1.0


def _joint(multipliers: list[float]) -> float:
    """Releases from one cohort are one mechanism, whose vector joins theirs."""
    least = min(multipliers)
    return least / math.hypot(*(least / multiplier for multiplier in multipliers))


def _tensors(value: Any, path: values.Path = ()) -> Iterator[tuple[values.Path, object]]:
    items = None if hasattr(value, "dtype") else values.children(value, path)
    if items is None:
        yield path, value
    for key, child in items or ():
        yield from _tensors(child, (*path, key))
