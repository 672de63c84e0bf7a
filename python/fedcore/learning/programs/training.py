"""The loop over the rounds of training."""

import datetime
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fedcore import checks
from fedcore.arrays.typing import Metrics, State
from fedcore.learning.programs import state as checkpoints
from fedcore.learning.programs.evaluation import EvaluationManager, has_skipped, stopped_on_failure
from fedcore.learning.programs.rewrapping import extract_and_rewrap_metrics
from fedcore.learning.programs.state import ProgramState
from fedcore.learning.templates.processes import LearningProcess, LearningProcessOutput
from fedcore.program import (
    FederatedDataSource,
    ProgramStateManager,
    ReleaseManager,
    check_in_federated_context,
    materialize_value,
)
from fedcore.program.checkpoints import settings
from fedcore.program.release import wrappers
from fedcore.program.sources.data_source import FederatedDataSourceIterator
from fedcore.program.sources.sampler import Sampler

_ROUNDS_PER_MODEL = 10
_IS_RELEASED = "is_released"


async def train_model(
    *,
    train_process: LearningProcess,
    initial_train_state: State = None,
    train_data_source: FederatedDataSource,
    train_per_round_clients: int,
    train_total_rounds: int,
    should_discard_round: Callable[[LearningProcessOutput], bool] | None = None,
    program_state_manager: ProgramStateManager[Any],
    model_output_manager: ReleaseManager[State, str],
    train_metrics_manager: ReleaseManager[Metrics, int] | None = None,
    evaluation_manager: EvaluationManager | None,
    evaluation_periodicity: int | datetime.timedelta,
) -> None:
    """Trains in a `FederatedContext`, from the newest checkpoint on, and waits for evaluations.

    Run the same program again after a kill, and both training and the unfinished evaluations carry
    on. One whose time is up gives its totals without a further round. Changed settings are refused;
    a changed built-in data source is used from the same round on. An error in an evaluation ends
    the program.

    Args:
        train_process: The algorithm.
        initial_train_state: The state of a new run, in place of `train_process.initialize()`.
        train_data_source: Where cohorts come from. Its iterator is saved with the state.
        train_per_round_clients: The size of a cohort.
        train_total_rounds: The number of the last round.
        should_discard_round: Sees each round's output. If it returns True, the round is run again
            on the next cohort.
        program_state_manager: Gets a `ProgramState` at the start and after every round.
        model_output_manager: Gets the state of every tenth round and of the last, under keys such
            as `training_checkpoint_round_10`.
        train_metrics_manager: Gets each round's metrics under its number, with `client_work/train`
            moved to `model_metrics`.
        evaluation_manager: Evaluates the weights of some rounds, and always those of the last.
        evaluation_periodicity: The rounds, or the time, from one evaluation to the next.
    """
    check_in_federated_context()
    clients = checks.integer(train_per_round_clients, "train_per_round_clients", minimum=0)
    last = checks.integer(train_total_rounds, "train_total_rounds", minimum=0)
    if should_discard_round is not None:
        checks.function(should_discard_round, "should_discard_round")
    if not hasattr(program_state_manager, "load_latest"):
        found = checks.brief(program_state_manager)
        raise checks.mismatch("program_state_manager", "a ProgramStateManager", found)
    wrappers.check_manager("model_output_manager", model_output_manager)
    if train_metrics_manager is not None:
        wrappers.check_manager("train_metrics_manager", train_metrics_manager)
    period = evaluation_periodicity
    if evaluation_manager is not None and not isinstance(period, datetime.timedelta):
        period = checks.integer(period, "evaluation_periodicity", minimum=1)
    outputs: dict[str, ReleaseManager[Any, Any] | None] = {
        "metrics": train_metrics_manager,
        "models": model_output_manager,
    }

    async def first_state() -> State:
        return train_process.initialize() if initial_train_state is None else initial_train_state

    async def release_model(number: int) -> None:
        await model_output_manager.release(state, key=f"training_checkpoint_round_{number}")

    async def evaluate(manager: EvaluationManager, number: int, now: int) -> None:
        weights = await materialize_value(train_process.get_model_weights(state))
        await manager.start_evaluation(number, now, weights)

    async with stopped_on_failure(evaluation_manager):
        if evaluation_manager is not None:
            await evaluation_manager.resume_from_previous_state()
        (state, done, due, cohorts), notes = await _start(
            program_state_manager, train_process, first_state, train_data_source, outputs
        )
        assert cohorts is not None
        # A run that was to go further may have stopped at what is now its last round.
        if done == last > 0:
            if not notes.get(_IS_RELEASED, True):
                await release_model(last)
            if evaluation_manager is not None and has_skipped(evaluation_manager, last):
                await evaluate(evaluation_manager, last, int(time.time()))
        for number in range(int(done) + 1, last + 1):
            while True:
                output = await materialize_value(train_process.next(state, cohorts.select(clients)))
                if should_discard_round is None or not should_discard_round(output):
                    break
            state = output.state
            if train_metrics_manager is not None:
                await train_metrics_manager.release(_with_model_metrics(output.metrics), key=number)
            notes[_IS_RELEASED] = number % _ROUNDS_PER_MODEL == 0 or number == last
            if notes[_IS_RELEASED]:
                await release_model(number)
            if evaluation_manager is not None:
                now = int(time.time())
                is_due, due = _schedule(period, number, now, due)
                if is_due or number == last:
                    await evaluate(evaluation_manager, number, now)
            # Last, since a round that is saved is never run again.
            checkpoint = ProgramState(state, number, due, cohorts)
            await checkpoints.save(program_state_manager, checkpoint, outputs, notes)
        if evaluation_manager is not None:
            await evaluation_manager.wait_for_evaluations_to_finish()


