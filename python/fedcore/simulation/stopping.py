"""Rules that end a run early, and what they need to go on after a resume."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.program import ResumableStateManager
from fedcore.simulation import round_metrics
from fedcore.simulation.round_metrics import Mode, NotThisRoundError


@dataclasses.dataclass(frozen=True)
class Patience:
    """For `stop_when`: ends a run when a metric has not improved for `patience` values in a row.

    The count is kept in the run's checkpoints.

    The training metrics of a round that `min_clients` skipped do not count.

    Args:
        metric: Its flat name, such as `evaluation/loss`. Rounds without it do not count.
        mode: "min" if less is better, and "max" if more is.
        patience: How many values without an improvement end the run.
        min_delta: By how much more than this a value must beat the best so far.
    """

    metric: str
    mode: Mode
    patience: int
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        round_metrics.check_goal(self.metric, self.mode)
        checks.integer(self.patience, "patience", minimum=1)
        checks.nonnegative(self.min_delta, "min_delta")


StoppingRule: TypeAlias = Patience | Callable[[dict[str, Any]], object]


class Stopping:
    """The rules of one run."""

    def __init__(self, given: object, state_manager: object) -> None:
        rules = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
        # Of two that count the same, the less patient decides.
        patient = sorted((x for x in rules if isinstance(x, Patience)), key=lambda x: -x.patience)
        self._patient = {_name(rule): rule for rule in patient}
        self._functions: list[Any] = [rule for rule in rules if not isinstance(rule, Patience)]
        for function in self._functions:
            checks.function(function, "stop_when")
        if self._patient and not isinstance(state_manager, ResumableStateManager | None):
            expected = "a ResumableStateManager, which can keep the count of a Patience"
            raise checks.mismatch("program_state_manager", expected, type(state_manager).__name__)
        # For each Patience, the best score and the number of values since.
        self._counts = dict.fromkeys(self._patient, (-math.inf, 0))
        self._last_metrics: dict[str, Any] | None = None

    @property
    def has_stopped(self) -> bool:
        return self._last_metrics is not None

    def after(self, metrics: dict[str, Any]) -> bool:
        """Takes in a round, and says whether it is the last."""
        for name, rule in self._patient.items():
            with contextlib.suppress(NotThisRoundError):
                score = round_metrics.score(metrics, rule.metric, rule.mode)
                best, waited = self._counts[name]
                is_better = score > best + rule.min_delta
                self._counts[name] = (score, 0) if is_better else (best, waited + 1)
        self._decide(metrics)
        return self.has_stopped

    def _decide(self, metrics: dict[str, Any]) -> None:
        stops = [self._counts[name][1] >= rule.patience for name, rule in self._patient.items()]
        for function in self._functions:
            with contextlib.suppress(NotThisRoundError):
                stops.append(bool(function(metrics)))
        self._last_metrics = metrics if any(stops) else None

    def notes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._counts:
            found["patience"] = {name: [repr(a), b] for name, (a, b) in self._counts.items()}
        if self._last_metrics is not None:
            arrays = ((name, np.asarray(x)) for name, x in self._last_metrics.items())
            found["stopped_by"] = {k: x.tolist() for k, x in arrays if x.dtype.kind in "biufU"}
        return found

    def resume(self, notes: Mapping[str, Any]) -> None:
        """A run that was stopped goes on only if today's rules would not have stopped it."""
        for name, (best, waited) in notes.get("patience", {}).items():
            if name in self._counts:
                self._counts[name] = float(best), waited
        if (stored := notes.get("stopped_by")) is not None:
            arrays = {k: np.array(x) if isinstance(x, list) else x for k, x in stored.items()}
            self._decide(round_metrics.RoundMetrics(arrays, 0, True, is_private=False))


def _name(rule: Patience) -> str:
    return f"{rule.mode} {rule.metric} by {rule.min_delta}"
