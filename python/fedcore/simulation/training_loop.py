"""The loop over rounds, with evaluation, metrics and checkpoints."""

import collections
import inspect
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from fedcore import checks, structure
from fedcore.privacy import observing
from fedcore.privacy.bounds import Accountant
from fedcore.program import ProgramStateManager, ReleaseManager, values
from fedcore.program.release import wrappers
from fedcore.simulation import event_loops, progress
from fedcore.simulation.accounting import Account
from fedcore.simulation.best import KeepBest
from fedcore.simulation.observed_round import ObservedRound
from fedcore.simulation.resuming import Checkpoints
from fedcore.simulation.round_metrics import EVALUATION_METRICS_PREFIX, RoundMetrics, flat
from fedcore.simulation.stopping import Stopping, StoppingRule
from fedcore.templates import IterativeProcess
from fedcore.tracing.computation import Computation
from fedcore.types import FederatedType, nests
from fedcore.types.nests import Where

ROUND_NUMBER_KEY = "round_number"
ROUND_TIME_KEY = "round_time_in_seconds"  # As in TFF, the loop does not report this.
TRAINING_TIME_KEY = "training_time_in_seconds"
EVALUATION_TIME_KEY = "evaluation_time_in_seconds"

_LOGGER = logging.getLogger("fedcore.simulation")
_Metrics: TypeAlias = collections.OrderedDict[str, Any]
MetricsFn: TypeAlias = Callable[[dict[str, Any], int], object]


