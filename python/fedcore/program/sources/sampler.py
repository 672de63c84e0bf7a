"""Which clients each round gets. Every built-in source draws through `Sampler`."""

import copy
import functools
import hashlib
import secrets
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedcore import _core, checks
from fedcore.privacy import observing
from fedcore.privacy.observing import Draw, DrawWithReplacement, Place

MAX_COHORT = 100_000_000
_MAX_ROUND = 2**63 - 1
ALGORITHM = "sha256-xoshiro256++"

_Cohort = TypeVar("_Cohort", bound=Sequence[Any])

# Shared, so that samplers hold no lock and can be copied.
_COUNTING = threading.Lock()


class Sampler:
    """Draws indices below `population`, from a separate stream for each round.

    Attributes:
        seed: The seed given, or one from the operating system.
        selections: How many times `next` has succeeded, which is the number of its next round.
    """

    def __init__(self, population: int, replace: bool | None, seed: int | None) -> None:
        replace = None if replace is None else checks.flag(replace, "replace")
        self.population = population
        self.seed = (
            secrets.randbits(128) if seed is None else checks.integer(seed, "seed", minimum=0)
        )
        self.selections = 0
        self._seeded = seed is not None
        self._replace = None if replace is None else bool(replace)

    def restarted(self) -> "Sampler":
        """A sampler for a new iterator: the same stream if a seed was given, or else a new one."""
        if not self._seeded:
            return Sampler(self.population, self._replace, None)
        fresh = copy.copy(self)
        fresh.selections = 0
        return fresh

    def go_on_from(self, earlier: "Sampler") -> None:
        """Takes the position of `earlier`, and its seed if this was given none."""
        self.selections = earlier.selections
        if not self._seeded:
            self.seed = earlier.seed

    def next(self, k: int | None) -> NDArray[np.uint64]:
        """The next round's indices. Call it straight from the public method, for its warning."""
        return self._draw(self._cohort_size(k), self._advance())

    def next_numbered(self, k: int | None) -> tuple[NDArray[np.uint64], int]:
        """As `next`, with the number of that round."""
        k = self._cohort_size(k)
        round_number = self._advance()
        return self._draw(k, round_number), round_number

    def by_round(self, k: int) -> Callable[[int], NDArray[np.uint64]]:
        """A function from a round's number to its indices. Call it as you would `next`."""
        k = self._cohort_size(k)
        return lambda round_number: self._draw(
            k, checks.integer(round_number, "round_number", minimum=0)
        )

    def poisson_by_round(
        self, rate: float, cohort_of: Callable[[NDArray[np.uint64], int], _Cohort], copies: int = 1
    ) -> Callable[[int], _Cohort]:
        """A function from a round's number to `cohort_of(indices, number)`.

        Each index is there with the probability `rate`, in rising order. One client has up to
        `copies` of them, and so many chances to come.
        """
        rate = checks.probability(rate, "rate")
        if (expected := rate * self.population) > MAX_COHORT:
            wanted = f"at most {MAX_COHORT:,} clients a round on average"
            raise checks.invalid("rate", wanted, f"{expected:,.0f}")
        chance = rate if copies == 1 else 1 - (1 - rate) ** copies

        def draw(round_number: int) -> _Cohort:
            number = checks.integer(round_number, "round_number", minimum=0)
            indices = _core.draw_each(self._key("poisson", number), self.population, rate)
            cohort = functools.partial(cohort_of, indices, number)
            observing.tell(Draw(chance, Place.of("poisson", self.seed, number), cohort))
            return cohort()

        return draw

    def separated_by_round(
        self, k: int, min_separation: int, cohort_of: Callable[[NDArray[np.uint64], int], _Cohort]
    ) -> Callable[[int], _Cohort]:
        """As `poisson_by_round`, for `k` indices that rest for `min_separation - 1` rounds."""
        k = checks.integer(k, "k", 0, min(self.population, MAX_COHORT))
        separation = checks.integer(min_separation, "min_separation", 1, _MAX_ROUND)
        if k * separation > self.population:
            wanted = f"at most {self.population // k:,}, with {self.population:,} clients"
            raise checks.invalid("min_separation", f"{wanted} and {k:,} in a round", separation)
        key = self._key("turns", 0)

        def draw(round_number: int) -> _Cohort:
            number = checks.integer(round_number, "round_number", 0, _MAX_ROUND)
            indices = _core.draw_in_turn(key, self.population, k, separation, number)
            return cohort_of(indices, number)

        return draw

    def state(self) -> dict[str, Any]:
        """JSON data for `from_state`."""
        return {
            "algorithm": ALGORITHM,
            "seed": f"{self.seed:x}",
            "replace": self._replace,
            "selections": self.selections,
        }

    @classmethod
    def from_state(cls, population: int, state: dict[str, Any]) -> "Sampler":
        if state["algorithm"] != ALGORITHM:
            raise ValueError(f"algorithm: expected {ALGORITHM}, found {state['algorithm']}.")
        sampler = cls(population, state["replace"], int(state["seed"], 16))
        sampler.selections = checks.integer(state["selections"], "selections", minimum=0)
        return sampler

    def _advance(self) -> int:
        with _COUNTING:
            self.selections += 1
            return self.selections - 1

    def _key(self, purpose: str, round_number: int) -> bytes:
        return hashlib.sha256(f"fedcore-{purpose}:{self.seed:x}:{round_number:x}".encode()).digest()

    def _draw(self, k: int, round_number: int) -> NDArray[np.uint64]:
        key = self._key("cohort", round_number)
        indices = _core.draw_indices(key, self.population, k, self._replace is not False)
        if self._replace is not False:
            observing.tell(DrawWithReplacement(indices))
        return indices

    def _cohort_size(self, k: int | None) -> int:
        if k is None:
            raise ValueError("k: expected the number of clients to select, found None.")
        k = checks.integer(k, "k", minimum=0)
        if self._replace is False and k > self.population:
            raise ValueError(
                f"k: expected at most the number of clients, {self.population}, since "
                f"`replace` is False, found {k}."
            )
        if k > MAX_COHORT:
            raise ValueError(f"k: expected at most {MAX_COHORT:,}, found {k:,}.")
        if self._replace is None and k == self.population > 1:
            warnings.warn(
                f"Selecting {k} of {k} clients with replacement does not give every client once: "
                "some come twice and others are left out. Give the source `replace=False` for "
                "distinct clients, or `replace=True` to keep this behaviour without the warning.",
                stacklevel=4,
            )
        return k
