"""The interface of whatever receives a program's metrics, and the managers that need no file."""

import abc
import collections
import logging
from collections.abc import Hashable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

from fedcore.program import references, values
from fedcore.program.release.earlier_runs import RunAware
from fedcore.program.values import JsonData

ReleasableValue: TypeAlias = references.MaterializableValue | None
ReleasableStructure = TypeVar("ReleasableStructure")
Key = TypeVar("Key")

_LOGGER = logging.getLogger("fedcore.program")


class ReleaseManager(abc.ABC, Generic[ReleasableStructure, Key]):
    """Receives the values that a program gives out, such as each round's metrics."""

    @abc.abstractmethod
    async def release(self, value: ReleasableStructure, key: Key) -> None:
        """Takes the nest `value` under `key`. A resumed run may give the last keys again.

        In a `FederatedContext` it holds references, which `materialize_value` reads.
        """


class ResumableReleaseManager(ReleaseManager[ReleasableStructure, Key]):
    """A manager whose own progress the training loop saves, and puts back when a run resumes.

    The loop saves the JSON data of its `get_progress()` with each checkpoint, and calls
    `resume(releases, progress)` before a run's first release. That needs a `ResumableStateManager`,
    which `FileProgramStateManager` is. Yours becomes one by storing what `set_notes(notes)` gives
    it with each state, and giving it back from `get_notes()` after a load. With any other state
    manager, `progress` is None. A plain `ReleaseManager` gets the keys since the last checkpoint
    again.
    """

    def get_progress(self) -> JsonData:
        """What `resume` needs to carry on from here. It is saved with each checkpoint."""
        return None

    @abc.abstractmethod
    def resume(self, releases: int, progress: JsonData) -> None:
        """Called once before a run's first release, if the run has a state manager.

        Args:
            releases: How many values the run had released when its checkpoint was saved.
            progress: What `get_progress` gave then. It is None for a new run, where the managers
                have changed, and unless the state manager is a `ResumableStateManager`.
        """


class MemoryReleaseManager(ReleaseManager[Any, Hashable], RunAware):
    """Keeps the latest value of each key in memory."""

    def __init__(self) -> None:
        self._values: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    async def release(self, value: Any, key: Hashable) -> None:
        """Keeps `value`, in containers of its own, under `key`."""
        if not isinstance(key, Hashable):
            raise TypeError(f"key: expected a hashable value, found {type(key).__name__}.")
        async with references.in_turn(self, value) as known:
            if key in self._own_keys[:1] and isinstance(old := self._values.get(key), Mapping):
                known = collections.OrderedDict({**old, **known})
            self._values[key] = values.copy_containers(known)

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
        async with references.in_turn(self, value) as known:
            _LOGGER.info("Released%s: %s", "" if key is None else f" under key {key}", known)
