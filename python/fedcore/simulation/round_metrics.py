"""A round's metrics as the user's own functions and rules see them."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.program import values

EVALUATION_METRICS_PREFIX = "evaluation/"
Mode: TypeAlias = Literal["min", "max"]

# What tells nothing of the clients that a private run trains on.
_PUBLIC = ("epsilon", "round_number")


class NotThisRoundError(KeyError):
    """A metric that other rounds may have."""


def flat(metrics: Any) -> dict[str, Any]:
    named = values.named_leaves(metrics).items()
    return {name: x.item() if getattr(x, "shape", None) == () else x for name, x in named}


class RoundMetrics(dict[str, Any]):
    """What a rule may choose a state by. In a private run, the choice must not tell of clients."""

    def __init__(self, metrics: Any, number: int, lacks_evaluation: bool, is_private: bool) -> None:
        whole = flat(metrics)
        self._withheld = {
            name
            for name in (whole if is_private else ())
            if name not in _PUBLIC and not name.startswith(EVALUATION_METRICS_PREFIX)
        }
        super().__init__((name, x) for name, x in whole.items() if name not in self._withheld)
        self._number, self._lacks_evaluation = number, lacks_evaluation

    def __missing__(self, name: str) -> NoReturn:
        if name in self._withheld:
            raise checks.invalid(
                "A private run's stop_when or keep_best",
                f"{', '.join(_PUBLIC)} or a metric of an evaluation on other data",
                repr(name),
                "It has no noise, so epsilon would not cover a state that it has chosen.",
            )
        if str(name).startswith(EVALUATION_METRICS_PREFIX) and self._lacks_evaluation:
            raise NotThisRoundError(name)
        error = KeyError if self._number else NotThisRoundError
        raise error(checks.message("A metric's name", f"one of {list(self)}", repr(name)))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._withheld else super().get(name, default)


def check_goal(metric: object, mode: object) -> None:
    checks.instance(metric, str, "metric")
    if mode not in ("min", "max"):
        raise checks.invalid("mode", "'min' or 'max'", checks.brief(mode))


def score(metrics: Mapping[str, Any], metric: str, mode: Mode) -> float:
    """The metric, with the sign that makes more better. NaN is never better.

    A skipped round has no value of its training's metrics.
    """
    if np.ndim(value := metrics[metric]) or isinstance(value, str | bytes):
        raise checks.mismatch(f"The metric {metric}", "a number", checks.brief(value))
    if math.isnan(value) and "skipped" in metrics and np.array_equal(metrics["skipped"], 1):
        raise NotThisRoundError(metric)
    return float(value) if mode == "max" else -float(value)
