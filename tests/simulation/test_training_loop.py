import asyncio
import collections
import contextvars
import io
import itertools
import json
import os
import signal
import sys
import threading
import types

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore import program
from fedcore.simulation import build_uniform_sampling_fn, run_training_process
from program.release.outputs import csv_rows, events
from shorthand import after

# The loop needs only these two functions.
ADDING = types.SimpleNamespace(
    initialize=lambda: 0,
    next=lambda state, cohort: (state + sum(cohort), {"train": {"loss": state / 8}}),
)


def cohort_of(round_number):
    return [round_number, 1]


def evaluation(every):
    return {
        "evaluation_fn": lambda state, cohort: {"seen": state + cohort[0]},
        "evaluation_selection_fn": cohort_of,
        "rounds_per_evaluation": every,
    }


class OwnStates(program.ProgramStateManager[program.ProgramStateStructure]):
    def __init__(self):
        self.states = {}

    async def get_versions(self):
        return sorted(self.states) or None

    async def load(self, version, structure):
        return self.states[version]

    async def save(self, program_state, version):
        self.states[version] = await program.materialize_value(program_state)


class Calling(program.ReleaseManager[program.ReleasableStructure, int]):
    def __init__(self, function):
        self.function = function

    async def release(self, value, key):
        await asyncio.get_running_loop().run_in_executor(None, int)
        self.function(key)


def test_rounds_keys_and_versions():
    memory, states = program.MemoryReleaseManager(), OwnStates()
    state = run_training_process(
        ADDING, cohort_of, 3, *evaluation(2).values(), states, 2, iter([memory])
    )
    assert state == 9 and states.states == {0: 0, 2: 5, 3: 9}
    trained = ["train", "training_time_in_seconds", "round_number"]
    evaluated = ["evaluation/seen", "evaluation/evaluation_time_in_seconds"]
    keys = {key: list(value) for key, value in memory.values().items()}
    assert keys == {0: evaluated, 1: trained, 2: trained + evaluated, 3: trained + evaluated}
    assert memory.values()[2]["evaluation/seen"] == 7 and memory.values()[3]["round_number"] == 3
    assert run_training_process(ADDING, cohort_of, 2, program_state_manager=states) == 5
    with pytest.raises(ValueError, match=r"total_rounds: expected at least 3, .* \[0, 2, 3\]"):
        run_training_process(ADDING, cohort_of, 1, program_state_manager=states)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_the_callers_context_stays_in_force(in_a_loop):
    class Recording(tff.framework.SyncContext):
        def invoke(self, comp, arg):
            threads.add(threading.get_ident())
            return 5 if arg is None else (6, {})

    threads, seen, variable = set(), [], contextvars.ContextVar("variable")
    process = tff.templates.IterativeProcess(
        tff.federated_computation(lambda: 0),
        tff.federated_computation(lambda state, data: (state, ()), np.int32, np.int32),
    )
    manager = Calling(lambda key: seen.append((variable.get(), asyncio.get_running_loop())))

    def train():
        variable.set("mine")
        with tff.framework.get_context_stack().install(Recording()):
            return run_training_process(process, int, 2, metrics_managers=[manager])

    async def cell():
        return train()

    assert (asyncio.run(cell()) if in_a_loop else train()) == 6
    assert threads == {threading.get_ident()}
    assert seen == [("mine", seen[0][1])] * 2


def test_an_interrupt_in_a_notebook_cancels_a_waiting_manager():
    class Stuck(program.ReleaseManager):
        async def release(self, value, key):
            with after(0.1, os.kill, os.getpid(), signal.SIGINT):
                await asyncio.sleep(1000)

    async def cell():
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            run_training_process(ADDING, cohort_of, 1, metrics_managers=[Stuck()])
        signal.signal(signal.SIGINT, before)

    asyncio.run(cell())


