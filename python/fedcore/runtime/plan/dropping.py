"""Follows, during lowering, which clients each aggregation must leave out.

A flag is a slot with an int32 for each client, which is 1 for one that `federated_without` drops.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fedcore.runtime.plan.steps import Slot, unique


class Dropped:
    def __init__(self) -> None:
        self._flags: dict[Slot, tuple[Slot, ...]] = {}
        # The flags under which a slot is known to be zero, so that a sum need not look at them.
        self._zero_under: dict[Slot, set[Slot]] = {}
        # Those of the arguments of the federated computations that are being lowered.
        self._in_scope: tuple[Slot, ...] = ()

    def mark(self, slots: Sequence[Slot], flag: Slot) -> None:
        for slot in slots:
            self._flags[slot] = unique((*self._flags.get(slot, ()), flag))
            self._zero_under.setdefault(slot, set()).add(flag)

    def follow(self, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> None:
        """For a map at the clients."""
        if flags := self._of(inputs):
            self._flags.update(dict.fromkeys(outputs, flags))

    def keep_zeros(self, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> None:
        flags = {flag for flag in self._of(inputs) if self.are_zero(inputs, [flag])}
        for slot in outputs:
            self._zero_under[slot] = set(flags)

    @contextlib.contextmanager
    def within(self, argument: Sequence[Any]) -> Iterator[None]:
        outer, self._in_scope = self._in_scope, self.left_out_of(argument)
        yield
        self._in_scope = outer

    def left_out_of(self, members: Sequence[Any]) -> tuple[Slot, ...]:
        """The flags that hold for an aggregation of `members`."""
        return unique((*self._in_scope, *self._of(members)))

    def are_zero(self, slots: Sequence[Slot], flags: Iterable[Slot]) -> bool:
        wanted = set(flags)
        return all(wanted <= self._zero_under.get(slot, set()) for slot in slots)

    def _of(self, slots: Sequence[Any]) -> tuple[Slot, ...]:
        return unique(flag for slot in slots for flag in self._flags.get(slot, ()))
