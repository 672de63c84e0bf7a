"""Cohorts that are drawn by chance in a way that fedcore cannot see."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from fedcore import checks
from fedcore.privacy import observing

_Cohort = TypeVar("_Cohort")


@dataclasses.dataclass(frozen=True)
class DeclaredDraw:
    rate: float
    cohort: object


def declare_sampling(
    selection_fn: Callable[[int], _Cohort], sampling_rate: float
) -> Callable[[int], _Cohort]:
    """Vouches to the training loop for cohorts that you draw yourself. Nothing checks this.

    Args:
        selection_fn: From a round's number to a cohort that has each client by chance, whoever
            else is in it, and whoever was in other rounds.
        sampling_rate: That chance.

    Returns:
        The function to give to `run_training_process`. It also vouches for the earlier rounds of
        a checkpoint that has no record of them.
    """
    checks.function(selection_fn, "selection_fn")
    rate = checks.probability(sampling_rate, "sampling_rate")

    def select(round_number: int) -> _Cohort:
        cohort = selection_fn(round_number)
        observing.tell(DeclaredDraw(rate, cohort))
        return cohort

    return select