def managers_in(folder, filtered):
    def table(name):
        return program.CSVFileReleaseManager(folder / f"{name}.csv")

    nested = program.DelayedReleaseManager(program.PeriodicReleaseManager(table("nested"), 2), 3)
    group = program.GroupingReleaseManager([program.TensorBoardReleaseManager(folder), nested])
    managers = [table("all"), program.PeriodicReleaseManager(table("periodic"), 3), group]
    if filtered:
        some = program.PeriodicReleaseManager(table("filtered"), 2)
        managers.append(program.FilteringReleaseManager(some, lambda p: "seen" in p[0]))
    return managers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reused", "in_files", "evaluates"),
    [(False, False, False), (False, True, True), (True, False, True), (True, True, False)],
)
def test_a_run_stopped_after_any_rounds_metrics_resumes(tmp_path, reused, in_files, evaluates):
    def outcome(folder, stops):
        def stop(key):
            if key in stops:
                stops.remove(key)
                raise InterruptedError

        states = program.FileProgramStateManager(folder) if in_files else OwnStates()
        managers = managers_in(folder, in_files)
        while True:
            try:
                state = run_training_process(
                    *(ADDING, cohort_of, 8),
                    **(evaluation(2) if evaluates else {}),
                    program_state_manager=states,
                    rounds_per_saving_program_state=3,
                    metrics_managers=[*managers, Calling(stop)],
                )
            except InterruptedError:
                managers = managers if reused else managers_in(folder, in_files)
            else:
                tables = {path.name: csv_rows(path) for path in folder.glob("*.csv")}
                return state, tables, sorted(events(folder))

    expected = outcome(tmp_path / "undisturbed", set())
    assert [row[0] for row in expected[1]["all.csv"][1:]] == list("012345678"[not evaluates :])
    for index, stops in enumerate([*({key} for key in range(9)), set(range(9))]):
        assert outcome(tmp_path / str(index), stops) == expected


class Totals(program.ResumableReleaseManager):
    total = None

    async def release(self, value, key):
        self.total += key

    def get_progress(self):
        return {"total": self.total}

    def resume(self, releases, progress):
        self.total = progress["total"] if progress else 0


class OwnNotes(OwnStates, program.ResumableStateManager):
    def set_notes(self, notes):
        self.notes = json.dumps(notes)

    def get_notes(self):
        return json.loads(self.notes)

    async def save(self, program_state, version):
        self.states[version] = program_state, self.notes

    async def load(self, version, structure):
        state, self.notes = self.states[version]
        return state


@pytest.mark.parametrize("in_files", [False, True])
def test_users_own_managers_resume_exactly(tmp_path, in_files):
    states = program.FileProgramStateManager(tmp_path) if in_files else OwnNotes()
    for rounds in (5, 8):
        every, even = Totals(), Totals()
        run_training_process(
            *(ADDING, cohort_of, rounds),
            program_state_manager=states,
            metrics_managers=[every, program.PeriodicReleaseManager(even, 2)],
        )
    assert (every.total, even.total) == (36, 20)


def test_the_first_releases_counts_are_read(tmp_path):
    states, seen = program.FileProgramStateManager(tmp_path), []
    states.set_notes(
        {"release_counts": [["FilteringReleaseManager", 1], ["PeriodicReleaseManager", 1]]}
    )
    asyncio.run(states.save(0, 4))
    filtered = program.FilteringReleaseManager(
        program.PeriodicReleaseManager(Calling(seen.append), 2), bool
    )
    run_training_process(
        ADDING, cohort_of, 8, program_state_manager=states, metrics_managers=[filtered]
    )
    assert seen == [5, 7]


def test_a_state_that_grows_resumes(tmp_path):
    vector = tff.TensorType(np.int32, [None])
    start = tff.tensorflow.computation(lambda: {"seen": tf.zeros([0], tf.int32)})

    @tff.tensorflow.computation({"seen": vector}, np.int32)
    def grow(state, item):
        return {"seen": tf.concat([state["seen"], [item]], 0)}, ()

    process = tff.templates.IterativeProcess(start, grow)
    for rounds in (2, 4):
        states = program.FileProgramStateManager(tmp_path)
        state = run_training_process(process, int, rounds, program_state_manager=states)
    assert state["seen"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_ragged_or_sparse_state_that_grows_resumes(tmp_path, is_sparse):
    convert = tf.sparse.from_dense if is_sparse else tf.RaggedTensor.from_tensor
    spec = (tf.SparseTensorSpec if is_sparse else tf.RaggedTensorSpec)([None, None], tf.int32)
    start = tff.tensorflow.computation(lambda: {"seen": convert(tf.constant([[9]]))})

    @tff.tensorflow.computation({"seen": spec}, np.int32)
    def grow(state, item):
        rows = [state["seen"], convert(item[None, None])]
        return {"seen": tf.sparse.concat(0, rows) if is_sparse else tf.concat(rows, 0)}, ()

    process = tff.templates.IterativeProcess(start, grow)
    for rounds in (2, 4, 4):
        states = program.FileProgramStateManager(tmp_path)
        seen = run_training_process(process, int, rounds, program_state_manager=states)["seen"]
    dense = tf.sparse.to_dense(seen) if is_sparse else seen.to_tensor()
    assert dense.numpy().tolist() == [[9], [1], [2], [3], [4]]


def test_a_state_that_grows_at_the_clients_resumes(tmp_path):
    process = types.SimpleNamespace(
        initialize=lambda: [np.zeros(0, np.int32)] * 2,
        next=lambda state, item: ([np.append(x, np.int32(item)) for x in state], ()),
        state_type=tff.FederatedType(tff.TensorType(np.int32, [None]), tff.CLIENTS),
    )
    for rounds in (2, 3):
        states = program.FileProgramStateManager(tmp_path)
        state = run_training_process(process, int, rounds, program_state_manager=states)
    np.testing.assert_equal(state, [[1, 2, 3]] * 2)


@pytest.mark.parametrize("place", ["terminal", "notebook", "pipe"])
def test_progress(monkeypatch, place):
    stream = io.StringIO()
    stream.isatty = lambda: place == "terminal"
    monkeypatch.setattr(sys, "stderr", stream)
    if place == "notebook":
        shell = types.SimpleNamespace(kernel=None)
        monkeypatch.setitem(
            sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell)
        )
    states = OwnStates()
    states.states[1] = 2
    run_training_process(ADDING, cohort_of, 3, program_state_manager=states)
    if place == "pipe":
        assert not stream.getvalue()
    else:
        assert all(s in stream.getvalue() for s in ("1/3", "3/3", "clients/s", "loss=0.625"))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("total_rounds", -1, ValueError),
        ("total_rounds", 2.0, TypeError),
        ("training_selection_fn", [1], TypeError),
        ("rounds_per_evaluation", 0, ValueError),
        ("rounds_per_saving_program_state", 0, ValueError),
        ("metrics_managers", program.MemoryReleaseManager(), TypeError),
        ("metrics_managers", ["metrics.csv"], TypeError),
        ("program_state_manager", "checkpoints", TypeError),
        ("evaluation_fn", lambda state, cohort: 0.5, TypeError),
        ("training_process", types.SimpleNamespace(initialize=int, next=lambda *_: 1), TypeError),
    ],
)
def test_bad_arguments(name, value, error):
    good = {"training_process": ADDING, "training_selection_fn": cohort_of, "total_rounds": 2}
    good |= {**evaluation(1), "program_state_manager": OwnStates()}
    with pytest.raises(error, match=name):
        run_training_process(**{**good, name: value})


