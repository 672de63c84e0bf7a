"""A run's first state, its end, its best state and plain functions as managers."""

import numpy as np
import pytest

import fedcore as tff
from fedcore.simulation import KeepBest, Patience, run_training_process

LOSSES = [9, 5, 6, 4, np.nan, 4.5, 3.95, 7, 1, 2, 3, 4, 5]


class Counting:
    """Its state is the number of rounds so far."""

    def __init__(self, killed_at=None):
        self.killed_at = killed_at

    def initialize(self):
        return {"trainable": np.int32(0)}

    def next(self, state):
        number = state["trainable"] + np.int32(1)
        if number == self.killed_at:
            raise KeyboardInterrupt
        return {"trainable": number}, {"train": {"loss": np.float32(LOSSES[number])}}


def run(folder=None, killed_at=None, **options):
    if folder:
        options["program_state_manager"] = tff.program.FileProgramStateManager(folder)
    return run_training_process(Counting(killed_at), None, 12, **options)["trainable"]


EVALUATED = {
    "evaluation_fn": lambda state, _: {"loss": LOSSES[state["trainable"]]},
    "evaluation_selection_fn": lambda _: None,
    "rounds_per_evaluation": 3,
}


def test_a_function_gets_flat_numbers_from_the_initial_state_on():
    seen = []
    stop = lambda metrics: metrics["train/loss"] < 2  # noqa: E731
    log = lambda metrics, number: seen.append((number, metrics["train/loss"]))  # noqa: E731
    assert run(initial_state={"trainable": 6}, stop_when=stop, metrics_managers=[log]) == 8
    assert seen == [(1, 7.0), (2, 1.0)] and type(seen[0][1]) is float


@pytest.mark.parametrize(("min_delta", "last"), [(0, 11), (0.1, 6)])
@pytest.mark.parametrize("killed_at", [2, 5, 6])
def test_patience_and_the_best_state_survive_a_kill(tmp_path, min_delta, last, killed_at):
    best = KeepBest(tmp_path, "train/loss", "min")
    options = {
        "stop_when": Patience("train/loss", "min", 3, min_delta),
        "keep_best": best,
        "rounds_per_saving_program_state": 2,
    }
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, killed_at, **options)
    assert run(tmp_path, **options) == run(tmp_path, **options) == last
    want = int(np.nanargmin(LOSSES[: last + 1]))
    assert best.load(Counting().initialize()) == ({"trainable": want}, want)
    assert len(list(tmp_path.glob("best_state_*"))) == 1


def test_a_stopped_run_goes_on_under_other_rules(tmp_path):
    below = lambda limit: lambda metrics: metrics["train/loss"] < limit  # noqa: E731
    assert [run(tmp_path, stop_when=below(x)) for x in (5, 5, 4, 0)] == [3, 3, 6, 12]


def test_rules_wait_for_evaluations_and_the_last_round_has_one():
    assert run(stop_when=lambda metrics: metrics["evaluation/loss"] < 3, **EVALUATED) == 9
    assert run(stop_when=Patience("evaluation/loss", "max", 1), **EVALUATED) == 6
    memory = tff.program.MemoryReleaseManager()
    run(stop_when=[lambda m: m["round_number"] == 2], metrics_managers=[memory], **EVALUATED)
    assert memory.values()[2]["evaluation/loss"] == 6


@pytest.mark.parametrize("name", ["loss", "evaluation/los"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(KeyError, match=r"expected one of .*train/loss.*, found"):
        run(stop_when=Patience(name, "min", 2), **EVALUATED)


def test_a_new_run_keeps_the_earlier_best_aside(tmp_path):
    run(keep_best=KeepBest(tmp_path, "train/loss", "min"))
    run(keep_best=KeepBest(tmp_path, "train/loss", "min"), stop_when=lambda _: True)
    found = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.npz"))
    assert found == ["best_state_1.npz", "earlier-1/best_state_8.npz"]


def test_a_private_run_is_not_steered_by_metrics_without_noise():
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 2, 1.0)
    mean = factory.create(tff.TensorType(np.float32))

    @tff.federated_computation(mean.state_type, tff.FederatedType(np.float32, tff.CLIENTS))
    def one_round(state, values):
        return mean.next(state, values).state, {"loss": tff.federated_mean(values)}

    def private(rule):
        process, rounds = tff.templates.IterativeProcess(mean.initialize, one_round), []
        log = [lambda metrics, _: rounds.append(metrics["epsilon"])]
        options = {"delta": 1e-5, "stop_when": rule, "metrics_managers": log}
        run_training_process(process, lambda _: [1.0, 2.0], 50, **options)
        return rounds

    spent = private(lambda metrics: metrics["epsilon"] > 10)
    assert spent[-2] <= 10 < spent[-1]
    for rule in (Patience("loss", "min", 2), lambda metrics: metrics.get("loss", 0) > 1):
        with pytest.raises(ValueError, match=r"found 'loss'. It has no noise"):
            private(rule)


def test_a_kill_between_a_checkpoint_and_its_best_state(tmp_path):
    best = KeepBest(tmp_path, "train/loss", "min")
    options = {"keep_best": best, "rounds_per_saving_program_state": 100}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, 9, **options)
    (tmp_path / "best_state_8.npz").unlink()
    seen = []
    run(tmp_path, **options, metrics_managers=[lambda _, number: seen.append(number)])
    assert seen[0] == 9 and best.load(Counting().initialize()) == ({"trainable": 8}, 8)
