"""`train_model` and `EvaluationManager` where TFF gives no result to compare with."""

import asyncio
import json
import math
import time
import types

import numpy as np
import pytest

import fedcore as tff
from fedcore.learning.programs import evaluation, noted_metrics
from program import recorded
from program.recorded import Setup


def run(coroutine):
    return recorded.run(tff, coroutine)


def totals(setup):
    released = setup.released["aggregated"].values()
    return [(key, *value["model_metrics"].values()) for key, value in released.items()]


class Failing(tff.program.FileProgramStateManager):
    async def save(self, program_state, version):
        if version == 2:
            raise OSError("cut")
        await super().save(program_state, version)


def test_a_run_cut_between_an_evaluations_start_and_the_checkpoint_carries_on(tmp_path):
    metrics = tff.program.MemoryReleaseManager()
    first, second = Setup(tff, tmp_path, seconds=3600), Setup(tff, tmp_path)

    def every_third():
        return {"train_metrics_manager": tff.program.PeriodicReleaseManager(metrics, 3)}

    async def program():
        with pytest.raises(OSError, match="cut"):
            failing = Failing(tmp_path / "training")
            await first.train(4, 2, program_state_manager=failing, **every_third())
        assert len(asyncio.all_tasks()) == 1
        await second.train(4, 2, **every_third())

    run(program())
    assert totals(second) == [(2, 3, 6), (4, 3, 20)]
    assert list(metrics.values()) == [3]
    assert not list(tmp_path.glob("evaluation_*/*"))


@pytest.mark.parametrize("is_over", [False, True])
def test_a_resumed_evaluation_counts_no_cohort_twice_and_keeps_its_end(
    tmp_path, monkeypatch, is_over
):
    run(recorded.evaluate_for_several_rounds(tff, tmp_path))
    setup = Setup(tff, tmp_path)
    times = iter([math.inf] if is_over else [0, math.inf])
    monkeypatch.setattr(evaluation, "time", types.SimpleNamespace(time=lambda: next(times)))
    name = "evaluation_of_train_round_00007"
    rounds = max(asyncio.run(setup.states(name).get_versions())) + (not is_over)

    async def program():
        await setup.evaluations.resume_from_previous_state()
        await setup.evaluations.wait_for_evaluations_to_finish()
        with pytest.raises(RuntimeError, match="train_round: expected one of the unfinished"):
            await setup.evaluations.record_evaluations_finished(7)

    run(program())
    assert totals(setup) == [(7, 3 * sum(range(rounds + 1)), 5)]
    assert list(setup.released[name].values()) == [7 + rounds - 1] * (not is_over)


def test_a_run_that_stopped_at_what_is_now_its_last_round_finishes_it_once(tmp_path):
    with pytest.raises(OSError, match="cut"):
        run(Setup(tff, tmp_path).train(4, 3, program_state_manager=Failing(tmp_path / "training")))
    shortened, again = Setup(tff, tmp_path), Setup(tff, tmp_path)
    run(shortened.train(1, 3))
    run(again.train(1, 3))
    assert [key for key, *_ in totals(shortened)] == [1] and not totals(again)
    assert list(shortened.released["models"].values()) == ["training_checkpoint_round_1"]


def test_a_resume_with_another_first_state_is_refused(tmp_path):
    run(Setup(tff, tmp_path).train(1, 1, initial_train_state=(np.int32(5), np.int32(0))))
    with pytest.raises(ValueError, match="0: expected 5, found 50"):
        run(Setup(tff, tmp_path).train(2, 1, initial_train_state=(np.int32(50), np.int32(0))))