async def _start(
    manager: ProgramStateManager[Any],
    process: LearningProcess,
    first_state: Callable[[], Awaitable[State]],
    source: FederatedDataSource,
    outputs: dict[str, ReleaseManager[Any, Any] | None],
) -> tuple[ProgramState, dict[str, Any]]:
    """The newest checkpoint, or else a first one, and the notes to save with the next.

    The release managers are put where it stands.
    """
    first, cohorts = await first_state(), source.iterator()
    like = ProgramState(await checkpoints.structure_of(first), 0, 0, cohorts)
    first = await materialize_value(first)
    saved, _ = await manager.load_latest(like)
    notes = {} if saved is None else checkpoints.notes_of(manager)
    done = 0 if saved is None else int(saved.round_number)
    if saved is not None:

        async def built_again() -> State:
            return await materialize_value(await first_state())

        oldest = await settings.first_saved(manager, like, notes)
        before = await settings.recorded(notes, oldest and oldest.state, saved.state, process)
        await settings.refuse_changes(before, saved.state, first, built_again)
    for name, releases in (("metrics", done), ("models", done // _ROUNDS_PER_MODEL)):
        wrappers.resume_all([outputs[name]], releases, notes.get(name))
    wrappers.start_run([outputs["metrics"]], None if saved is None else done)
    kept = {settings.NOTE: settings.of(first), _IS_RELEASED: notes.get(_IS_RELEASED, True)}
    if saved is None:
        saved = ProgramState(first, 0, None, cohorts)
        await checkpoints.save(manager, saved, outputs, kept)
    return saved._replace(data_iterator=_resume_iterator(saved.data_iterator, cohorts)), kept


def _resume_iterator(
    saved: FederatedDataSourceIterator | None, fresh: FederatedDataSourceIterator
) -> FederatedDataSourceIterator:
    """Of a built-in iterator only the position is kept, so that changed data or batches count."""
    before, now = (getattr(iterator, "_sampler", None) for iterator in (saved, fresh))
    if isinstance(before, Sampler) and isinstance(now, Sampler):
        now.go_on_from(before)
        return fresh
    return fresh if saved is None else saved


def _schedule(
    period: int | datetime.timedelta, number: int, now: int, due: int | None
) -> tuple[bool, int | None]:
    """Whether this round is evaluated, and the time at which the next evaluation is due."""
    if not isinstance(period, datetime.timedelta):
        return number % period == 0, due
    if due is None or now >= due:
        return True, now + int(period.total_seconds())
    return False, due


def _with_model_metrics(metrics: Metrics) -> Metrics:
    try:
        return extract_and_rewrap_metrics(metrics, path=("client_work", "train"))
    except KeyError:  # An algorithm of the user's own need not have these names.
        return metrics
