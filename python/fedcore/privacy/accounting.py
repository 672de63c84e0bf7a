"""The privacy of a planned run: Gaussian noise on Poisson samples, or correlated noise."""

import dataclasses
import functools
import math
from collections.abc import Callable

from fedcore import checks
from fedcore.privacy import bounds, correlations, observing
from fedcore.privacy.bounds import Accountant

_MAX_ROUNDS = 10**9
_LEAST_MULTIPLIER, _MAX_MULTIPLIER = 0.01, 1e6
_MULTIPLIER_TOLERANCE = 3e-5


@dataclasses.dataclass(frozen=True)
class Claim:
    """The epsilon of so many rounds of one kind. The training loop holds a run to it."""

    kind: bounds.Round
    delta: float
    accountant: Accountant

    def __call__(self, rounds: int) -> float:
        observing.tell(self)
        rounds = checks.integer(rounds, "rounds", 0, _MAX_ROUNDS)
        return bounds.epsilon_of({self.kind: rounds}, self.delta, self.accountant)


def epsilon(
    *,
    noise_multiplier: float,
    sampling_rate: float,
    rounds: int,
    delta: float,
    accountant: Accountant = "rdp",
) -> float:
    """Returns the epsilon of a run, for adding or removing all the data of one client.

    The bound holds if each round's clients come from `poisson_selection_fn(sampling_rate)`, and
    all that is released of them goes through a private aggregator with this `noise_multiplier`.
    Training metrics are summed without noise, and are not covered.

    Args:
        noise_multiplier: The noise's standard deviation over the clipping norm.
        sampling_rate: The probability that a client takes part in a round.
        rounds: The number of rounds.
        delta: The probability with which the bound may fail. Keep it below 1 / population.
        accountant: "rdp" is quick. "pld" is tighter and takes up to seconds; where epsilon is
            above 100, or above 50 for one round, or delta is lost in its rounding, it gives RDP's.

    Examples:
        >>> plan = {"sampling_rate": 0.01, "rounds": 1000, "delta": 1e-5}
        >>> round(tff.privacy.epsilon(noise_multiplier=1.0, **plan), 1)
        2.1
    """
    spent = epsilon_by_round(
        noise_multiplier=noise_multiplier,
        sampling_rate=sampling_rate,
        delta=delta,
        accountant=accountant,
    )
    return spent(rounds)


def epsilon_by_round(
    *, noise_multiplier: float, sampling_rate: float, delta: float, accountant: Accountant = "rdp"
) -> Callable[[int], float]:
    """Returns `epsilon` as a function of the rounds, for `run_training_process(epsilon_fn=...)`.

    The arguments are those of `epsilon`. The loop refuses a run that has other settings.
    """
    multiplier = checks.nonnegative(noise_multiplier, "noise_multiplier")
    rate = checks.probability(sampling_rate, "sampling_rate")
    delta = bounds.checked_delta(delta)
    bounds.check_accountant(accountant)
    return Claim(bounds.Round(multiplier, rate), delta, accountant)


def noise_multiplier(
    *,
    epsilon: float,
    sampling_rate: float,
    rounds: int,
    delta: float,
    accountant: Accountant = "rdp",
) -> float:
    """Returns the least noise multiplier, to within 0.01%, that keeps a run within `epsilon`.

    Args:
        epsilon: The budget of the whole run.
        sampling_rate: The probability that a client takes part in a round.
        rounds: The number of rounds.
        delta: The probability with which the bound may fail.
        accountant: "rdp" or "pld", as for `epsilon`.

    Raises:
        ValueError: If no multiplier up to 1,000,000 is enough. None below 0.01 is returned.

    Examples:
        >>> plan = {"sampling_rate": 0.01, "rounds": 1000, "delta": 1e-5}
        >>> round(tff.privacy.noise_multiplier(epsilon=2.1, **plan), 2)
        1.0
    """
    budget = checks.positive(epsilon, "epsilon")
    bounds.check_accountant(accountant)

    @functools.cache
    def excess(log_multiplier: float, accountant: Accountant) -> float:
        spent = epsilon_by_round(
            noise_multiplier=math.exp(log_multiplier),
            sampling_rate=sampling_rate,
            delta=delta,
            accountant=accountant,
        )(rounds)
        return 1 - 2 * budget / (spent + budget)

    # RDP's answer is quick and close, and spares PLD the little noise at which it is slow.
    found = _least_root(functools.partial(excess, accountant="rdp"), 0.0)
    if accountant == "pld":
        found = _least_root(functools.partial(excess, accountant="pld"), found)
    if excess(found, accountant=accountant) > 0:
        expected = f"a budget that a multiplier of {_MAX_MULTIPLIER:,.0f} meets"
        raise checks.invalid("epsilon", expected, budget)
    return math.exp(found)


