"""Rounds that wait for their clients, but not for all and not for ever."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.arrays.typing import Metrics
from fedcore.learning.fleets.devices import Devices
from fedcore.learning.fleets.timed import Clock, TimedProcess, TimedState, Turnout
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.templates.processes import LearningProcessOutput
from fedcore.privacy import observing
from fedcore.runtime.calls import Call
from fedcore.runtime.formulas import formula
from fedcore.types.arrays import Array


class SynchronousRounds(TimedProcess):
    """A process whose rounds take simulated time, and train on the clients that report in it.

    A round asks its whole cohort at once. It closes when `wait_for` clients have reported, at the
    `deadline`, or when no client is left at work. To over-select, draw more than `wait_for`.

    `state.process` is the state of the process inside. Like FedBuff, it adds these metrics:

    - `simulated_seconds`, `simulated_bytes`: the totals since the run began.
    - `devices/started`, `devices/reported`, `devices/dropped`: how many clients did so in this
      round.
    - `devices/late`: how many were stopped, by the close of the round or by `max_staleness`.
    - `devices/bytes_down`, `devices/bytes_up`: what this round sent to those that started, and got
      from those that reported.
    - `devices/staleness`: the mean over FedBuff's buffer.

    Bytes are those of the trainable weights and the batch statistics, with SCAFFOLD's controls and
    Mime Lite's state and gradients. Give `bytes_per_client` if the process is not a composed one.

    Args:
        process: Any whose `next(state, cohort)` gives a state and named metrics.
        devices: One for each client of the data that the cohorts come from.
        wait_for: The most clients that a round trains on. A private process refuses it.
        deadline: The most seconds that a round takes. A private process needs one, and all its
            rounds take that long.
        bytes_per_client: What a client receives and what it sends, if you compress them. By
            default, the sizes of the weights that travel. Frozen ones do not.
    """

    def __init__(
        self,
        process: Any,
        devices: Devices,
        *,
        wait_for: int | None = None,
        deadline: float | None = None,
        bytes_per_client: tuple[int, int] | None = None,
    ) -> None:
        if isinstance(process, TimedProcess) or not hasattr(process, "next"):
            expected = "a process that has no devices yet"
            raise checks.mismatch("process", expected, checks.brief(process))
        super().__init__(process, devices, bytes_per_client)
        self._wait_for = None if wait_for is None else checks.integer(wait_for, "wait_for", 1)
        limit = math.inf if deadline is None else deadline
        self._deadline = checks.number(limit, "deadline", lambda x: x > 0, "a positive number")
        self._after_deadline = formula(
            lambda rounds, seconds: (rounds + 1, seconds + np.float64(self._deadline)),
            np.int64,
            np.float64,
        )

    def next(self, state: TimedState, cohort: Any) -> LearningProcessOutput:
        """Runs a round on a cohort from a `ClientData`'s data source. `state` stays as it is."""
        inner, clock = self._inner(state), state.clock
        places, seconds, turnout = self._attendance(cohort, int(clock.rounds))
        reporters, heard = cohort[places], list[bool]()
        if self._wait_for is None:
            observing.tell(observing.Thinning(cohort, reporters))
        with observing.overhearing(lambda event: heard.append(_adds_noise(event))):
            trained = self._process.next(inner, reporters)
        output = self._output(clock, clock.seconds + seconds, trained, turnout)
        return self._telling_nothing(output, clock) if any(heard) else output

    def get_client_weights(self, state: TimedState, client_id: object) -> ModelWeights:
        """As that of a process with `local_weights`."""
        return self._personal("get_client_weights")(self._inner(state), client_id)

    def evaluate(
        self, state: TimedState, cohort: object, *args: object, **options: object
    ) -> dict[str, Metrics]:
        """As that of a process with `local_weights`. All take part, and no time passes."""
        return self._personal("evaluate")(self._inner(state), cohort, *args, **options)

    def _personal(self, name: str) -> Callable[..., Any]:
        if not hasattr(self._process, name):
            raise checks.mismatch(name, "a process with local_weights", checks.brief(self._process))
        return getattr(self._process, name)

    def _attendance(self, cohort: Any, round_number: int) -> tuple[Array, float, Turnout]:
        """The places in the cohort of those that report in time, and how long the round takes."""
        if not hasattr(cohort, "_among_population"):
            advice = "Only that knows which device each client has."
            expected = "one from a ClientData's data source"
            raise checks.mismatch("cohort", expected, type(cohort).__name__, advice)
        clients, population = cohort._among_population()
        seconds, availability, dropout = (x[clients] for x in self._devices._traits(population))
        presence, failure, turn = self._devices._chances(round_number, clients, 3)
        starts, fails = presence < availability, failure < dropout
        seconds[fails] *= failure[fails] / dropout[fails]
        length = min(seconds[starts].max(initial=0), self._deadline)
        places = np.flatnonzero(starts & ~fails & (seconds <= length))
        if self._wait_for is not None and len(places) >= self._wait_for:
            first = np.lexsort((turn[places], seconds[places]))[: self._wait_for]
            places = np.sort(places[first])
            length = seconds[places].max()
        started, dropped = int(starts.sum()), int((starts & fails & (seconds <= length)).sum())
        late = started - dropped - len(places)
        return places, length, Turnout(started, len(places), dropped, late)

    def _telling_nothing(
        self, output: LearningProcessOutput, before: Clock
    ) -> LearningProcessOutput:
        """Epsilon covers the state, so a private run's clock must not depend on who came."""
        if self._wait_for is not None:
            advice = (
                "A quick client would push another out of the round, which the noise does not "
                "cover. Close the rounds with `deadline` alone."
            )
            raise checks.invalid("wait_for", "None for a private process", self._wait_for, advice)
        if self._deadline == math.inf:
            advice = "Without one, the clock would tell which devices took part."
            raise checks.invalid("deadline", "a number for a private process", None, advice)
        # The account trusts what a computation makes of the state, but not what Python does.
        rounds, seconds = self._after_deadline(before.rounds, before.seconds)
        clock = Clock(rounds, seconds, before.bytes)
        output.metrics["simulated_seconds"] = clock.seconds
        del output.metrics["simulated_bytes"]
        return LearningProcessOutput(output.state._replace(clock=clock), output.metrics)


def _adds_noise(event: object) -> bool:
    return isinstance(event, Call) and any(noise.multiplier for noise in event.noises)
