"""A run that is started again loses nothing and ignores nothing."""

import asyncio
import types

import keras
import numpy as np
import pytest

import fedcore as tff
from fedcore import program
from fedcore.learning import optimizers
from fedcore.simulation import run_training_process
from learning import eager, linear
from privacy.runs import SOURCE, Private, model_fn
from program.release.outputs import csv_rows, events

COUNTING = types.SimpleNamespace(initialize=int, next=lambda n, _: (n + 1, {"loss": n}))
EVALUATION = {"evaluation_fn": lambda n, _: {"seen": n}, "evaluation_selection_fn": int}


def train(process, folder, rounds, cohorts=int, **options):
    states = program.FileProgramStateManager(folder / "states")
    return run_training_process(process, cohorts, rounds, program_state_manager=states, **options)


def fed_avg(client=None, server=None, aggregator=None, model=model_fn, **options):
    return tff.learning.algorithms.build_unweighted_fed_avg(
        model, client or optimizers.build_sgdm(0.1), server, model_aggregator=aggregator, **options
    )


def in_numpy(*parts, **named):
    """A process that compiles nothing, and its cohorts."""
    clients = eager.batched(linear.clients(2, 3))
    process = fed_avg(*parts, **named, model=eager.Linear, average_batch_statistics=False)
    return process, lambda _: clients


def in_keras(**parts):
    return fed_avg(**parts), SOURCE.selection_fn(2)


def decaying(rate):
    return optimizers.schedule_learning_rate(
        optimizers.build_sgdm(1.0), lambda step: rate / (1 + keras.ops.cast(step, "float32"))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda x: in_numpy(optimizers.build_sgdm(0.1, momentum=x)), "client_work/momentum"),
        (lambda x: in_keras(server=keras.optimizers.Adam(x)), "finalizer/learning_rate"),
        (lambda x: in_numpy(server=optimizers.build_adagrad(0.1, x)), "preconditioner"),
        (lambda x: in_keras(server=decaying(x)), "optimizer/learning_rate"),
        (lambda x: in_numpy(aggregator=Private.gaussian_adaptive(0.1, 9, x)), "current_estimate"),
        (lambda x: in_numpy(aggregator=Private(0.1, 9, 1.0, seed=int(4 * x))), "noise_key"),
    ],
)
def test_a_changed_setting_is_refused_and_the_same_one_resumes(tmp_path, build, name):
    def run(setting, rounds):
        process, cohorts = build(setting)
        train(process, tmp_path, rounds, cohorts)

    run(0.5, 2)
    with pytest.raises(ValueError, match=f"(?s)built with other settings.*{name}.*: expected"):
        run(0.25, 3)
    run(0.5, 3)
    assert (tmp_path / "states/program_state_3.npz").exists()


def test_what_a_run_drew_or_changed_itself_is_no_setting(tmp_path):
    def halving():
        rotated = tff.aggregators.HadamardTransformFactory(tff.aggregators.UnweightedMeanFactory())
        process = fed_avg(aggregator=rotated)

        def step(state, cohort):
            hparams = process.get_hparams(state)
            hparams["client_work"]["learning_rate"] /= 2
            return process.next(process.set_hparams(state, hparams), cohort)

        return types.SimpleNamespace(initialize=process.initialize, next=step)

    for rounds in (1, 3):
        state = train(halving(), tmp_path, rounds, SOURCE.selection_fn(2))
    assert state.client_work["learning_rate"] == pytest.approx(0.1 / 8)


def test_random_weights_in_a_state_of_the_users_own_are_replaced(tmp_path):
    def process(seed):
        first = np.random.default_rng(seed).normal(size=3)
        return types.SimpleNamespace(initialize=lambda: first, next=lambda w, _: (2 * w, {}))

    train(process(0), tmp_path, 1)
    np.testing.assert_equal(train(process(1), tmp_path, 2), 4 * process(0).initialize())


