"""Evaluations that run beside training, and carry on after a restart."""

import asyncio
import contextlib
import datetime
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.arrays.typing import Metrics, Weights
from fedcore.learning.programs import noted_metrics
from fedcore.learning.programs import state as checkpoints
from fedcore.learning.programs.rewrapping import extract_and_rewrap_metrics
from fedcore.learning.templates.processes import LearningProcess
from fedcore.program import (
    FederatedDataSource,
    FileProgramStateManager,
    ReleaseManager,
    materialize_value,
)
from fedcore.program.release import wrappers
from fedcore.types import TensorType

_Metrics: TypeAlias = ReleaseManager[Any, int] | None
_States: TypeAlias = FileProgramStateManager[Any]

# The training rounds whose evaluations are unfinished, and the times at which those started.
_UNFINISHED = (TensorType(np.int32, [None]), TensorType(np.int64, [None]))


class EvaluationManager:
    """Evaluates the weights of training rounds, each in an asyncio task of its own.

    An evaluation runs one round, and then more until `duration` has passed since its start. Its
    name is like `evaluation_of_train_round_00010`.

    The default `duration` is a day, and `train_model` waits for it.

    Args:
        data_source: Where cohorts come from. Each evaluation has an iterator of its own.
        aggregated_metrics_manager: Gets each evaluation's totals, as `model_metrics`, under the
            number of the training round, in rising order.
        create_state_manager_fn: From a name to a manager with a folder of its own. It is called
            for each evaluation, and with `eval_manager` for the list of the unfinished ones.
        create_process_fn: From an evaluation's name to a process such as `build_fed_eval` gives,
            and None or a manager for the metrics of each of its rounds. Their keys count up from
            the number of the training round.
        cohort_size: The number of clients in each round.
        duration: For how long an evaluation starts new rounds.
    """

    def __init__(
        self,
        data_source: FederatedDataSource,
        aggregated_metrics_manager: _Metrics,
        create_state_manager_fn: Callable[[str], _States],
        create_process_fn: Callable[[str], tuple[LearningProcess, _Metrics]],
        cohort_size: int,
        duration: datetime.timedelta = datetime.timedelta(days=1),
    ) -> None:
        if aggregated_metrics_manager is not None:
            wrappers.check_manager("aggregated_metrics_manager", aggregated_metrics_manager)
        checks.function(create_state_manager_fn, "create_state_manager_fn")
        checks.function(create_process_fn, "create_process_fn")
        checks.instance(duration, datetime.timedelta, "duration")
        self._data_source = data_source
        self._totals_manager = aggregated_metrics_manager
        self._create_states = create_state_manager_fn
        self._create_process = create_process_fn
        self._cohort_size = checks.integer(cohort_size, "cohort_size", minimum=0)
        self._duration = duration
        self._own_states = create_state_manager_fn("eval_manager")
        self._next_version = 0
        # The last training round whose evaluation has started; None if that was not noted.
        self._latest: int | None = 0
        # Both by training round.
        self._starts: dict[int, int] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}

    @property
    def data_source(self) -> FederatedDataSource:
        return self._data_source

    @property
    def aggregated_metrics_manager(self) -> _Metrics:
        return self._totals_manager

    @property
    def create_state_manager_fn(self) -> Callable[[str], _States]:
        return self._create_states

    @property
    def create_process_fn(self) -> Callable[[str], tuple[LearningProcess, _Metrics]]:
        return self._create_process

    @property
    def cohort_size(self) -> int:
        return self._cohort_size

    @property
    def duration(self) -> datetime.timedelta:
        return self._duration

    async def resume_from_previous_state(self) -> None:
        """Carries on with the evaluations that an earlier run left unfinished."""
        await self._cancel(*self._tasks)
        saved, version = await self._own_states.load_latest(_UNFINISHED)
        self._next_version = version + 1
        noted = 0 if saved is None else checkpoints.notes_of(self._own_states).get("latest")
        self._latest = noted if isinstance(noted, int) else None
        rounds, starts = ((), ()) if saved is None else saved
        self._starts = dict(zip(map(int, rounds), map(int, starts), strict=True))
        for train_round in self._starts:
            name = _name(train_round)
            self._launch(train_round, self._create_states(name), *self._create_process(name))

    async def start_evaluation(
        self, train_round: int, start_timestamp_seconds: int, model_weights: Weights
    ) -> None:
        """Returns once the evaluation is saved. It replaces an unfinished one of the same round.

        If an earlier evaluation has failed, its error is raised instead.
        """
        train_round = checks.integer(train_round, "train_round")
        start = int(start_timestamp_seconds)
        self._collect_finished()
        await self._cancel(train_round)
        if self._starts.pop(train_round, None) is not None:
            await self._save()
        states = self._create_states(_name(train_round))
        process, metrics_manager = self._create_process(_name(train_round))
        state = process.set_model_weights(process.initialize(), model_weights)
        await states.remove_all()
        checkpoints.note(states, {})
        await states.save(await materialize_value(state), 0)
        self._starts[train_round], self._latest = start, train_round
        await self._save()
        self._launch(train_round, states, process, metrics_manager)

    async def record_evaluations_finished(self, train_round: int) -> None:
        """Takes a round off the saved list of the unfinished. Each evaluation calls this itself."""
        if self._starts.pop(train_round, None) is None:
            expected = f"one of the unfinished rounds {list(self._starts)}"
            raise RuntimeError(checks.message("train_round", expected, train_round))
        await self._save()

    async def wait_for_evaluations_to_finish(self) -> None:
        """Waits for all evaluations, or raises the error of the first that fails."""
        async with stopped_on_failure(self):
            while self._tasks:
                await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_COMPLETED)
                self._collect_finished()

    def _collect_finished(self) -> None:
        for train_round, task in list(self._tasks.items()):
            if task.done():
                del self._tasks[train_round]
                if not task.cancelled():
                    task.result()

    async def _cancel(self, *rounds: int) -> None:
        tasks = [self._tasks.pop(number) for number in rounds if number in self._tasks]
        for task in tasks:
            task.cancel()
        # A finished task may belong to an event loop that has ended.
        await asyncio.gather(*(task for task in tasks if not task.done()), return_exceptions=True)

    async def _save(self) -> None:
        version, self._next_version = self._next_version, self._next_version + 1
        rounds, starts = list(self._starts), list(self._starts.values())
        checkpoints.note(self._own_states, {"latest": self._latest})
        await self._own_states.save(
            (np.array(rounds, np.int32), np.array(starts, np.int64)), version
        )

    def _launch(
        self, train_round: int, states: _States, process: LearningProcess, manager: _Metrics
    ) -> None:
        end = self._starts[train_round] + self._duration.total_seconds()

        async def evaluate() -> None:
            metrics = await self._run_rounds(train_round, end, states, process, manager)
            # A file of metrics takes an older key for a restart, and drops the rows after it.
            if earlier := [task for number, task in self._tasks.items() if number < train_round]:
                await asyncio.wait(earlier)
            await _release(self._totals_manager, metrics, "total_rounds_metrics", train_round)
            await self.record_evaluations_finished(train_round)
            await states.remove_all()

        self._tasks[train_round] = asyncio.create_task(evaluate(), name=_name(train_round))

    async def _run_rounds(
        self,
        train_round: int,
        end: float,
        states: _States,
        process: LearningProcess,
        manager: _Metrics,
    ) -> Metrics:
        """The metrics of the last round."""
        state, done = await states.load_latest(await checkpoints.structure_of(process.initialize()))
        if state is None:
            raise checks.invalid(_name(train_round), "the state that it saved", "none")
        if done and time.time() >= end and "metrics" in (notes := checkpoints.notes_of(states)):
            return noted_metrics.restored(notes["metrics"])
        cohorts = self._data_source.iterator()
        for _ in range(done):  # Or a seeded source would have the same clients counted twice.
            cohorts.select(self._cohort_size)
            await asyncio.sleep(0)
        while True:
            cohort = cohorts.select(self._cohort_size)
            output = await materialize_value(process.next(state, cohort))
            await _release(manager, output.metrics, "current_round_metrics", train_round + done)
            state, done = output.state, done + 1
            checkpoints.note(states, {"metrics": noted_metrics.noted(output.metrics)})
            await states.save(state, done)
            if time.time() >= end:
                return output.metrics
            await asyncio.sleep(0)  # In a synchronous context nothing above gives way.


def has_skipped(manager: EvaluationManager, train_round: int) -> bool:
    """Whether it is known that this round, the latest of training, has had no evaluation."""
    latest = getattr(manager, "_latest", None)
    return isinstance(latest, int) and latest != train_round


@contextlib.asynccontextmanager
async def stopped_on_failure(manager: object) -> AsyncIterator[None]:
    """Or in a loop that lives on, as Jupyter's does, old evaluations would race the resumed."""
    try:
        yield
    except BaseException:
        if issubclass(type(manager), EvaluationManager):  # Unlike isinstance, false for a mock.
            own: Any = manager
            await own._cancel(*own._tasks)
        raise


def _name(train_round: int) -> str:
    return f"evaluation_of_train_round_{train_round:05d}"


async def _release(manager: _Metrics, metrics: Metrics, name: str, key: int) -> None:
    if manager is not None:
        path = ("client_work", "eval", name)
        await manager.release(extract_and_rewrap_metrics(metrics, path=path), key=key)