def run_training_process(
    training_process: IterativeProcess,
    training_selection_fn: Callable[[int], Any] | None,
    total_rounds: int,
    evaluation_fn: Callable[[Any, Any], Any] | None = None,
    evaluation_selection_fn: Callable[[int], Any] | None = None,
    rounds_per_evaluation: int = 1,
    program_state_manager: ProgramStateManager[Any] | None = None,
    rounds_per_saving_program_state: int = 1,
    metrics_managers: Iterable[ReleaseManager[Any, int] | MetricsFn] | None = None,
    *,
    initial_state: Any = None,
    stop_when: StoppingRule | Iterable[StoppingRule] | None = None,
    keep_best: KeepBest | None = None,
    epsilon_fn: Callable[[int], float] | None = None,
    delta: float | None = None,
    accountant: Accountant = "rdp",
) -> Any:
    """Runs the rounds 1 to `total_rounds`, or those after the newest checkpoint.

    Round 0 is the initial state, which is evaluated and saved but not trained. The last round is
    always evaluated and saved. Functions of yours get a round's metrics flat, as a dict from names
    such as `client_work/train/loss` to Python's numbers.

    A round trains, evaluates, releases its metrics and saves, in that order. The loop adds
    `round_number`, `training_time_in_seconds` and `evaluation_time_in_seconds`, and refuses a
    metric of yours with such a name. If the checkpoints have gone past `total_rounds`, the loop
    gives that round's state, or raises `ValueError` if it is not kept.

    Computations run in the calling thread, in the context installed there. Managers are awaited on
    one private event loop, which runs in a second thread only if the caller's thread already has a
    loop running.

    Changed settings are found by comparing the first states, apart from the model's weights, so a
    rate that the run itself changed, by a schedule or `set_hparams`, resumes. In a state of your
    own each scalar counts as a setting, unless `initialize` draws it anew in every call.

    The round that `stop_when` ends is evaluated and saved. Called again, a stopped run goes on only
    if its rules have changed. In a run that reports `epsilon`, rules may read only that, the
    round's number and `evaluation/` metrics, which must come from other data than the private
    clients'.

    Args:
        training_process: Its `next(state, cohort)` returns the new state and named metrics.
        training_selection_fn: From a round's number to its cohort. With None, `next` takes only
            the state.
        total_rounds: The number of the last round.
        evaluation_fn: From the state and a cohort to named metrics, which get the prefix
            `evaluation/`.
        evaluation_selection_fn: From a round's number to the cohort for `evaluation_fn`.
        rounds_per_evaluation: Rounds whose number is a multiple of this are evaluated.
        program_state_manager: Where the state is saved, with the round's number as its version.
        rounds_per_saving_program_state: Rounds whose number is a multiple of this are saved.
        metrics_managers: Each gets every round's metrics, with the round's number as the key.
            A function of the flat metrics and that number, such as `wandb.log`, is one too.
        initial_state: What a new run starts from, in place of the process's `initialize()`.
        stop_when: A `Patience`, a function from the flat metrics to whether this round is the last,
            or a list of those. One that reads `evaluation/` metrics waits for rounds with them.
        keep_best: Saves the state of the round with the best value of a metric.
        epsilon_fn: What you expect of `epsilon`, such as `privacy.epsilon_by_round(...)`, which
            also gives `delta` and `accountant`. A run that differs from it is refused.
        delta: With it, each round reports as `epsilon` the privacy that the run has spent, from
            the noise and the cohorts that its rounds really had.
        accountant: "rdp" or "pld", as for `privacy.epsilon`.

    Returns:
        The last state.

    Raises:
        ValueError: If the checkpoint's run was built with other hyperparameters, or if an epsilon
            is asked of a run that has none.

    Examples:
        >>> start = tff.tensorflow.computation(lambda: 0)
        >>> add = tff.tensorflow.computation(lambda s, x: (s + x, {"added": x}), np.int32, np.int32)
        >>> process = tff.templates.IterativeProcess(start, add)
        >>> print(tff.simulation.run_training_process(process, lambda n: n, total_rounds=4))
        10
    """
    total_rounds = checks.integer(total_rounds, "total_rounds", minimum=0)
    saves_every = 1
    if program_state_manager is not None:
        if not hasattr(program_state_manager, "load_latest"):
            raise TypeError(
                "program_state_manager: expected a ProgramStateManager, found "
                f"{program_state_manager!r}."
            )
        saves_every = checks.integer(
            rounds_per_saving_program_state, "rounds_per_saving_program_state", minimum=1
        )
    if training_selection_fn is not None:
        checks.function(training_selection_fn, "training_selection_fn")
    checks.instance(keep_best, KeepBest | None, "keep_best")
    evaluate = _evaluator(evaluation_fn, evaluation_selection_fn, rounds_per_evaluation)
    account = Account(epsilon_fn, delta, accountant)
    managers, functions = _listed(metrics_managers)
    stopping = Stopping(stop_when, program_state_manager)
    runs_python = not isinstance(training_process.next, Computation)

    with event_loops.private_loop() as wait:

        def finish(round_number: int, state: Any, metrics: _Metrics, is_new: bool = True) -> None:
            def seen() -> RoundMetrics:
                may_come = evaluate is not None and not is_evaluated
                return RoundMetrics(metrics, round_number, may_come, account.is_reported)

            is_last, is_evaluated = round_number == total_rounds, False
            if evaluate is not None and (is_last or round_number % rounds_per_evaluation == 0):
                _add(metrics, evaluate(state, round_number), "training_process.next")
                is_evaluated = True
            if stop_when is not None and is_new and round_number and stopping.after(seen()):
                is_last = True
                if evaluate is not None and not is_evaluated:
                    _add(metrics, evaluate(state, round_number), "training_process.next")
                    is_evaluated = True
            # Metrics come first: a round that is saved is never run again.
            if managers and metrics:
                wait(wrappers.release_to_all(managers, metrics, round_number))
            for function in functions if metrics else ():
                if inspect.isawaitable(result := function(flat(metrics), round_number)):
                    wait(result)
            # The checkpoint comes first, so that the best round is never one that is run again.
            best = keep_best and keep_best._note_if_best(seen(), is_complete=is_new)
            if is_new and checkpoints and (best or is_last or round_number % saves_every == 0):
                notes = {"privacy": account.record.stored(), **stopping.notes()}
                notes.update({"best": best} if best else {}, is_evaluated=is_evaluated)
                wait(checkpoints.save(state, round_number, **notes))
            if keep_best:
                wait(keep_best._save(state, round_number, best))

        state = _first_state(training_process, initial_state)
        saved, done, checkpoints = None, 0, None
        if program_state_manager is not None:
            checkpoints = Checkpoints(program_state_manager, training_process, state, managers)
            saved, done = wait(checkpoints.load(state, total_rounds, evaluate is not None))
        wrappers.start_run(managers, None if saved is None else done, saves_every)
        if keep_best is not None:
            wait(keep_best._start_run(is_resumed=saved is not None))
        if checkpoints is None or saved is None:
            done = 0
            finish(0, state, collections.OrderedDict())
        else:
            _LOGGER.info("Resuming after round %d", done)
            account.resume(checkpoints.notes.get("privacy"), done, saved, state)
            stopping.resume(checkpoints.notes)
            state, saved = saved, None
            if keep_best:
                wait(keep_best._save(state, done, checkpoints.notes.get("best")))
            # A run that was to go further may have stopped at what is now its last round.
            if evaluate is not None and done == total_rounds and not checkpoints.has_later_rounds:
                was_due = done % rounds_per_evaluation == 0
                if not checkpoints.notes.get("is_evaluated", was_due):
                    finish(done, state, collections.OrderedDict(), is_new=False)

        with progress.progress_bar(done, total_rounds) as advance:
            for round_number in range(done + 1, total_rounds + 1):
                if stopping.has_stopped:
                    _LOGGER.info("stop_when ended the run after round %d", round_number - 1)
                    break
                start, watched = time.perf_counter(), ObservedRound(state, runs_python)
                with observing.listening(watched):
                    cohort = training_selection_fn and training_selection_fn(round_number)
                    given = (state,) if training_selection_fn is None else (state, cohort)
                    state, metrics = _state_and_metrics(training_process.next(*given))
                seconds = time.perf_counter() - start
                account.add(watched, cohort, state)
                del watched, given  # They hold the state before.
                own = {TRAINING_TIME_KEY: seconds, ROUND_NUMBER_KEY: round_number}
                if account.is_reported:
                    own["epsilon"] = account.epsilon(round_number)
                _add(metrics, own, "training_process.next")
                finish(round_number, state, metrics.copy())
                advance(cohort, seconds, metrics)
                del cohort  # Or two cohorts would be in memory at once.
    return state