def correlated_epsilon(
    mechanism: str,
    *,
    noise_multiplier: float,
    rounds: int,
    min_separation: int,
    max_participations: int | None = None,
    delta: float,
    accountant: Accountant = "rdp",
) -> float:
    """Returns the epsilon of a planned run with correlated noise, which needs no sampling.

    Args:
        mechanism: "buffered_toeplitz", for a factory built with this plan, or "tree", for
            `tree_aggregation` and `tree_adaptive`.
        noise_multiplier: The factory's.
        rounds: The number of rounds, up to 1,000,000.
        min_separation: The least difference between two rounds of one client.
        max_participations: The most rounds of one client; by default, as many as fit.
        delta: The probability with which the bound may fail.
        accountant: "rdp" or "pld", as for `epsilon`.

    Examples:
        >>> plan = {"rounds": 1000, "min_separation": 1000, "delta": 1e-5}
        >>> round(tff.privacy.correlated_epsilon("tree", noise_multiplier=10.0, **plan), 1)
        1.3
    """
    multiplier = checks.nonnegative(noise_multiplier, "noise_multiplier")
    multiplier /= _sensitivity(mechanism, rounds, max_participations, min_separation)
    return epsilon(
        noise_multiplier=multiplier, sampling_rate=1, rounds=1, delta=delta, accountant=accountant
    )


def correlated_noise_multiplier(
    mechanism: str,
    *,
    epsilon: float,
    rounds: int,
    min_separation: int,
    max_participations: int | None = None,
    delta: float,
    accountant: Accountant = "rdp",
) -> float:
    """Returns the least multiplier, to within 0.01%, at which `correlated_epsilon` is `epsilon`.

    The other arguments are those of `correlated_epsilon`.
    """
    sensitivity = _sensitivity(mechanism, rounds, max_participations, min_separation)
    # The margin is for the rounding of this product, and of the division that undoes it.
    return (sensitivity * (1 + 1e-9)) * noise_multiplier(
        epsilon=epsilon, sampling_rate=1, rounds=1, delta=delta, accountant=accountant
    )


def _sensitivity(mechanism: str, rounds: int, participations: int | None, separation: int) -> float:
    if mechanism not in correlations.NAMES:
        expected = " or ".join(map(repr, correlations.NAMES))
        raise checks.invalid("mechanism", expected, checks.brief(mechanism))
    schedule = correlations.Schedule.checked(rounds, participations, separation)
    is_tree = mechanism == correlations.Tree.name
    correlation = correlations.Tree() if is_tree else correlations.best_toeplitz(schedule)
    return math.sqrt(correlation.squared_sensitivity(schedule))


def _least_root(excess: Callable[[float], float], start: float) -> float:
    """The least logarithm of a multiplier at which `excess` is not positive, or else the most."""
    least, most = math.log(_LEAST_MULTIPLIER), math.log(_MAX_MULTIPLIER)
    low, high, stride = start, start, 0.1
    while excess(high) > 0:
        if high == most:
            return most
        low, high, stride = high, min(high + stride, most), 2 * stride
    while excess(low) <= 0:
        if low == least:
            return least
        low, high, stride = max(low - stride, least), low, 2 * stride
    solve = bounds.library("scipy.optimize").brentq
    root = float(solve(excess, low, high, xtol=_MULTIPLIER_TOLERANCE))
    return next(x for x in (root, root + 2 * _MULTIPLIER_TOLERANCE, high) if excess(x) <= 0)
