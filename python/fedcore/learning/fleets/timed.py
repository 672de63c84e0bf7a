"""What processes in simulated time share: their state, their clock and their metrics."""

import collections
from typing import Any, NamedTuple

import numpy as np

from fedcore import checks
from fedcore.arrays.typing import Hparams, Metrics, State, Weights
from fedcore.learning.fleets.devices import Devices
from fedcore.learning.templates.processes import LearningProcessOutput
from fedcore.learning.templates.traffic import Traffic
from fedcore.program import values


class Clock(NamedTuple):
    """Totals since the run began."""

    rounds: Any = np.int64(0)
    seconds: Any = np.float64(0)
    bytes: Any = np.int64(0)


class TimedState(NamedTuple):
    """The state of the process that trains, the clock, and the clients that are still at work."""

    process: State
    clock: Clock
    running: Any = ()

    @property
    def global_model_weights(self) -> Weights:
        return self.process.global_model_weights


class Turnout(NamedTuple):
    """How many clients started in a round, and how many ended in each way."""

    started: int
    reported: int
    dropped: int
    late: int


class TimedProcess:
    """Runs the rounds of another process on `devices`."""

    def __init__(
        self, process: Any, devices: Devices, bytes_per_client: tuple[int, int] | None
    ) -> None:
        checks.instance(devices, Devices, "devices")
        self._process, self._devices = process, devices
        given = getattr(process, "_traffic", None) if bytes_per_client is None else bytes_per_client
        if not isinstance(given, tuple | list) or len(given) != 2:
            expected = "a pair: what a client receives, and what it sends"
            advice = "This process does not know its own." if given is None else ""
            raise checks.mismatch("bytes_per_client", expected, checks.brief(given), advice)
        self._traffic = Traffic(*(checks.integer(x, "bytes_per_client", 0) for x in given))

    def initialize(self) -> TimedState:
        """The first state, at 0 seconds."""
        return TimedState(self._process.initialize(), Clock())

    def get_model_weights(self, state: TimedState) -> Weights:
        return self._process.get_model_weights(self._inner(state))

    def set_model_weights(self, state: TimedState, model_weights: Weights) -> TimedState:
        inner = self._process.set_model_weights(self._inner(state), model_weights)
        return state._replace(process=inner)

    def get_hparams(self, state: TimedState) -> Hparams:
        has_any = hasattr(self._process, "get_hparams")
        return self._process.get_hparams(self._inner(state)) if has_any else {}

    def set_hparams(self, state: TimedState, hparams: Hparams) -> TimedState:
        inner = self._process.set_hparams(self._inner(state), hparams)
        return state._replace(process=inner)

    def _inner(self, state: TimedState) -> State:
        checks.instance(state, TimedState, "state", "Start from this process's `initialize()`.")
        return state.process

    def _output(
        self, before: Clock, seconds: float, trained: tuple[State, Metrics], turnout: Turnout
    ) -> LearningProcessOutput:
        """Of a round that ends at `seconds`, and in which the inner process gave `trained`."""
        down, up = turnout.started * self._traffic.down, turnout.reported * self._traffic.up
        clock = Clock(before.rounds + 1, np.float64(seconds), before.bytes + down + up)
        state, own = trained
        metrics = collections.OrderedDict(
            values.children(own, ()) or (),
            devices=collections.OrderedDict(turnout._asdict(), bytes_down=down, bytes_up=up),
            simulated_seconds=clock.seconds,
            simulated_bytes=clock.bytes,
        )
        return LearningProcessOutput(TimedState(state, clock), metrics)
