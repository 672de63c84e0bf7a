"""Keeps what an earlier run released from being lost to a later one."""

import itertools
import logging
import shutil
from pathlib import Path

from fedcore.program import durable

_LOGGER = logging.getLogger("fedcore.program")


class RunAware:
    """A manager that is told where a run starts, and so can tell that run's values from others.

    Used without a training loop, it takes none of what it finds for its own.
    """

    _is_new_run = False
    # The key of the checkpoint's round, to whose values a release adds, and those that the run may
    # have released after it.
    _own_keys = range(0)

    def _start_run(self, saved: int | None, rounds_per_save: int) -> None:
        self._is_new_run = saved is None
        # A run that saved only its first state may have stopped before it put other values aside.
        later = rounds_per_save if saved else 0
        self._own_keys = range(0) if saved is None else range(saved, saved + later + 1)


def unused(stem: Path) -> Path:
    """`stem` with the first of the endings `-1`, `-2` and so on that nothing has."""
    paths = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def beside(path: Path) -> Path:
    return unused(path.with_name(f"{path.name}.earlier"))


def copy(path: Path, target: Path) -> None:
    durable.make_folder(target.parent)
    with open(path, "rb") as old, durable.replacing(target, owner=target.name) as new:
        shutil.copyfileobj(old, new)
    _log(path, target)


def move(path: Path, target: Path) -> None:
    durable.make_folder(target.parent)
    path.rename(target)
    _log(path, target)


def _log(path: Path, target: Path) -> None:
    _LOGGER.warning("%s holds an earlier run's values, which are kept in %s.", path, target)
