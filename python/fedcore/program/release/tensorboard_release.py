"""Metrics for TensorBoard."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedcore import _extras, checks
from fedcore.program import durable, references, values
from fedcore.program.release import earlier_runs
from fedcore.program.release.managers import ResumableReleaseManager


class TensorBoardReleaseManager(ResumableReleaseManager[Any, int], earlier_runs.RunAware):
    """Writes numbers as scalars and arrays as histograms, tagged like `train/loss`.

    Other leaves are left out. The first value of a tag replaces what earlier managers wrote to
    `summary_dir` for that tag from the same step on, so a resumed run doubles nothing, also in a
    TensorBoard that is already running. Another run's values are never lost: their files are kept
    whole in a folder such as `earlier-1`, which TensorBoard shows as a run of its own.

    Scalars are float32, a histogram has an array's finite values, and a key must fit `int64`. A cut
    or damaged record stays in its event file, and each run writes to a new one.

    Raises:
        ImportError: If the `tensorboard` extra is not installed.
    """

    def __init__(self, summary_dir: str | os.PathLike[str]) -> None:
        self._folder = checks.local_path(summary_dir, "summary_dir")
        _event_files()
        durable.make_folder(self._folder)
        self._file: Path | None = None
        # By file, the last step of each tag that this run has not yet written.
        self._earlier: dict[Path, dict[str, int]] = {}
        # Where each file of another run is kept.
        self._kept: dict[Path, Path] = {}

    async def release(self, value: Any, key: int) -> None:
        """Writes `value` at the step `key`, and returns once it is on the disk."""
        step = checks.integer(key, "key")
        if not -(2**63) <= step < 2**63:
            raise ValueError(f"key: expected an int64, as TensorBoard's steps are, found {step}.")
        async with references.in_turn(self, value) as known:
            self._write(known, step)

    def _write(self, value: Any, step: int) -> None:
        leaves = {tag: np.asarray(leaf) for tag, leaf in values.named_leaves(value).items()}
        arrays = {
            tag: array.astype(np.float64)
            for tag, array in leaves.items()
            if np.can_cast(array.dtype, np.float64, "same_kind")
        }
        event_files = _event_files()
        if self._file is None or not self._file.exists():
            self._earlier, self._kept = event_files.index(self._folder), {}
            self._file = event_files.create(self._folder)
        repeated = {
            path: tags
            for path, steps in self._earlier.items()
            if (tags := {tag for tag in arrays if steps.get(tag, step - 1) >= step})
        }
        # First, so that neither a refused value nor a kill removes what a reader is not told of.
        records = event_files.encode(arrays, step, set().union(*repeated.values()))
        durable.write_from(self._file, self._file.stat().st_size, records)
        for path, steps in self._earlier.items():
            if self._is_new_run and not steps.keys().isdisjoint(arrays):
                self._keep(path, earlier_runs.move)
            elif path in repeated and path.exists():
                if any(steps[tag] not in self._own_keys for tag in repeated[path]):
                    self._keep(path, earlier_runs.copy)
                event_files.remove_from_step(path, repeated[path], step)
            for tag in arrays:
                steps.pop(tag, None)

    def _keep(self, path: Path, put: Callable[[Path, Path], None]) -> None:
        if path not in self._kept and path.exists():
            folder = next(iter(self._kept.values()), earlier_runs.unused(self._folder / "earlier"))
            put(path, folder / path.name)
            self._kept[path] = folder

    def _start_run(self, saved: int | None, rounds_per_save: int) -> None:
        super()._start_run(saved, rounds_per_save)
        self._file = None

    def resume(self, releases: int, progress: values.JsonData) -> None:
        """Starts a new file at the next release, which replaces the steps from there on."""
        self._file = None


def _event_files() -> Any:
    _extras.load("tensorboard", "tensorboard", "TensorBoardReleaseManager")
    import fedcore.program.release.event_files as event_files

    return event_files
