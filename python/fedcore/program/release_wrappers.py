"""Managers that decide what other managers receive, and when."""

import asyncio
import datetime
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedcore import structure
from fedcore.program import checks, values
from fedcore.program.release import Key, ReleasableStructure, ReleaseManager, ResumingManager

_DROPPED = object()


class NotFilterableError(Exception):
    """A filter keeps only part of a container whose fields are fixed."""


class _Wrapper(ResumingManager[ReleasableStructure, Key]):
    def __init__(self, managers: Mapping[str, ReleaseManager[Any, Any]]) -> None:
        for name, manager in managers.items():
            check_manager(name, manager)
        self._managers = list(managers.values())
        self._count = 0

    async def release(self, value: ReleasableStructure, key: Key) -> None:
        """Passes `value` on, if it is due."""
        self._count += 1
        if self._is_due():
            await release_to_all(self._managers, value, key)

    def _is_due(self) -> bool:
        return self._passed(self._count) > self._passed(self._count - 1)

    def _passed(self, releases: int) -> int:
        """How many of the first `releases` values are passed on."""
        return releases

    def _resume(self, releases: int) -> None:
        self._count = releases
        resume(self._managers, self._passed(releases))


class FilteringReleaseManager(_Wrapper[ReleasableStructure, Key]):
    """Passes on the leaves whose path, a tuple of names and positions, `filter_fn` accepts.

    Containers that are left empty are dropped, and nothing is released if nothing is left.
    """

    def __init__(
        self,
        release_manager: ReleaseManager[ReleasableStructure, Key],
        filter_fn: Callable[[tuple[str | int, ...]], bool],
    ) -> None:
        super().__init__({"release_manager": release_manager})
        if not callable(filter_fn):
            raise TypeError(f"Expected `filter_fn` to be callable, found {filter_fn!r}.")
        self._filter_fn = filter_fn

    async def release(self, value: ReleasableStructure, key: Key) -> None:
        """Passes on what the filter leaves of `value`.

        Raises:
            NotFilterableError: If that is only part of a namedtuple.
        """
        kept = self._filtered(value, ())
        if kept is not _DROPPED:
            await super().release(kept, key)

    def _filtered(self, value: Any, path: values.Path) -> Any:
        items = values.children(value, path)
        # As in TFF, attrs and dataclass instances are kept or dropped whole.
        if items is None or not isinstance(value, Mapping | list | tuple | structure.Struct):
            return value if self._filter_fn(path) else _DROPPED
        items = [(key, self._filtered(child, (*path, key))) for key, child in items]
        kept = [item for item in items if item[1] is not _DROPPED]
        if not kept:
            return _DROPPED
        if len(kept) < len(items) and isinstance(value, tuple) and hasattr(value, "_fields"):
            dropped = [key for key, child in items if child is _DROPPED]
            raise NotFilterableError(
                f"`value`, {values.path_text(path)}: expected `filter_fn` to keep all or none of "
                f"the namedtuple {type(value).__name__}, found that it drops {dropped}."
            )
        return values.rebuild(value, kept)


class GroupingReleaseManager(_Wrapper[ReleasableStructure, Key]):
    """Passes each value to all of `release_managers`."""

    def __init__(
        self, release_managers: Sequence[ReleaseManager[ReleasableStructure, Key]]
    ) -> None:
        if not isinstance(release_managers, Sequence):
            found = type(release_managers).__name__
            raise TypeError(f"Expected `release_managers` to be a sequence, found {found}.")
        if not release_managers:
            raise ValueError("Expected `release_managers` to hold a manager, found none.")
        super().__init__({f"release_managers[{i}]": m for i, m in enumerate(release_managers)})


class PeriodicReleaseManager(_Wrapper[ReleasableStructure, Key]):
    """Passes on every `periodicity`th value or, given a timedelta, one each time it has gone by."""

    def __init__(
        self,
        release_manager: ReleaseManager[ReleasableStructure, Key],
        periodicity: int | datetime.timedelta,
    ) -> None:
        super().__init__({"release_manager": release_manager})
        self._every = 1
        self._seconds: float | None = None
        self._last = time.monotonic()
        if isinstance(periodicity, datetime.timedelta):
            self._seconds = periodicity.total_seconds()
            if self._seconds < 1:
                raise ValueError(
                    f"Expected `periodicity` to be at least a second, found {self._seconds} s."
                )
        else:
            self._every = checks.integer("periodicity", periodicity, minimum=1)

    def _is_due(self) -> bool:
        if self._seconds is None:
            return super()._is_due()
        now = time.monotonic()
        if now - self._last < self._seconds:
            return False
        self._last = now
        return True

    def _passed(self, releases: int) -> int:
        return releases // self._every


class DelayedReleaseManager(_Wrapper[ReleasableStructure, Key]):
    """Passes on the `delay`th value and all that come after it."""

    def __init__(
        self, release_manager: ReleaseManager[ReleasableStructure, Key], delay: int
    ) -> None:
        super().__init__({"release_manager": release_manager})
        self._delay = checks.integer("delay", delay, minimum=1)

    def _passed(self, releases: int) -> int:
        return max(releases - self._delay + 1, 0)


def check_manager(name: str, manager: object) -> None:
    if not callable(getattr(manager, "release", None)):
        raise TypeError(f"Expected `{name}` to be a ReleaseManager, found {manager!r}.")


async def release_to_all(
    managers: Iterable[ReleaseManager[Any, Any]], value: Any, key: Any
) -> None:
    """Releases concurrently. If one manager fails, the others finish before that is raised."""
    releases = [manager.release(value, key=key) for manager in managers]
    for result in await asyncio.gather(*releases, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


def resume(managers: Iterable[object], releases: int) -> None:
    """Puts the managers where `releases` values would have, had no filter dropped one whole."""
    for manager in managers:
        if isinstance(manager, ResumingManager):
            manager._resume(releases)


def counts(managers: Iterable[object]) -> list[list[Any]]:
    """Each wrapper's class and how many values it has had, as JSON data."""
    return [[type(wrapper).__name__, wrapper._count] for wrapper in _wrappers(managers)]


def restore_counts(managers: Iterable[object], saved: Any) -> None:
    """Reverses `counts`, unless the wrappers are now of other classes."""
    try:
        names = [name for name, _ in saved]
        numbers = [checks.integer("count", count, minimum=0) for _, count in saved]
    except (TypeError, ValueError) as error:
        raise ValueError(f"The checkpoint's counts of releases are damaged: {saved!r}.") from error
    wrappers = list(_wrappers(managers))
    if [type(wrapper).__name__ for wrapper in wrappers] == names:
        for wrapper, count in zip(wrappers, numbers, strict=True):
            wrapper._count = count


def _wrappers(managers: Iterable[object]) -> Iterator[_Wrapper[Any, Any]]:
    for manager in managers:
        if isinstance(manager, _Wrapper):
            yield manager
            yield from _wrappers(manager._managers)
