"""What is known of each client's device."""

import hashlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fedcore import checks
from fedcore.types.arrays import Array

Trait: TypeAlias = ArrayLike | Callable[[np.random.Generator, int], ArrayLike]

_CHANCE = "a number from 0 to 1"
_ALLOWED: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "seconds": ("a positive, finite number", lambda x: (x > 0) & (x < np.inf)),
    "availability": (_CHANCE, lambda x: (x >= 0) & (x <= 1)),
    "dropout": (_CHANCE, lambda x: (x >= 0) & (x <= 1)),
}


class Devices:
    """How long each client takes, how often it is available, and how often it drops out.

    Each of the three is one number for all, an array in the order of the data's `client_ids`, or a
    function `(generator, population)` that draws such an array. They become read-only attributes.

    Args:
        seconds: The time from asking a client to having its update.
        availability: The chance that a client starts when it is asked.
        dropout: The chance that one that has started fails, at a uniformly random point of its
            time. The server knows of it at once.
        population: The number of clients, which functions need unless there is an array too.
        seed: Fixes the draws, and which devices are away or fail in each round.

    Examples:
        >>> devices = tff.simulation.Devices(
        ...     lambda rng, n: rng.lognormal(4, 1, n), dropout=0.05, population=1_000_000
        ... )
        >>> round(float(np.median(devices.seconds)))
        55
    """

    def __init__(
        self,
        seconds: Trait,
        availability: Trait = 1.0,
        dropout: Trait = 0.0,
        *,
        population: int | None = None,
        seed: int = 0,
    ) -> None:
        self.seed = checks.integer(seed, "seed", minimum=0)
        self.population = (
            None if population is None else checks.integer(population, "population", 1)
        )
        given = {"seconds": seconds, "availability": availability, "dropout": dropout}
        # Arrays come first, since they tell the functions the population.
        names = sorted(given, key=lambda name: callable(given[name]))
        made = {name: self._checked(name, given[name]) for name in names}
        self.seconds, self.availability, self.dropout = (made[name] for name in given)

    def _checked(self, name: str, given: Trait) -> Array:
        if callable(given):
            if self.population is None:
                raise checks.invalid("population", f"the number of {name} to draw", None)
            given = given(self._generator(name), self.population)
        array = np.ma.asanyarray(given) if np.ma.is_masked(given) else np.asarray(given)
        if array.dtype.kind not in "biuf" or array.ndim > 1 or not array.size:
            raise checks.mismatch(name, "a number, or one for each client", checks.brief(given))
        array = np.ma.filled(array.astype(np.float64), np.nan)
        if array.ndim:
            self.population = self.population or len(array)
            if len(array) != self.population:
                raise checks.invalid(name, f"{self.population:,} clients", f"{len(array):,}")
        expected, is_allowed = _ALLOWED[name]
        for at in np.flatnonzero(~is_allowed(array))[:1]:
            raise checks.invalid(f"{name}[{at}]" if array.ndim else name, expected, array.flat[at])
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:
        return "<Devices>" if self.population is None else f"<{self.population:,} Devices>"

    def _traits(self, population: int) -> list[Array]:
        """The seconds, availability and dropout of each of a data source's clients."""
        if self.population not in (None, population):
            expected = f"one for each of the data's {population:,} clients"
            raise checks.invalid("devices", expected, f"{self.population:,}")
        traits = self.seconds, self.availability, self.dropout
        return [np.broadcast_to(trait, population) for trait in traits]

    def _generator(self, *purpose: object) -> np.random.Generator:
        digest = hashlib.sha256(":".join(map(str, ("devices", self.seed, *purpose))).encode())
        return np.random.default_rng(int.from_bytes(digest.digest(), "little"))

    def _chances(self, round_number: int, clients: Array, count: int) -> Array:
        """`count` rows of numbers from 0 up to 1. A client's do not depend on who else is asked."""
        keys = self._generator(round_number).bit_generator.random_raw((count, 1))
        # Each client's term of a SplitMix64 sequence.
        bits = keys + clients.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return np.asarray((bits >> np.uint64(11)) * 2.0**-53)
