"""Plans calls in which many clients go through their sequences together.

In each turn of a call, some of its clients take their next elements, which have one shape. So no
padding or mask is needed, and each client gets what it would get alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from fedcore import _core
from fedcore.runtime.sequences.elements import Elements
from fedcore.runtime.sequences.tensors import Tensors, check_size, spans
from fedcore.types import TensorType
from fedcore.types.arrays import Array

# The tensors of one call, of which few live at once, so that they stay in the cache.
CALL_BYTES = 32 << 20
# Alike clients that fill this share of a call have it to themselves, and then all take each turn.
_OWN_CALL = 1 / 4


@dataclasses.dataclass(frozen=True)
class Call:
    clients: Array
    # In turn `i`, `clients[members[edges[i]:edges[i + 1]]]` take those of the elements.
    elements: Array
    members: Array
    edges: Array

    @property
    def turns(self) -> int:
        return len(self.edges) - 1


class Turns:
    """A chunk's elements, with its clients in groups whose sequences have the same shapes."""

    def __init__(self, found: Elements) -> None:
        found = found.settled()
        self._tensors = found.tensors
        self._runs = np.ascontiguousarray(found.firsts), np.ascontiguousarray(found.counts), None
        self._shapes = _numbered_shapes(found.tensors)
        self._clients, self._ends = _core.group_by_shapes(self._runs, self._shapes)
        # The last client of each group speaks for it.
        examples = self._clients[self._ends - 1]
        counts = found.counts[examples]
        sample = [item.at(spans(found.firsts[examples], counts)) for item in found.tensors]
        before = np.append(0, np.cumsum(sum(item.lengths * item.row_bytes for item in sample)))
        self._data_bytes = np.diff(before[counts.cumsum()], prepend=0)
        check_size(self._data_bytes.max())
        # The largest size that a function may find an element's unknown sizes to have.
        self.most_rows = max(int(item.leading_sizes().max(initial=1)) for item in sample)

    def calls(self, work_bytes: int, mixes_groups: bool) -> list[Call]:
        """`work_bytes` is what the function's tensors take for one client."""
        return list(map(self._call, self._parts(work_bytes, mixes_groups)))

    def _parts(self, work_bytes: int, mixes_groups: bool) -> Iterator[Array]:
        mixed: list[Array] = []
        start = mixed_bytes = 0
        for stop, data_bytes in zip(self._ends.tolist(), self._data_bytes.tolist(), strict=True):
            group, start = self._clients[start:stop], stop
            size = len(group) * (work_bytes + data_bytes)
            if not mixes_groups or size >= _OWN_CALL * CALL_BYTES:
                most = -(-len(group) // (size // CALL_BYTES + 1))
                yield from (group[first : first + most] for first in range(0, len(group), most))
                continue
            if mixed_bytes + size > CALL_BYTES:
                yield np.concatenate(mixed)
                mixed, mixed_bytes = [], 0
            mixed.append(group)
            mixed_bytes += size
        if mixed:
            yield np.concatenate(mixed)

    def _call(self, clients: Array) -> Call:
        return Call(clients, *_core.plan_turns(self._runs, self._shapes, clients))

    def parts(self, call: Call, kinds: Sequence[TensorType]) -> list[Array]:
        """As those of `layouts.pack`, where an item is all the tensors of one turn."""
        pairs = zip(self._tensors, kinds, strict=True)
        return [x for item, kind in pairs for x in item.at(call.elements).parts(kind, call.edges)]


def of_everyone(settled: Elements) -> Call:
    """One call for all the clients, in their order."""
    runs = np.ascontiguousarray(settled.firsts), np.ascontiguousarray(settled.counts), None
    clients = np.arange(len(settled.counts))
    return Call(clients, *_core.plan_turns(runs, _numbered_shapes(settled.tensors), clients))


def _numbered_shapes(found: Sequence[Tensors]) -> Array:
    """Equal for elements of the same shapes, and larger for larger batches."""
    varying = {(id(x.starts), id(x.heads)): x for x in found if x.starts is not None}
    columns = [column for item in varying.values() for column in item.leading_sizes().T]
    numbers = columns[0] if columns else np.zeros(len(found[0]), np.int64)
    for column in columns[1:]:
        if numbers.max(initial=0) >= 2**31:
            numbers = np.unique(numbers, return_inverse=True)[1]
        numbers = numbers * (column.max(initial=0) + 1) + column
    return np.ascontiguousarray(numbers)
