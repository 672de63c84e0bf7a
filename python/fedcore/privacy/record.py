"""What the rounds of a run really did. See docs/formats.md for the stored form."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from fedcore import checks
from fedcore.privacy import bounds
from fedcore.privacy.bounds import Accountant, Round
from fedcore.privacy.observing import Place
from fedcore.privacy.streams import Streams

VERSION = 2


@dataclasses.dataclass
class Span:
    """Consecutive rounds of one kind."""

    kind: Round
    rounds: int
    # False for rounds that left no record, and are charged what they may have cost.
    is_observed: bool


@dataclasses.dataclass
class Record:
    spans: list[Span] = dataclasses.field(default_factory=list)
    # The last position that has been used in each seeded stream.
    positions: dict[str, int] = dataclasses.field(default_factory=dict)
    streams: Streams = dataclasses.field(default_factory=Streams)

    @property
    def rounds(self) -> int:
        return sum(span.rounds for span in self.spans)

    def add(self, kind: Round, rounds: int = 1, is_observed: bool = True) -> None:
        if self.spans and (self.spans[-1].kind, self.spans[-1].is_observed) == (kind, is_observed):
            self.spans[-1].rounds += rounds
        else:
            self.spans.append(Span(kind, rounds, is_observed))

    def use(self, place: Place) -> bool:
        """Notes the use of seeded random numbers, and gives whether they are surely new."""
        is_new = place.position > self.positions.get(place.stream, -math.inf)
        if is_new:
            self.positions[place.stream] = place.position
        return is_new

    def observed(self) -> Iterator[tuple[int, Round]]:
        """The first round and the kind of each span that was observed."""
        first = 1
        for span in self.spans:
            if span.is_observed:
                yield first, span.kind
            first += span.rounds

    def epsilon(self, delta: float, accountant: Accountant) -> float:
        counts = collections.Counter[Round]()
        for span in self.spans:
            if span.kind.mechanism != bounds.CORRELATED or not span.kind.noise_multiplier:
                counts[span.kind] += span.rounds
        if precision := self.streams.precision:
            counts[Round(precision**-0.5, 1.0)] += 1
        return bounds.epsilon_of(counts, delta, accountant)

    def stored(self) -> dict[str, Any]:
        spans = [
            {**span.kind._asdict(), "rounds": span.rounds, "is_observed": span.is_observed}
            for span in self.spans
        ]
        stored = {"version": 1, "spans": spans, "positions": dict(self.positions)}
        if self.streams.open:
            stored |= {"version": VERSION, **self.streams.stored()}
        return stored

    @classmethod
    def from_stored(cls, stored: Any) -> "Record":
        subject = "The checkpoint's record of privacy"
        try:
            if stored["version"] in (1, VERSION):
                positions, spans = stored["positions"].items(), list(map(_span, stored["spans"]))
                streams = Streams() if stored["version"] == 1 else Streams.from_stored(stored)
                kinds = (span.kind for span in spans if span.kind.noise_multiplier)
                if not streams.open and any(kind.mechanism == bounds.CORRELATED for kind in kinds):
                    raise checks.invalid("streams", "those of its correlated rounds", "none")
                return cls(
                    spans,
                    {stream: checks.integer(at, "positions") for stream, at in positions},
                    streams,
                )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{subject} is damaged ({error!r}).") from error
        advice = "A newer fedcore wrote it."
        raise checks.invalid(subject, f"version 1 or {VERSION}", stored["version"], advice)


def _span(stored: Any) -> Span:
    if stored["mechanism"] not in (bounds.GAUSSIAN, bounds.SKELLAM, bounds.CORRELATED):
        raise checks.invalid("mechanism", "a known one", checks.brief(stored["mechanism"]))
    kind = Round(
        checks.nonnegative(stored["noise_multiplier"], "noise_multiplier"),
        checks.probability(stored["sampling_rate"], "sampling_rate"),
        stored["mechanism"],
    )
    rounds = checks.integer(stored["rounds"], "rounds", minimum=1)
    return Span(kind, rounds, checks.flag(stored["is_observed"], "is_observed"))
