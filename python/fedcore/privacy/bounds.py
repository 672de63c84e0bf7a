"""Upper bounds on the epsilon of rounds, from `dp-accounting`."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fedcore import _extras, checks

Accountant: TypeAlias = Literal["rdp", "pld"]
GAUSSIAN, SKELLAM = "gaussian", "skellam"
# Gaussian noise of a user's factory, whose state need not hold its multiplier.
DECLARED = "declared"
# A round with no other noise than that of streams, which are charged as wholes.
CORRELATED = "correlated"

# PLD's time and memory grow with epsilon, and past this a bound promises nothing anyway.
_MAX_PLD_EPSILON = 100
_MAX_ROUND_EPSILON = 50
_PLD_STEP = 1e-4
# What rounding may take from one round's divergence, and from its probabilities.
_DIVERGENCE_ERROR = 1e-12
_PROBABILITY_ERROR = 1e-15


class Round(NamedTuple):
    """Noise on the sum of a cohort that has each client with the probability `sampling_rate`."""

    noise_multiplier: float
    sampling_rate: float
    mechanism: str = GAUSSIAN


def library(name: str = "dp_accounting") -> Any:
    return _extras.load(name, "privacy", "fedcore.privacy")


def checked_delta(delta: object) -> float:
    return checks.number(delta, "delta", lambda x: 0 < x < 1, "a number between 0 and 1")


def check_accountant(accountant: object) -> None:
    if accountant not in ("rdp", "pld"):
        raise checks.invalid("accountant", "'rdp' or 'pld'", checks.brief(accountant))
    library()


def epsilon_of(counts: Mapping[Round, int], delta: float, accountant: Accountant) -> float:
    """For so many rounds of each kind, in any order."""
    counts = {kind: count for kind, count in counts.items() if count and kind.sampling_rate}
    if not counts:
        return 0.0
    if not all(kind.noise_multiplier for kind in counts):
        return math.inf
    bound = _by_rdp(counts, delta)
    if accountant == "rdp" or bound > _MAX_PLD_EPSILON or not _suits_pld(counts, delta):
        return bound
    # Little noise spreads the losses widely, and a finer grid for them would take minutes.
    step = _PLD_STEP / min(1.0, *(kind.noise_multiplier for kind in counts)) ** 2
    parts = (_losses(kind, step).self_compose(count) for kind, count in counts.items())
    losses = functools.reduce(lambda a, b: a.compose(b), parts)
    # PLD rounds up in every round, and resolves nothing below its step. Both bounds hold.
    return min(bound, max(float(losses.get_epsilon_for_delta(delta)), step))


def _suits_pld(counts: Mapping[Round, int], delta: float) -> bool:
    return delta > _PROBABILITY_ERROR * sum(counts.values()) and all(
        kind.mechanism == GAUSSIAN and _by_rdp({kind: 1}, delta) <= _MAX_ROUND_EPSILON
        for kind in counts
    )


def _by_rdp(counts: Mapping[Round, int], delta: float) -> float:
    total = sum(_divergences(kind) * count for kind, count in counts.items())
    return float(library().rdp.compute_epsilon(_orders(), total, delta)[0])


def _orders() -> Any:
    return library().rdp.RdpAccountant().orders


@functools.lru_cache(maxsize=4096)
def _divergences(kind: Round) -> Any:
    events, orders = library(), _orders()
    noise = events.GaussianDpEvent(kind.noise_multiplier)
    event = events.PoissonSampledDpEvent(kind.sampling_rate, noise)
    logger = logging.getLogger("absl")
    logger.addFilter(_is_of_use)
    try:
        found = events.rdp.RdpAccountant().compose(event).rdp
    finally:
        logger.removeFilter(_is_of_use)
    # The library takes a divergence that rounding has made 0 or less for an epsilon of 0.
    found = np.maximum(found, 0) + _DIVERGENCE_ERROR
    # Skellam noise is known to be as good as Gaussian at whole orders alone.
    return found if kind.mechanism == GAUSSIAN else np.where(orders % 1, np.inf, found)


def _is_of_use(record: logging.LogRecord) -> bool:
    """The accountant logs each order that it leaves out. The bound holds without them."""
    return "Excluding this order" not in record.getMessage()


@functools.lru_cache(maxsize=8)
def _losses(kind: Round, step: float) -> Any:
    return library().pld.privacy_loss_distribution.from_gaussian_mechanism(
        kind.noise_multiplier, sampling_prob=kind.sampling_rate, value_discretization_interval=step
    )
