"""Lets whoever keeps a run's account hear of the draws and the noise, where they happen."""

import contextlib
import contextvars
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from fedcore.privacy import correlations

_listener = contextvars.ContextVar[Callable[[object], None] | None]("listener", default=None)


@dataclasses.dataclass(frozen=True)
class Place:
    """A position in a seeded stream of random numbers. Its numbers protect only their first use."""

    # A digest, since it is stored and the seed is a secret.
    stream: str
    position: int

    @classmethod
    def of(cls, purpose: str, seed: int, position: int) -> "Place":
        digest = hashlib.sha256(f"fedcore-{purpose}-stream:{seed:x}".encode())
        return cls(digest.hexdigest()[:16], position)


@dataclasses.dataclass(frozen=True)
class Draw:
    """A cohort that has each client with the probability `rate`."""

    rate: float
    place: Place
    # Makes it again, whatever has been done to the one that was handed out.
    cohort: Callable[[], Sequence[object]]


@dataclasses.dataclass(frozen=True)
class DrawWithReplacement:
    """The positions in a population of a cohort's clients, of which some may be equal."""

    indices: NDArray[Any]


@dataclasses.dataclass(frozen=True)
class Thinning:
    """Only `kept` of `cohort` take part. Whether one does depends on no other client."""

    cohort: Sequence[object]
    kept: Sequence[object]


@dataclasses.dataclass(frozen=True)
class Step:
    """A round in a stream of correlated noise, with digests of the stream's state around it."""

    correlation: correlations.Correlation
    position: int
    before: str
    after: str

    @classmethod
    def of(cls, name: str, leaves: Sequence[NDArray[Any]]) -> "Step":
        """From the parameters, the position and some of the memory, before and then after."""
        before, after = (
            hashlib.sha256(b"".join(leaf.tobytes() for leaf in state)).hexdigest()[:32]
            for state in (leaves[:3], leaves[3:])
        )
        correlation = correlations.from_parameters(name, leaves[0].tolist())
        return cls(correlation, int(leaves[1]), before, after)


@dataclasses.dataclass(frozen=True)
class Noise:
    """Noise on a sum, as a multiple of the most that one client can move that sum."""

    multiplier: float
    mechanism: str
    # None for noise without a seed.
    place: Place | None
    # None for noise that is independent of other rounds'.
    step: Step | None = None


@contextlib.contextmanager
def listening(listener: Callable[[object], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def overhearing(listener: Callable[[object], None]) -> contextlib.AbstractContextManager[None]:
    """As `listening`, but whoever listened before still hears everything."""
    earlier = _listener.get()

    def both(event: object) -> None:
        listener(event)
        if earlier is not None:
            earlier(event)

    return listening(both)


def tell(event: object) -> None:
    if (listener := _listener.get()) is not None:
        listener(event)
