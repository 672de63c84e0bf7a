"""Finds what a computation gives out of its clients without noise."""

import dataclasses
import enum
from collections.abc import Sequence

from fedcore.runtime.plan.steps import Reduce, Slot, Step


@dataclasses.dataclass(frozen=True)
class Release:
    """A call of `federated_private`: `values` hold nothing of the clients but a noisy sum."""

    values: Sequence[Slot]
    multiplier: Slot
    # The noise's stream and its position in that, if it has a seed.
    key: Slot | None
    mechanism: str
    # Empty, unless the noise is correlated with that of other rounds.
    stream: Sequence[Slot]

    @property
    def settings(self) -> list[Slot]:
        return [self.multiplier, *([] if self.key is None else [self.key]), *self.stream]


class _Source(enum.IntEnum):
    # Public values, noisy sums and, at a client, its own data.
    COVERED = 0
    # Any aggregate, also a count of the clients.
    AGGREGATE = 1
    # An aggregate went back to the clients. One client then moves all terms of the next sum,
    # which that sum's noise is too small to hide.
    FEEDBACK = 2


def exposed(
    steps: Sequence[Step], releases: Sequence[Release], outputs: Sequence[Slot]
) -> list[bool]:
    """For each output, whether it depends on a client in any way that no release covers."""
    released = {slot for release in releases for slot in release.values}
    sources: dict[Slot, _Source] = {}
    for step in steps:
        worst = max((sources.get(slot, _Source.COVERED) for slot in step.inputs), default=0)
        if worst and (isinstance(step, Reduce) or step.at_clients):
            worst = _Source.FEEDBACK
        for slot in step.outputs:
            is_aggregate = isinstance(step, Reduce) and not slot.per_client
            source = _Source(max(worst, is_aggregate))
            if source is _Source.FEEDBACK or slot not in released:
                sources[slot] = source
    is_steered = any(sources.get(slot) for release in releases for slot in release.settings)
    return [is_steered or slot.per_client or bool(sources.get(slot)) for slot in outputs]