def _evaluator(
    evaluation_fn: Any, selection_fn: Any, rounds_per_evaluation: int
) -> Callable[[Any, int], dict[str, Any]] | None:
    if evaluation_fn is None:
        return None
    checks.function(evaluation_fn, "evaluation_fn")
    checks.function(selection_fn, "evaluation_selection_fn")
    checks.integer(rounds_per_evaluation, "rounds_per_evaluation", minimum=1)

    def evaluate(state: Any, round_number: int) -> dict[str, Any]:
        start = time.perf_counter()
        metrics = _named("evaluation_fn", evaluation_fn(state, selection_fn(round_number)))
        _add(metrics, {EVALUATION_TIME_KEY: time.perf_counter() - start}, "evaluation_fn")
        return {EVALUATION_METRICS_PREFIX + name: value for name, value in metrics.items()}

    return evaluate


def _first_state(process: IterativeProcess, given: Any) -> Any:
    if given is None:
        return process.initialize()
    kind = getattr(process, "state_type", None)
    # Before it becomes a checkpoint that a corrected run could not resume.
    if isinstance(kind, FederatedType) and kind.placement.is_server():
        list(nests.flatten(given, kind.member, Where("initial_state")))
    return given


def _listed(given: Iterable[Any] | None) -> tuple[list[Any], list[MetricsFn]]:
    """The managers, and the functions, which stay in the caller's thread as MLflow needs."""
    if not isinstance(given, Iterable | None):
        found = type(given).__name__
        raise TypeError(f"metrics_managers: expected a list of managers, found {found}.")
    managers, functions = [], []
    for index, item in enumerate(given or ()):
        if callable(item) and not hasattr(item, "release"):
            functions.append(item)
        else:
            wrappers.check_manager(f"metrics_managers[{index}]", item)
            managers.append(item)
    return managers, functions


def _state_and_metrics(output: Any) -> tuple[Any, _Metrics]:
    items = values.children(output, ())
    if items is None or len(items) != 2:
        found = type(output).__name__ if items is None else f"{len(items)} values"
        raise TypeError(
            f"training_process.next, result: expected the state and metrics, found {found}."
        )
    is_named = {key for key, _ in items} == {"state", "metrics"}
    fields = structure.from_container(output)
    state, metrics = (fields["state"], fields["metrics"]) if is_named else fields
    return state, _named("training_process.next", metrics)


def _named(source: str, metrics: Any) -> _Metrics:
    items = values.children(metrics, ())
    if items is None or not all(isinstance(name, str) for name, _ in items):
        raise TypeError(
            f"{source}, result: expected metrics by name, such as a dict with string keys, "
            f"found {metrics!r:.200}."
        )
    return collections.OrderedDict(items)


def _add(metrics: _Metrics, own: dict[str, Any], source: str) -> None:
    if taken := [name for name in own if name in metrics]:
        expected = "metrics with other names than the training loop's own"
        raise checks.invalid(f"{source}, result", expected, taken, "Rename them.")
    metrics.update(own)
