"""Managers that decide what other managers receive, and when."""

import asyncio
import datetime
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedcore import checks, structure
from fedcore.program import values
from fedcore.program.release.earlier_runs import RunAware
from fedcore.program.release.managers import (
    Key,
    ReleasableStructure,
    ReleaseManager,
    ResumableReleaseManager,
)
from fedcore.program.values import JsonData

_DROPPED = object()


class NotFilterableError(Exception):
    """A filter keeps only part of a container whose fields are fixed."""


class _Wrapper(ResumableReleaseManager[ReleasableStructure, Key]):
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

    def get_progress(self) -> JsonData:
        """How many values this has had, and the progress of the managers behind it."""
        return {"count": self._count, "managers": progress_of(self._managers)}

    def resume(self, releases: int, progress: JsonData) -> None:
        """Carries on from `progress`. Without it, takes all `releases` to have come this far."""
        match progress:
            case None:
                self._count, behind = releases, None
            case {"count": int(count), "managers": behind} if count >= 0:
                self._count = count
            case _:
                raise _damaged(progress)
        resume_all(self._managers, self._passed(self._count), behind)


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
        checks.function(filter_fn, "filter_fn")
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
            raise TypeError(f"release_managers: expected a sequence, found {found}.")
        if not release_managers:
            raise ValueError("release_managers: expected a manager, found none.")
        super().__init__({f"release_managers[{i}]": m for i, m in enumerate(release_managers)})


class PeriodicReleaseManager(_Wrapper[ReleasableStructure, Key]):
    """Passes on every `periodicity`th value or, given a timedelta, one each time it has gone by.

    The periodic and delayed wrappers count values, not keys, and the loop restores their counts
    when it resumes. With a state manager that keeps no notes it works them out from the round's
    number, which is off for a wrapper behind a filter that drops whole rounds.
    """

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
                    f"periodicity: expected at least a second, found {self._seconds} s."
                )
        else:
            try:
                self._every = checks.integer(periodicity, "periodicity", minimum=1)
            except TypeError:
                expected, found = "an integer or a timedelta", checks.brief(periodicity)
                message = checks.message("periodicity", expected, found)
                raise checks.TypeAndRuntimeError(message) from None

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
        self._delay = checks.integer(delay, "delay", minimum=1)

    def _passed(self, releases: int) -> int:
        return max(releases - self._delay + 1, 0)


def check_manager(name: str, manager: object) -> None:
    if not callable(getattr(manager, "release", None)):
        raise TypeError(f"{name}: expected a ReleaseManager, found {manager!r}.")


async def release_to_all(
    managers: Iterable[ReleaseManager[Any, Any]], value: Any, key: Any
) -> None:
    """Releases concurrently. If one manager fails, the others finish before that is raised."""
    releases = [manager.release(value, key=key) for manager in managers]
    for result in await asyncio.gather(*releases, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


def progress_of(managers: Iterable[object]) -> JsonData:
    return [[type(manager).__name__, manager.get_progress()] for manager in _resumable(managers)]


def resume_all(managers: Iterable[object], releases: int, saved: JsonData) -> None:
    """Reverses `progress_of`, unless the managers are now of other classes."""
    resumable = _resumable(managers)
    for manager, progress in zip(resumable, _matched(resumable, saved), strict=True):
        manager.resume(releases, progress)


def start_run(managers: Iterable[object], saved: int | None, rounds_per_save: int = 1) -> None:
    """Tells the managers the round after which a run goes on, or None if it is a new one."""
    for manager in managers:
        if isinstance(manager, _Wrapper):
            start_run(manager._managers, saved, rounds_per_save)
        elif isinstance(manager, RunAware):
            manager._start_run(saved, rounds_per_save)


def restore_counts(managers: Iterable[object], saved: JsonData) -> None:
    """Reads the first release's checkpoints, which hold a flat list of all wrappers' counts."""
    wrappers = list(_wrappers(managers))
    for wrapper, count in zip(wrappers, _matched(wrappers, saved), strict=True):
        if isinstance(count, int) and count >= 0:
            wrapper._count = count
        elif count is not None:
            raise _damaged(saved)


def _matched(managers: Sequence[object], saved: JsonData) -> list[JsonData]:
    pairs: list[tuple[str, JsonData]] = []
    for item in saved if isinstance(saved, list) else filter(None, [saved]):
        match item:
            case [str(name), progress]:
                pairs.append((name, progress))
            case _:
                raise _damaged(saved)
    if [name for name, _ in pairs] != [type(manager).__name__ for manager in managers]:
        return [None] * len(managers)
    return [progress for _, progress in pairs]


def _damaged(saved: JsonData) -> ValueError:
    return ValueError(f"The checkpoint's counts of releases are damaged: {checks.brief(saved)}.")


def _resumable(managers: Iterable[object]) -> list[ResumableReleaseManager[Any, Any]]:
    return [manager for manager in managers if isinstance(manager, ResumableReleaseManager)]


def _wrappers(managers: Iterable[object]) -> Iterator[_Wrapper[Any, Any]]:
    for manager in managers:
        if isinstance(manager, _Wrapper):
            yield manager
            yield from _wrappers(manager._managers)
