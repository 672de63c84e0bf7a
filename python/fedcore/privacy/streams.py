"""The streams of correlated noise in a run. All the rounds of one are one Gaussian mechanism."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fedcore import checks
from fedcore.privacy import correlations
from fedcore.privacy.correlations import Correlation
from fedcore.privacy.observing import Step
from fedcore.privacy.participation import Participation

# A run that keeps starting anew must not keep the clients of every start.
_MAX_OPEN = 16


@dataclasses.dataclass
class _Stream:
    correlation: Correlation
    # The least of any round. The sensitivity only grows with a round's share.
    multiplier: float
    # Of the memory that its last round left, with which alone it can go on.
    digest: str
    participation: Participation

    @property
    def precision(self) -> float:
        schedule = self.participation.schedule
        if not schedule.participations:
            return 0.0
        return self.correlation.squared_sensitivity(schedule) / self.multiplier / self.multiplier


@dataclasses.dataclass
class Streams:
    # The one that was used last is last.
    open: list[_Stream] = dataclasses.field(default_factory=list)
    closed_precision: float = 0.0

    @property
    def precision(self) -> float:
        """`multiplier**-2` of the one Gaussian mechanism that they all amount to."""
        return self.closed_precision + sum(stream.precision for stream in self.open)

    def add(self, step: Step, multiplier: float, clients: Sequence[int | str] | None) -> bool:
        """Notes a round, and gives whether all that came before it in its stream is known."""
        digests = [stream.digest for stream in self.open]
        if step.position == 0:
            stream = _Stream(step.correlation, multiplier, step.after, Participation())
        elif step.before in digests:
            stream = self.open.pop(digests.index(step.before))
        else:
            return False
        stream.multiplier, stream.digest = min(stream.multiplier, multiplier), step.after
        stream.participation.add(clients)
        self.open.append(stream)
        if len(self.open) > _MAX_OPEN:
            self.closed_precision += self.open.pop(0).precision
        return True

    def stored(self) -> dict[str, Any]:
        streams = [
            {
                "mechanism": stream.correlation.name,
                "parameters": stream.correlation.parameters,
                "noise_multiplier": stream.multiplier,
                "digest": stream.digest,
                **stream.participation.stored(),
            }
            for stream in self.open
        ]
        return {"streams": streams, "closed_precision": self.closed_precision}

    @classmethod
    def from_stored(cls, stored: Any) -> "Streams":
        streams = [
            _Stream(
                correlations.from_parameters(stream["mechanism"], stream["parameters"]),
                checks.positive(stream["noise_multiplier"], "noise_multiplier"),
                stream["digest"],
                Participation.from_stored(stream),
            )
            for stream in stored["streams"]
        ]
        closed = stored["closed_precision"]
        return cls(
            streams, checks.number(closed, "closed_precision", lambda x: x >= 0, "0 or more")
        )