def outputs(folder):
    table = program.CSVFileReleaseManager(folder / "metrics.csv")
    return [program.GroupingReleaseManager([table, program.TensorBoardReleaseManager(folder)])]


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("reuses_managers", [False, True])
def test_a_new_run_keeps_each_earlier_ones_files_whole(tmp_path, reuses_managers):
    managers, before = outputs(tmp_path), set()
    for rounds, options in ((5, EVALUATION), (3, {}), (1, {})):
        managers = managers if reuses_managers else outputs(tmp_path)
        run_training_process(COUNTING, int, rounds, metrics_managers=managers, **options)
        assert before < contents(tmp_path)
        before = contents(tmp_path)
    assert csv_rows(tmp_path / "metrics.csv") == [["key", "loss", "round_number"], ["1", "0", "1"]]
    assert events(tmp_path) == [(1, "loss", 0), (1, "round_number", 1)]
    assert len(csv_rows(tmp_path / "metrics.csv.earlier-1")) == 7
    assert events(tmp_path / "earlier-2")[-1] == (3, "round_number", 3)


def test_a_resume_keeps_another_runs_rows_and_no_copy_of_its_own(tmp_path):
    train(COUNTING, tmp_path, 3, metrics_managers=outputs(tmp_path))
    (tmp_path / "states/program_state_3.npz").unlink()
    train(COUNTING, tmp_path, 4, metrics_managers=outputs(tmp_path))
    assert not list(tmp_path.glob("*earlier*"))

    run_training_process(COUNTING, int, 9, metrics_managers=outputs(tmp_path))
    others = {path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    train(COUNTING, tmp_path, 5, metrics_managers=outputs(tmp_path))
    assert others < contents(tmp_path)


def test_a_loop_of_the_users_own_loses_nothing_either(tmp_path):
    before = set()
    for keys in ((1, 2, 3), (1,)):
        managers = [*outputs(tmp_path), program.SavedModelFileReleaseManager(tmp_path / "models")]
        for key in keys:
            for manager in managers:
                asyncio.run(manager.release({"loss": float(len(keys))}, key))
        assert before < contents(tmp_path)
        before = contents(tmp_path)


def test_the_last_round_is_evaluated_and_saved_however_it_came_to_be_last(tmp_path):
    memory = program.MemoryReleaseManager()

    def rows(rounds, **options):
        train(
            *(COUNTING, tmp_path, rounds),
            rounds_per_evaluation=4,
            rounds_per_saving_program_state=4,
            metrics_managers=[memory, *outputs(tmp_path)],
            **options,
        )
        assert (tmp_path / f"states/program_state_{rounds}.npz").exists()
        header, *cells = csv_rows(tmp_path / "metrics.csv")
        return {
            int(row[0]): (row[header.index("loss")], row[header.index("evaluation/seen")])
            for row in cells
        }

    assert rows(3, **EVALUATION)[3] == ("2", "3")
    assert rows(6)[6] == ("5", "")
    for rounds in (6, 3):
        table = rows(rounds, **EVALUATION)
        assert [table[key] for key in (3, 5, 6)] == [("2", "3"), ("4", ""), ("5", "6")]
    assert (memory.values()[6]["loss"], memory.values()[6]["evaluation/seen"]) == (5, 6)
    assert not list(tmp_path.glob("*earlier*"))


def test_a_run_that_failed_in_its_first_round_cuts_no_earlier_file(tmp_path):
    def managers():
        return [program.CSVFileReleaseManager(tmp_path / "metrics.csv")]

    run_training_process(COUNTING, int, 5, metrics_managers=managers())
    before = (tmp_path / "metrics.csv").read_bytes()
    options = {"rounds_per_saving_program_state": 10}
    with pytest.raises(ZeroDivisionError):
        train(COUNTING, tmp_path, 2, lambda n: n / 0, metrics_managers=managers(), **options)
    train(COUNTING, tmp_path, 2, metrics_managers=managers(), **options)
    assert (tmp_path / "metrics.csv.earlier-1").read_bytes() == before


def test_a_changed_schedule_counts_from_the_first_resumed_round(tmp_path):
    def stopping(at):
        def rate(step):
            return keras.ops.cast(step < at, "float32")

        return fed_avg(server=optimizers.schedule_learning_rate(optimizers.build_sgdm(1.0), rate))

    cohorts = SOURCE.selection_fn(2)
    before = train(stopping(9), tmp_path, 1, cohorts).global_model_weights
    after = train(stopping(1), tmp_path, 2, cohorts).global_model_weights
    np.testing.assert_equal(after.trainable, before.trainable)