@pytest.mark.parametrize("seed", [None, 3])
def test_a_resume_goes_on_in_the_source_that_it_is_given(tmp_path, seed):
    kind = tff.FederatedType(np.int64, tff.CLIENTS)
    process = tff.templates.IterativeProcess(
        tff.federated_computation(lambda: tff.federated_value(0, tff.SERVER)),
        tff.federated_computation(
            lambda state, ids: tff.learning.templates.LearningProcessOutput(
                state, tff.federated_zip({"id": tff.federated_sum(ids)})
            ),
            tff.FederatedType(np.int32, tff.SERVER),
            kind,
        ),
    )
    drawn, states = tff.program.MemoryReleaseManager(), Setup(tff, tmp_path).states("training")
    for rounds, start in ((2, 0), (4, 1000)):
        source = tff.program.ClientIdDataSource(range(start, start + 1000), seed=seed)
        options = {
            "train_process": process,
            "train_data_source": source,
            "train_per_round_clients": 1,
        }
        run(
            Setup(tff, tmp_path).train(
                rounds, 1, train_metrics_manager=drawn, evaluation_manager=None, **options
            )
        )
    like = tff.learning.programs.ProgramState(0, 0, None, source.iterator())
    first = asyncio.run(states.load(0, like)).data_iterator
    expected = [first.select(1)[0] + start for start in (0, 0, 1000, 1000)]
    assert [metrics["id"] for metrics in drawn.values().values()] == expected


def test_noted_metrics_come_back_exactly():
    metrics = {"a": (np.float32(0.1), None), "b": {"c": np.arange(4).reshape(2, 2), "d": b"\xff\0"}}
    back = noted_metrics.restored(json.loads(json.dumps(noted_metrics.noted(metrics))))
    np.testing.assert_equal(back, metrics)
    assert back["a"][0].dtype == np.float32


def test_totals_come_in_the_order_of_the_training_rounds(tmp_path):
    setup = Setup(tff, tmp_path)

    async def program():
        gate, slow = asyncio.Event(), setup.released["evaluation_of_train_round_00001"]
        slow.release = lambda value, key: gate.wait()
        for number in (1, 2):
            await setup.evaluations.start_evaluation(number, int(time.time()), number)
        while not setup.released["evaluation_of_train_round_00002"].values():
            await asyncio.sleep(0.001)
        gate.set()
        await setup.evaluations.wait_for_evaluations_to_finish()

    run(program())
    assert [key for key, *_ in totals(setup)] == [1, 2]


def test_an_evaluations_error_ends_the_program(tmp_path):
    setup = Setup(tff, tmp_path)
    setup.released["aggregated"].release = lambda value, key: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(setup.train(3, 1))


def test_a_discarded_round_is_run_again_on_the_next_cohort(tmp_path):
    setup = Setup(tff, tmp_path)
    discard = {"should_discard_round": lambda output: output.state[0] == 2 + 4}
    run(setup.train(2, 0, evaluation_manager=None, **discard))
    assert setup.released["models"].values() == {"training_checkpoint_round_2": (2 + 6, 0)}


def test_a_manager_that_keeps_objects_gets_each_rounds_own_iterator(tmp_path):
    class InMemory(dict):
        async def load_latest(self, structure):
            return None, 0

        async def save(self, program_state, version):
            self[version] = program_state

    saved = InMemory()
    run(Setup(tff, tmp_path).train(2, 1, program_state_manager=saved, evaluation_manager=None))
    assert [state.data_iterator.drawn for state in saved.values()] == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"evaluation_periodicity": 0}, ValueError),
        ({"evaluation_periodicity": 1.5}, TypeError),
        ({"train_total_rounds": np.float32(2)}, TypeError),
        ({"model_output_manager": None}, TypeError),
        ({"program_state_manager": None}, TypeError),
    ],
)
def test_a_bad_argument_is_named(tmp_path, changes, error):
    with pytest.raises(error, match=f"{next(iter(changes))}: expected"):
        run(Setup(tff, tmp_path).train(1, 1, **changes))


def test_errors_outside_a_federated_context_and_of_paths(tmp_path):
    with pytest.raises(ValueError, match="FederatedContext"):
        asyncio.run(Setup(tff, tmp_path).train(1, 1))
    rewrap = tff.learning.programs.extract_and_rewrap_metrics
    with pytest.raises(KeyError, match="field a: expected the key 'c', found"):
        rewrap({"a": {"b": 1}}, path=["a", "c"])
    with pytest.raises(ValueError, match="path: expected at least one name"):
        rewrap({}, path=[])
