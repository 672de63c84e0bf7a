import collections
import datetime
import logging
import shutil
import time
from asyncio import run

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from fedcore import program
from fedcore.structure import Struct
from program.checkpoints.states import Point, Weights
from program.release.outputs import events
from structure.nests import chain, in_list


def keys_passed(wrap, count=7):
    memory = program.MemoryReleaseManager()
    manager = wrap(memory)
    for key in range(10, 10 + count):
        run(manager.release(key, key))
    return list(memory.values())


def test_memory_keeps_its_own_containers():
    memory, value = program.MemoryReleaseManager(), {"a": [1]}
    run(memory.release(value, "k"))
    value["a"].append(2)
    memory.values().clear()
    assert memory.values() == {"k": {"a": [1]}}
    with pytest.raises(TypeError, match="key"):
        run(memory.release(1, []))
    memory.remove_all()
    assert not memory.values()


def test_logging(caplog):
    with caplog.at_level(logging.INFO, "fedcore.program"):
        run(program.LoggingReleaseManager().release({"a": "%s"}, 0))
    assert caplog.messages == ["Released under key 0: {'a': '%s'}"]


def test_wrappers_count_releases_not_keys():
    assert keys_passed(lambda m: program.PeriodicReleaseManager(m, 3)) == [12, 15]
    assert keys_passed(lambda m: program.DelayedReleaseManager(m, 6)) == [15, 16]


def test_periodic_by_time(monkeypatch):
    memory, now = program.MemoryReleaseManager(), 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    manager = program.PeriodicReleaseManager(memory, datetime.timedelta(seconds=10))
    for now in (4, 11, 20, 21):
        run(manager.release(0, now))
    assert list(memory.values()) == [11, 21]


def test_a_group_finishes_before_it_reports_a_failure(tmp_path):
    memory, table = program.MemoryReleaseManager(), program.CSVFileReleaseManager(tmp_path / "m")
    with pytest.raises(TypeError, match="key"):
        run(program.GroupingReleaseManager([table, memory]).release(1, "k"))
    assert memory.values() == {"k": 1}


def test_filtering():
    memory = program.MemoryReleaseManager()
    kept = {("a", 1), ("s", "y"), ("p", "x"), ("p", "y"), ("w",), ("q", "x")}
    manager = program.FilteringReleaseManager(memory, kept.__contains__)
    whole = {"p": Point(1, 2), "w": Weights(1, 2)}
    run(manager.release({"a": (1, 2), "b": [3], "s": Struct.named(x=1, y=2), **whole}, 1))
    run(manager.release({"b": 1}, 2))
    assert memory.values() == {1: {"a": (2,), "s": Struct.named(y=2), **whole}}
    with pytest.raises(program.NotFilterableError, match=r"drops \['y'\]"):
        run(manager.release({"q": Point(1, 2)}, 3))


@pytest.mark.parametrize(
    ("wrap", "error"),
    [
        (lambda m: program.PeriodicReleaseManager(m, 0), ValueError),
        (lambda m: program.PeriodicReleaseManager(m, datetime.timedelta(0)), ValueError),
        (lambda m: program.DelayedReleaseManager(m, 0), ValueError),
        (lambda m: program.GroupingReleaseManager([]), ValueError),
        (lambda m: program.GroupingReleaseManager([m, 1]), TypeError),
        (lambda m: program.FilteringReleaseManager(m, None), TypeError),
    ],
)
def test_bad_arguments(wrap, error):
    with pytest.raises(error, match=": expected "):
        keys_passed(wrap)


def test_tensorboard_reads_scalars_and_histograms(tmp_path):
    value = {
        "train": {"loss": tf.constant(0.5), "half": ml_dtypes.bfloat16(2), "done": True},
        "norms": np.array([1, 2, np.nan, 4]),
        "large": 1e300,
        "text": "1",
        "none": None,
        "empty": np.zeros(0),
        "complex": 1j,
    }
    run(program.TensorBoardReleaseManager(tmp_path / "new").release(value, 3))
    reader = EventAccumulator(str(tmp_path / "new")).Reload()
    scalars = {"train/loss": 0.5, "train/half": 2, "train/done": 1, "large": np.inf}
    assert set(reader.PluginTagToContent("scalars")) == set(scalars)
    assert set(reader.PluginTagToContent("histograms")) == {"norms", "empty"}
    read = {tag: value for step, tag, value in events(tmp_path / "new") if step == 3}
    assert scalars.items() <= read.items()
    assert sum(count for _, _, count in read["norms"]) == 3


