"""What a finished call tells whoever keeps the account of a run's privacy."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedcore.privacy.observing import Noise, Place, Step
from fedcore.runtime import repeats
from fedcore.runtime.plan.lowering import flat_types
from fedcore.runtime.plan.plans import Plan
from fedcore.runtime.plan.steps import Slot
from fedcore.runtime.values.arguments import Arguments
from fedcore.runtime.values.columns import host_array
from fedcore.types import FederatedType, FunctionType, StructType, Type, nests
from fedcore.types.nests import Where


@dataclasses.dataclass(frozen=True)
class Call:
    kind: FunctionType
    argument: object
    result: object
    _plan: Plan
    _arguments: Arguments
    _values: Mapping[Slot, Any]

    @functools.cached_property
    def noises(self) -> list[Noise]:
        """The noise that it added, in the order of the program."""
        found = []
        for release in self._plan.releases:
            read = {slot: host_array(self._values[slot]) for slot in release.settings}
            place = None if release.key is None else Place.of("noise", *read[release.key].tolist())
            stream = [read[slot] for slot in release.stream]
            step = Step.of(release.mechanism, stream) if stream else None
            found.append(Noise(float(read[release.multiplier]), release.mechanism, place, step))
        return found

    @functools.cached_property
    def client_ids(self) -> list[int | str] | None:
        """None unless each client would be known again in another call."""
        if self._arguments.clients == 0:
            return []
        return repeats.client_ids(self._plan, self._arguments)

    @property
    def exposes_clients(self) -> bool:
        return any(self._plan.exposed)

    @property
    def clients(self) -> int:
        """How many it had, without the repeats that it left out."""
        return self._arguments.clients or 0

    def ran_on(self, cohort: Sequence[object]) -> bool:
        """Whether its clients were these, and no others."""
        wanted = set(repeats.identities(cohort))
        if self.clients != len(wanted):
            return False
        rosters = repeats.rosters_of(self._plan, self._arguments)
        return not wanted or any(set(roster) == wanted for roster in rosters)

    def shared_inputs(self) -> Iterator[object]:
        """The tensors of the argument, but for those that each client has of its own."""
        if self.kind.parameter is not None:
            parts = _parts(self.argument, self.kind.parameter)
            yield from (part for part, kind in parts if not isinstance(kind, FederatedType))

    def covered_results(self) -> Iterator[object]:
        """The tensors of the result that hold nothing of a client but noisy sums."""
        exposed = iter(self._plan.exposed)
        for part, kind in _parts(self.result, self.kind.result):
            if not sum(next(exposed) for _ in flat_types(kind)):
                yield part


def _parts(value: object, kind: Type) -> Iterator[tuple[object, Type]]:
    """The leaves of a value. What differs between clients is one, and so is a ragged tensor."""
    if isinstance(kind, FederatedType) and (kind.all_equal or kind.placement.is_server()):
        yield from _parts(value, kind.member)
    elif isinstance(kind, StructType) and not hasattr(value, "dtype"):
        for field, child in zip(nests.split(value, kind, Where("value")), kind, strict=True):
            yield from _parts(field, child)
    else:
        yield value, kind