def test_what_would_be_lost_is_refused():
    with pytest.raises(TypeError, match="evaluation_selection_fn"):
        run_training_process(ADDING, cohort_of, 1, evaluation_fn=max)
    process = types.SimpleNamespace(initialize=int, next=lambda *_: (0, {"round_number": 0}))
    with pytest.raises(ValueError, match="round_number"):
        run_training_process(process, cohort_of, 1)


@pytest.mark.parametrize(
    ("replace", "cohorts"),
    [
        (False, [[78, 76, 73, 34], [39, 37, 18, 80], [30, 58, 4, 6]]),
        (True, [[38, 4, 84, 33], [74, 82, 55, 57], [94, 83, 72, 13]]),
    ],
)
def test_seeded_sampling_gives_tffs_cohorts_in_any_order(replace, cohorts):
    for seed, order in itertools.product((7, np.int64(7)), ([0, 1, 1000], [1000, 1, 0, 1])):
        sample = build_uniform_sampling_fn(range(100), replace, seed)
        assert {n: sample(n, 4) for n in order} == dict(zip((0, 1, 1000), cohorts, strict=True))


def test_sampling_is_uniform_and_keeps_items_as_they_are():
    items = ["a\0", 1, (2, 3), None]
    sample = build_uniform_sampling_fn(items, random_seed=0)
    counts = collections.Counter(item for n in range(400) for item in sample(n, 2))
    assert set(counts) == set(items) and all(160 < count < 240 for count in counts.values())
    with pytest.raises(ValueError, match="at most 4"):
        sample(0, 5)


def test_sampling_at_its_limits():
    assert len(build_uniform_sampling_fn(range(9), random_seed=2**32 - 1)(1, 9)) == 9
    with pytest.raises(ValueError, match=r"below 2\*\*32"):
        build_uniform_sampling_fn(range(9), random_seed=2**32)
    with pytest.raises(ValueError, match="at most 100,000,000"):
        build_uniform_sampling_fn(range(9), replace=True)(1, 100_000_001)


@pytest.mark.slow
def test_sampling_from_the_largest_population_that_is_shuffled():
    first = np.random.RandomState(3).randint(1, 2**31 - 2)
    shuffled = np.random.RandomState(first).permutation(10_000_000)[:3].tolist()
    assert build_uniform_sampling_fn(range(10_000_000), random_seed=3)(0, 3) == shuffled
    assert len(set(build_uniform_sampling_fn(range(10_000_001), random_seed=3)(0, 3))) == 3


def test_sampling_from_a_huge_range():
    seeded = build_uniform_sampling_fn(range(10**12), random_seed=1)
    assert seeded(3, 50) == seeded(3, 50) != seeded(4, 50)
    unseeded = build_uniform_sampling_fn(range(10**12))
    assert unseeded(3, 50) != unseeded(3, 50)
