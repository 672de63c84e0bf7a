"""What the driver has put into Ray's object store, for as long as the user's objects live."""

import collections
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import ray

from fedcore.backends.ray import parcels
from fedcore.backends.ray.parcels import Parcel

_abandoned: list[Any] = []


class Connection:
    """One `ray.init`. Most of Ray's functions would start Ray if they were called after its end."""

    def __init__(self) -> None:
        if not ray.is_initialized():
            raise RuntimeError(
                "Ray is not running in this process, and fedcore never starts it. "
                "Call ray.init(...) first."
            )
        self._runtime = ray.get_runtime_context()
        self._identity = self._current_identity()

    def _current_identity(self) -> tuple[str, str]:
        return self._runtime.get_node_id(), self._runtime.get_job_id()

    @property
    def is_open(self) -> bool:
        return ray.is_initialized() and self._current_identity() == self._identity

    def let_go(self, *handles: Any) -> None:
        """To be given references and actors that are about to be dropped."""
        if not self.is_open:
            # A new cluster uses the same ids again, so freeing these could free its objects.
            _abandoned.extend(handles)


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    key: int
    reference: Any
    size: int
    has_state: bool


class Store:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._keys = itertools.count()
        self._entries: dict[tuple[int, Hashable], tuple[Stored, Any, weakref.ref[Any]]] = {}
        self.bytes_put = 0
        # The keys that workers should forget.
        self.released: collections.deque[int] = collections.deque()

    def put(self, parcel: Parcel) -> Stored:
        self.bytes_put += parcel.size
        return Stored(next(self._keys), ray.put(parcel), parcel.size, parcel.has_state)

    def find(self, owner: Any, tag: Hashable = None) -> tuple[Stored, Any] | None:
        """What `keep` was given for `owner` and `tag`."""
        entry = self._entries.get((id(owner), tag))
        return entry and entry[:2]

    def keep(
        self, owner: Any, stored: Stored, note: Any = None, tag: Hashable = None
    ) -> tuple[Stored, Any]:
        """Holds `stored` until `owner` is collected. `note` must not refer to `owner`."""
        name = (id(owner), tag)
        self._release(name)
        watcher = weakref.ref(owner, functools.partial(self._release, name))
        self._entries[name] = (stored, note, watcher)
        return stored, note

    def _release(self, name: tuple[int, Hashable], _: Any = None) -> None:
        if entry := self._entries.pop(name, None):
            self.released.append(entry[0].key)
            self._connection.let_go(entry[0])

    def broadcast(self, tensors: Sequence[Any]) -> list[tuple[Stored, int]]:
        """The stored list that holds each tensor, and its position there. None is put twice."""
        new = list({id(t): t for t in tensors if not self.find(t, "broadcast")}.values())
        if new:
            stored = self.put(parcels.wrap(new, in_place=True))
            for position, tensor in enumerate(new):
                self.keep(tensor, stored, position, "broadcast")
        return [self._entries[id(tensor), "broadcast"][:2] for tensor in tensors]

    def clear(self) -> None:
        for name in list(self._entries):
            self._release(name)
