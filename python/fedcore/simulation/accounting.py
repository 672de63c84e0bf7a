"""The training loop's account of privacy: it records each round, and gives the epsilon so far."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from fedcore import checks
from fedcore.privacy import bounds, observing
from fedcore.privacy.accounting import Claim
from fedcore.privacy.bounds import Accountant
from fedcore.privacy.record import Record
from fedcore.program import values
from fedcore.program.checkpoints import settings
from fedcore.simulation.observed_round import ObservedRound

# A claim may be written with a few digits. What is reported is never less than the record's.
_TOLERANCE = 1e-3
_USE_DELTA = "Give `delta=` in its place for the epsilon of what ran."
_NO_CHANCE = (
    "A cohort counts as drawn by chance if it is all of one new draw of `poisson_selection_fn`, "
    "or if `privacy.declare_sampling` vouches for it. "
)
_NO_IDS = (
    "The account of correlated noise cannot tell who this round's clients were, so epsilon counts "
    "every such round as if all clients had come. Take the clients' datasets from a `ClientData`."
)


class Account:
    def __init__(
        self, epsilon_fn: Callable[[int], float] | None, delta: float | None, accountant: Accountant
    ) -> None:
        if epsilon_fn is not None:
            checks.function(epsilon_fn, "epsilon_fn")
        self.is_reported = epsilon_fn is not None or delta is not None
        if self.is_reported:
            bounds.check_accountant(accountant)
        self._epsilon_fn = epsilon_fn
        self._delta = None if delta is None else bounds.checked_delta(delta)
        self._accountant = accountant
        self.record = Record()
        self._unrecorded = 0
        self._may_have_leaked = self._has_lacked_ids = False
        # Why the latest round had no bound.
        self._reason = ""

    def resume(self, stored: values.JsonData, rounds: int, state: object, first: object) -> None:
        if stored is not None:
            self.record = Record.from_stored(stored)
        self._unrecorded = max(rounds - self.record.rounds, 0)
        if self._unrecorded:
            self._may_have_leaked = _may_be_steered(state, first)

    def add(self, watched: ObservedRound, cohort: object, state: object) -> None:
        kind, self._reason = watched.outcome(cohort, state, self.record)
        if self.is_reported and watched.lacks_client_ids and not self._has_lacked_ids:
            self._has_lacked_ids = True
            warnings.warn(_NO_IDS, stacklevel=3)
        if self._unrecorded:
            # Built-in noise came from the same state. Nothing tells how the cohorts were drawn.
            is_vouched = watched.is_declared(cohort)
            is_unknown = self._may_have_leaked or (watched.has_declared_noise and not is_vouched)
            is_unknown |= watched.has_correlated_noise
            earlier = kind._replace(
                noise_multiplier=0.0 if is_unknown else kind.noise_multiplier,
                sampling_rate=kind.sampling_rate if is_vouched else 1.0,
            )
            self.record.add(earlier, self._unrecorded, is_observed=False)
            if self.is_reported and earlier != kind:
                warnings.warn(_unrecorded_rounds(self._unrecorded, earlier), stacklevel=3)
            self._unrecorded = 0
        self.record.add(kind)

    def epsilon(self, rounds: int) -> float:
        """Of the rounds so far. Raises a ValueError if there is none, or if the claim differs."""
        claim, claimed = self._claim(rounds)
        if claimed == math.inf:
            return math.inf
        self._refuse_unbounded(rounds)
        if claim is not None:
            self._check(claim)
        delta = claim.delta if claim else self._delta
        if delta is None:
            expected = "a number, to check an `epsilon_fn` of your own"
            raise checks.invalid("delta", expected, None, "It is enough without `epsilon_fn`.")
        spent = self.record.epsilon(delta, claim.accountant if claim else self._accountant)
        if claimed is None:
            return spent
        if claimed < spent:
            spent = self.record.epsilon(delta, "pld")
        is_known = all(span.is_observed for span in self.record.spans)
        if is_known and claimed < spent * (1 - 10 * _TOLERANCE):
            expected = f"an epsilon of at least {spent:.6g} after round {rounds}"
            raise checks.invalid("epsilon_fn", expected, f"{claimed:.6g}", _USE_DELTA)
        return max(claimed, spent)

    def _claim(self, rounds: int) -> tuple[Claim | None, float | None]:
        """The settings behind `epsilon_fn`, if it shows them, and its value, if that is its own."""
        function = self._epsilon_fn
        if function is None:
            return None, None
        if isinstance(function, Claim):
            return function, None if function.kind.noise_multiplier else math.inf
        heard: list[Any] = []
        with observing.listening(heard.append):
            value = function(rounds)
        value = checks.number(value, "epsilon_fn, result", lambda x: x >= 0, "a number, 0 or more")
        claims = {event for event in heard if isinstance(event, Claim)}
        return claims.pop() if len(claims) == 1 else None, value

    def _refuse_unbounded(self, rounds: int) -> None:
        for number, kind in self.record.observed():
            if not kind.noise_multiplier:
                reason = self._reason if number == rounds else "no noise covered what was learnt"
                raise ValueError(f"This run has no finite epsilon: in round {number}, {reason}.")

    def _check(self, claim: Claim) -> None:
        if self._delta not in (None, claim.delta):
            raise checks.invalid("delta", f"that of epsilon_fn, {claim.delta}", self._delta)
        for number, kind in self.record.observed():
            for name in ("noise_multiplier", "sampling_rate"):
                ran, claimed = getattr(kind, name), getattr(claim.kind, name)
                if not math.isclose(ran, claimed, rel_tol=_TOLERANCE):
                    advice = _NO_CHANCE * (name == "sampling_rate" and ran == 1) + _USE_DELTA
                    expected = f"{ran:.6g}, which round {number} had"
                    raise checks.invalid(f"epsilon_fn, {name}", expected, claimed, advice)


def _may_be_steered(state: object, first: object) -> bool:
    """In version 0.1, distributed noise and an adaptive zeroing norm told of the clients."""
    now, before = settings.of(state), settings.of(first)
    zeroing = [name for name in now if "zeroing_norm" in name.split("/")]
    has_moved = any(now[name] != before.get(name) for name in zeroing)
    is_noisy = any(name.endswith("/stddev") for name in zeroing)
    return (has_moved and not is_noisy) or any(name.endswith("/scale_factor") for name in now)


def _unrecorded_rounds(rounds: int, charged: bounds.Round) -> str:
    start = f"The checkpoint has no record of {rounds} of its rounds"
    if not charged.noise_multiplier:
        return f"{start}, in which its aggregator may have learnt without noise: epsilon is inf."
    return (
        f"{start}, so epsilon counts them as if every client had come. If they were drawn as the "
        "new ones are, say so with `privacy.declare_sampling`."
    )
