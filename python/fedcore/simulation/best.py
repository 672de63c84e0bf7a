"""Keeps the state of a run's best round."""

import contextlib
import math
import os
from typing import Any

from fedcore import checks
from fedcore.program import FileProgramStateManager
from fedcore.program.checkpoints import checkpoint_file
from fedcore.program.release import earlier_runs
from fedcore.simulation import event_loops, round_metrics
from fedcore.simulation.round_metrics import Mode, NotThisRoundError, RoundMetrics

_PREFIX = "best_state_"


class KeepBest:
    """For `keep_best`: saves the state of the best round so far, as `best_state_{round}.npz`.

    Such a round is also saved as a checkpoint. A resumed run must beat what is there, and a new run
    moves that to the subfolder `earlier-1`.

    Args:
        root_dir: The folder, which may be that of the run's other checkpoints.
        metric: Its flat name, such as `evaluation/loss`. Rounds without it do not count.
        mode: "min" if less is better, and "max" if more is.
    """

    def __init__(self, root_dir: str | os.PathLike[str], metric: str, mode: Mode) -> None:
        round_metrics.check_goal(metric, mode)
        self._root, self._metric, self._mode = checks.local_path(root_dir, "root_dir"), metric, mode
        self._manager = FileProgramStateManager[Any](root_dir, _PREFIX, 1, keep_first=False)
        self._best = -math.inf

    def load(self, structure: Any) -> tuple[Any, int]:
        """Returns the best state and its round. `structure` is any state of the process.

        Raises:
            FileNotFoundError: If no round has had a value of the metric.
        """
        with event_loops.private_loop() as wait:
            state, round_number = wait(self._manager.load_latest(structure))
        if state is None:
            raise FileNotFoundError(f"{self._root} holds no state with a best {self._metric}.")
        return state, round_number

    async def _start_run(self, is_resumed: bool) -> None:
        self._best = -math.inf
        if not (versions := await self._manager.get_versions()):
            return
        if is_resumed:
            manifest = checkpoint_file.manifest_of(self._root / f"{_PREFIX}{versions[-1]}.npz")
            self._best = self._score_in(manifest["notes"])
            if self._best > -math.inf:
                return
        aside = earlier_runs.unused(self._root / "earlier")
        for path in list(self._root.glob(f"{_PREFIX}*")):
            earlier_runs.move(path, aside / path.name)

    def _note_if_best(self, metrics: RoundMetrics, is_complete: bool) -> dict[str, str] | None:
        """A round that is only evaluated after a resume is not complete."""
        with contextlib.suppress(NotThisRoundError if is_complete else KeyError):
            if (score := round_metrics.score(metrics, self._metric, self._mode)) > self._best:
                return {"metric": self._metric, "mode": self._mode, "score": repr(score)}
        return None

    def _score_in(self, note: Any) -> float:
        is_ours = note and (note["metric"], note["mode"]) == (self._metric, self._mode)
        return float(note["score"]) if is_ours else -math.inf

    async def _save(self, state: Any, round_number: int, note: Any) -> None:
        if not (score := self._score_in(note)) > self._best:
            return
        # After a damaged checkpoint, rounds are run again and may turn out otherwise.
        if max(await self._manager.get_versions() or [-1]) >= round_number:
            await self._manager.remove_all()
        self._manager.set_notes(note)
        await self._manager.save(state, round_number)
        self._best = score