def test_tensorboard_replaces_only_what_is_repeated(tmp_path):
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        tf.summary.scalar("a", 9, step=9)
    first = program.TensorBoardReleaseManager(tmp_path)
    for step in (1, 2, 3):
        run(first.release({"a": 1}, step))
        run(first.release({"b": 1}, step))
    run(program.TensorBoardReleaseManager(tmp_path).release({"a": 2}, 2))
    assert sorted(events(tmp_path)) == [
        *[(1, "a", 1), (1, "b", 1), (2, "a", 2), (2, "b", 1), (3, "b", 1), (9, "a", 9)]
    ]


@pytest.mark.parametrize("starts", [[3], [5], [6], [4, 2, 2]])
def test_a_running_tensorboard_shows_resumed_steps_once(tmp_path, starts):
    def shown(board):
        return {
            tag: [(e.step, tf.make_ndarray(e.tensor_proto).item()) for e in board.Tensors(tag)]
            for tag in board.Reload().Tags()["tensors"]
        }

    running, table = EventAccumulator(str(tmp_path)), collections.defaultdict(dict)
    for attempt, start in enumerate([1, *starts]):
        manager = program.TensorBoardReleaseManager(tmp_path)
        for step in range(start, 7 if attempt else 6):
            tags = ["loss", "size", *["even"] * (step % 2 == 0), *["first run"] * (attempt == 0)]
            run(manager.release(dict.fromkeys(tags, attempt), step))
            for tag in tags:
                table[tag] = {s: v for s, v in table[tag].items() if s < step} | {step: attempt}
            expected = {tag: list(steps.items()) for tag, steps in table.items()}
            assert shown(running) == expected
    assert shown(EventAccumulator(str(tmp_path))) == expected


def test_an_event_file_cut_at_any_byte_is_continued(tmp_path):
    manager = program.TensorBoardReleaseManager(tmp_path)
    run(manager.release({"a": 1, "b": 1}, 1))
    (path,) = tmp_path.iterdir()
    start = path.stat().st_size
    run(manager.release({"a": 2, "b": 2}, 2))
    whole, expected = path.read_bytes(), events(tmp_path)
    for size in range(start, len(whole) + 1):
        for old in tmp_path.iterdir():
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        path.write_bytes(whole[:size])
        run(program.TensorBoardReleaseManager(tmp_path).release({"a": 2, "b": 2}, 2))
        assert events(tmp_path) == expected


@pytest.mark.parametrize("place", [7, 12], ids=["length", "body"])
def test_damage_in_an_event_file_takes_no_later_record_with_it(tmp_path, place):
    manager = program.TensorBoardReleaseManager(tmp_path)
    run(manager.release({"a": 1}, 1))
    (path,) = tmp_path.iterdir()
    start = path.stat().st_size
    for step in (2, 3):
        run(manager.release({"b": 1}, step))
    damaged = bytearray(path.read_bytes())
    damaged[start + place] = 0xFF
    path.write_bytes(damaged)
    run(program.TensorBoardReleaseManager(tmp_path).release({"a": 2}, 1))
    assert path.read_bytes().endswith(damaged[start:]) and path.stat().st_size < len(damaged)


def test_a_refused_release_removes_no_events(tmp_path):
    steps = -(2**63), 2**63 - 1
    first, second = (program.TensorBoardReleaseManager(tmp_path) for _ in range(2))
    for step in steps:
        run(first.release({"a": 1}, step))
    for step in (steps[0] - 1, steps[1] + 1):
        with pytest.raises(ValueError, match="key: expected an int64"):
            run(second.release({"a": 2}, step))
    with pytest.raises(ValueError, match="surrogate"):
        run(second.release({"a": 2, "\ud800": 2}, 0))
    assert events(tmp_path) == [(step, "a", 1) for step in steps]


@pytest.mark.parametrize(
    "progress", [3, {"count": "3", "managers": []}, {"count": 1, "managers": [1]}]
)
def test_damaged_counts_are_refused(progress):
    manager = program.DelayedReleaseManager(program.MemoryReleaseManager(), 2)
    with pytest.raises(ValueError, match="counts of releases"):
        manager.resume(3, progress)


def test_the_depth_of_metrics_is_limited(tmp_path):
    deepest = chain(100, in_list)
    for manager in (
        program.FilteringReleaseManager(program.LoggingReleaseManager(), bool),
        program.MemoryReleaseManager(),
        program.CSVFileReleaseManager(tmp_path / "metrics.csv"),
        program.TensorBoardReleaseManager(tmp_path),
    ):
        run(manager.release(deepest, 1))
        with pytest.raises(ValueError, match="at most 100 levels"):
            run(manager.release([deepest], 2))
