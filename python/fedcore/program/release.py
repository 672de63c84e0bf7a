"""The interface of whatever receives a program's metrics, and the managers that need no file."""

import abc
import collections
import logging
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from fedcore.program import values

ReleasableStructure = TypeVar("ReleasableStructure")
Key = TypeVar("Key")

_LOGGER = logging.getLogger("fedcore.program")


class ReleaseManager(abc.ABC, Generic[ReleasableStructure, Key]):
    """Receives the values that a program gives out, such as each round's metrics."""

    @abc.abstractmethod
    async def release(self, value: ReleasableStructure, key: Key) -> None:
        """Takes the nest `value` under `key`. A resumed run may give the last keys again."""


class ResumingManager(ReleaseManager[ReleasableStructure, Key]):
    """A manager that the training loop tells where a run starts."""

    @abc.abstractmethod
    def _resume(self, releases: int) -> None:
        """The run goes on from the point where this manager had been given so many values."""


class MemoryReleaseManager(ReleaseManager[Any, Hashable]):
    """Keeps the latest value of each key in memory."""

    def __init__(self) -> None:
        self._values: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    async def release(self, value: Any, key: Hashable) -> None:
        """Keeps `value`, in containers of its own, under `key`."""
        if not isinstance(key, Hashable):
            raise TypeError(f"Expected `key` to be hashable, found {type(key).__name__}.")
        self._values[key] = values.copy_containers(value)

    def remove_all(self) -> None:
        """Forgets every value."""
        self._values.clear()

    def values(self) -> collections.OrderedDict[Hashable, Any]:
        """Returns the values by key, in the order of their first release."""
        return self._values.copy()


class LoggingReleaseManager(ReleaseManager[ReleasableStructure, Key]):
    """Logs each value at the level INFO, to the logger `fedcore.program`."""

    async def release(self, value: ReleasableStructure, key: Key | None) -> None:
        """Logs `value`, with `key` if there is one."""
        _LOGGER.info("Released%s: %s", "" if key is None else f" under key {key}", value)
