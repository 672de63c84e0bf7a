import collections
import enum
import io
import json
import os
import pathlib
import random
import stat
import subprocess
import sys
import types
import zipfile
from asyncio import run

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.program import FileProgramStateManager
from fedcore.structure import Struct, StructureError
from program.checkpoints.states import (
    LEAVES,
    Optimizer,
    Point,
    Weights,
    assert_identical,
    version_one_state,
)

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


def round_trip(folder, state, structure=None):
    run(FileProgramStateManager(folder).save(state, 1))
    return run(FileProgramStateManager(folder).load(1, state if structure is None else structure))


def state_of(version):
    return {"w": np.full(3, version, np.float32), "name": f"round {version}"}


def saved(folder, versions, **options):
    manager = FileProgramStateManager(folder, **options)
    for version in versions:
        run(manager.save(state_of(version), version))
    return manager


def random_nest(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(LEAVES)
    a, b = random_nest(rng, depth - 1), random_nest(rng, depth - 1)
    mappings = [{"z": a, "a/b": b}, collections.OrderedDict(q=a), {0: a, "0": b, (1, b"x"): None}]
    records = [Point(a, b), Weights(a, b), Optimizer(a, b), Struct([("n", a), (None, b)])]
    return rng.choice([[a, b], (a, [], {}), *mappings, *records])


@pytest.mark.parametrize("index", range(len(LEAVES)))
def test_a_leaf_comes_back_as_it_went_in(tmp_path, index):
    assert_identical(round_trip(tmp_path, LEAVES[index]), LEAVES[index])


def test_nests_come_back_as_they_went_in(tmp_path):
    for seed in range(40):
        state = random_nest(random.Random(seed), 4)
        assert_identical(round_trip(tmp_path / str(seed), state), state)


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
def test_variable_width_strings(tmp_path):
    state = np.array([["a\0", "\xe9"]], "T")
    assert_identical(round_trip(tmp_path, state), state)


def test_tensors_come_back_as_tensors(tmp_path):
    state = [
        *(tf.constant([1.5], tf.bfloat16), tf.constant(b"a\0"), tf.constant([[b"\0"]])),
        *(tf.zeros([0], tf.string), tf.Variable(3, dtype=tf.int64)),
    ]
    for loaded, given in zip(round_trip(tmp_path, state), state, strict=True):
        assert isinstance(loaded, tf.Tensor) and loaded.dtype == given.dtype
        assert_identical(loaded.numpy(), given.numpy())
    ragged = tf.ragged.constant([[1], [2, 3]])
    assert round_trip(tmp_path / "ragged", ragged).to_list() == [[1], [2, 3]]


@pytest.mark.parametrize("shape", [[None], None])
def test_a_variable_of_open_shape(tmp_path, shape):
    saved, like = (tf.Variable([b"a"] * size, shape=tf.TensorShape(shape)) for size in (3, 1))
    assert round_trip(tmp_path, saved, like).numpy().tolist() == [b"a"] * 3


def test_records(tmp_path):
    aligned = np.ones(2, np.dtype([("a", "i1"), ("b", "f8", 2)], align=True))
    state = [aligned, aligned[0], np.rec.array([(1, 2.0)])]
    for loaded, given in zip(round_trip(tmp_path, state), state, strict=True):
        assert loaded.dtype == given.dtype and (loaded == given).all()


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_the_size_of_a_record_dtype_is_limited(tmp_path):
    longest, longer = (np.ones((1,) * 32, [("\u91cd" * n, "i1")]) for n in (8987, 8988))
    assert_identical(round_trip(tmp_path, longest), longest)
    with pytest.raises(TypeError, match="at most 9,000 characters, found 9,001"):
        run(FileProgramStateManager(tmp_path).save(longer, 2))


def test_values_come_from_the_file_and_classes_from_the_structure(tmp_path):
    state = {"b": np.int64(4), "a": [b"x", np.ones(5)], "d": {"k": 1.5}}
    structure = types.MappingProxyType(
        {
            "a": ("", tff.TensorType(np.float64, [None])),
            "b": 0,
            "d": collections.defaultdict(list, k=np.float32(0)),
        }
    )
    loaded = round_trip(tmp_path, state, structure)
    expected = {**state, "a": (b"x", np.ones(5)), "d": collections.defaultdict(list, k=1.5)}
    assert_identical(dict(loaded), expected)
    assert loaded["d"].default_factory is list and loaded["a"][1].flags.writeable


def test_an_iterator_goes_on_where_it_was(tmp_path):
    source = tff.program.DatasetDataSource([tf.data.Dataset.range(n) for n in range(9)], seed=1)
    iterator = source.iterator()
    iterator.select(4)
    (loaded,) = round_trip(tmp_path, [iterator], [source.iterator()])
    assert [len(list(d)) for d in loaded.select(6)] == [len(d) for d in iterator.select(6)]


def test_the_version_one_fixture_opens():
    loaded, version = run(FileProgramStateManager(FIXTURES).load_latest(version_one_state()))
    assert version == 1
    assert_identical(loaded, version_one_state())


def test_numpy_opens_a_checkpoint(tmp_path):
    saved(tmp_path, [2])
    with np.load(tmp_path / "program_state_2.npz", allow_pickle=False) as file:
        entry = dict(json.loads(file["manifest.json"])["state"]["fields"])["w"]
        assert file[str(entry["arrays"][0])].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "leaf",
    [
        *({1}, object(), np.array([1, None]), np.ma.array([1]), enum.IntEnum("E", "A").A),
        *({len: 1}, {float("nan"): 1, float("nan"): 2}, tf.constant([1], tf.qint8)),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_path(tmp_path, leaf):
    with pytest.raises(TypeError, match=r"program_state, a\[1\]: expected"):
        run(FileProgramStateManager(tmp_path).save({"a": [0, leaf]}, 0))
    assert not os.listdir(tmp_path)


def test_depth_is_limited(tmp_path):
    state = 1
    for _ in range(100):
        state = [state]
    assert round_trip(tmp_path, state) == state
    cycle = []
    cycle.extend([cycle, cycle])
    for bad in ([state], cycle):
        with pytest.raises(ValueError, match="at most 100 levels"):
            run(FileProgramStateManager(tmp_path).save(bad, 2))


def test_missing_and_existing_versions(tmp_path):
    manager = FileProgramStateManager(tmp_path / "new" / "folder")
    assert run(manager.get_versions()) is None
    assert run(manager.load_latest(0)) == (None, 0)
    run(manager.save(5, np.int32(10)))
    with pytest.raises(tff.program.ProgramStateExistsError):
        run(manager.save(6, 10))
    with pytest.raises(tff.program.ProgramStateNotFoundError):
        run(manager.load(9, 0))
    assert run(manager.load_latest(0)) == (5, 10)
    run(manager.remove_all())
    assert run(manager.get_versions()) is None


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 8, 9, 10, 11]),
        ({"keep_total": 3, "keep_first": False}, [9, 10, 11]),
        ({"keep_total": 0}, list(range(1, 12))),
        ({"keep_total": 0, "keep_every_k": 3}, [1, 3, 6, 9, 11]),
        ({"keep_total": 3, "keep_every_k": 3}, [1, 9, 11]),
        ({"keep_total": 2, "keep_every_k": 4, "keep_first": False}, [8, 11]),
        ({"keep_total": 1, "keep_first": False}, [11]),
        ({"keep_total": 1}, [1, 11]),
    ],
)
def test_pruning(tmp_path, options, kept):
    assert run(saved(tmp_path, range(1, 12), **options).get_versions()) == kept


def test_pruning_keeps_the_last_good_checkpoint(tmp_path):
    (tmp_path / "program_state_9.npz").write_bytes(b"damaged")
    manager = saved(tmp_path, [1, 2], keep_total=1, keep_first=False)
    with pytest.warns(UserWarning, match="program_state_9.npz is damaged"):
        assert run(manager.load_latest(state_of(0)))[1] == 2


def test_stray_files_are_left_alone(tmp_path):
    names = ["notes.txt", "program_state_07.npz", "program_state_8.npz.bak", "other_9.npz", "a.tmp"]
    for name in names:
        (tmp_path / name).write_text("mine")
    (tmp_path / "program_state_99.npz").mkdir()
    manager = saved(tmp_path, [1, 2], keep_total=1, keep_first=False)
    assert run(manager.get_versions()) == [2]
    run(manager.remove_all())
    assert sorted(os.listdir(tmp_path)) == sorted([*names, "program_state_99.npz"])


def test_tffs_checkpoints_are_not_taken_for_an_empty_folder(tmp_path):
    (tmp_path / "program_state_3").mkdir()
    (tmp_path / "program_state_3" / "saved_model.pb").touch()
    with pytest.raises(ValueError, match="SavedModels"):
        run(FileProgramStateManager(tmp_path).load_latest(0))


def test_the_file_is_synced_before_it_is_named_and_the_folder_after(tmp_path, monkeypatch):
    seen = []

    def note(descriptor):
        is_named = (tmp_path / "program_state_1.npz").exists()
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), is_named))

    monkeypatch.setattr(os, "fsync", note)
    saved(tmp_path, [1])
    assert seen == [(False, False), (True, True)]


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, full_disk):
    manager = saved(tmp_path, [1], keep_total=1, keep_first=False)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for size in (0, 100, 50_000, 80_100):
        with pytest.raises(OSError, match="program_state_2"), full_disk(size):
            run(manager.save(np.ones(10_000), 2))
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_damage_never_gives_a_wrong_state(tmp_path, stride):
    manager = saved(tmp_path, [1, 2])
    path = tmp_path / "program_state_2.npz"
    good, rng = path.read_bytes(), random.Random(0)
    cut = [good[:size] for size in range(0, len(good), 7 * stride)]
    flipped = [
        good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :]
        for at in range(0, len(good), stride)
    ]
    zeroed = [good[:at] + bytes(64) + good[at + 64 :] for at in range(0, len(good), 64)]

    async def check(data, record):
        path.write_bytes(data)
        record.clear()
        state, version = await manager.load_latest(state_of(0))
        assert_identical(state, state_of(version))
        assert len(record) == 2 - version
        return version

    async def check_all(record):
        assert {await check(data, record) for data in flipped + zeroed} == {1, 2}
        assert {await check(data, record) for data in cut} == {1}

    with pytest.warns(UserWarning, match="program_state_2.npz is damaged") as record:
        run(check_all(record))
    with pytest.raises(ValueError, match="damaged"):
        run(manager.load(2, state_of(0)))
    run(manager.save(state_of(2), 2))
    assert path.read_bytes() == good


def claiming(shape, dtype="<f4"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("manifest.json", b'"state"', b'"other"'),
        ("manifest.json", b'"notes": {}', b'"notes": 1'),
        ("manifest.json", b'"format_version": 1', b'"format_version": "1"'),
        ("manifest.json", b'"name"', b'"w"'),
        ("manifest.json", b'"arrays": [0]', b'"arrays": [2]'),
        ("0.npy", b"<f4", b"<i4"),
        pytest.param("0.npy", None, claiming((2**50,)), id="huge"),
        pytest.param("2.npy", None, claiming((2**50, 0), "<i8"), id="huge and empty"),
        ("2.npy", b"\n\x07", b"\n\x06"),
        ("compressed", None, None),
    ],
)
def test_damage_behind_true_checksums_is_found(tmp_path, member, old, new):
    manager, path = saved(tmp_path, [1, 2]), tmp_path / "program_state_2.npz"
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    method = zipfile.ZIP_DEFLATED if member == "compressed" else zipfile.ZIP_STORED
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(old or data, new) if name == member else data)
    with pytest.warns(UserWarning, match="program_state_2.npz is damaged"):
        assert run(manager.load_latest(state_of(0)))[1] == 1
    run(manager.save(state_of(2), 2))


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_lost_progress_is_not_taken_for_a_new_run(tmp_path):
    manager = FileProgramStateManager(tmp_path)
    (tmp_path / "program_state_0.npz").touch()
    assert run(manager.load_latest(0)) == (None, 0)
    (tmp_path / "program_state_4.npz").touch()
    with pytest.raises(ValueError, match="Every checkpoint"):
        run(manager.load_latest(0))


def test_another_structure_is_refused_not_skipped(tmp_path):
    manager = FileProgramStateManager(tmp_path)
    old = {"m": {"w": np.ones(2), "b": np.ones(1)}, "gone": 1, "n": 1, "s": [1], "o": None}
    new = {"m": {"w": np.ones(3), "b": np.ones(1, "f4")}, "new": 1, "n": 1.0, "s": 1, "o": 1}
    run(manager.save(old, 1))
    run(manager.save(new, 2))
    with pytest.raises(StructureError) as raised:
        run(manager.load_latest(old))
    assert {d.path: d.kind for d in raised.value.differences} == {
        ("m", "w"): "shape",
        ("m", "b"): "dtype",
        ("gone",): "missing",
        ("new",): "extra",
        ("n",): "dtype",
        ("s",): "container",
        ("o",): "leaf",
    }
    assert "m.w: shape: expected [2], found [3]" in str(raised.value)


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    manager = saved(tmp_path, [1])
    with zipfile.ZipFile(tmp_path / "program_state_2.npz", "w") as archive:
        archive.writestr("manifest.json", '{"format": "fedcore-checkpoint", "format_version": 3}')
    for call in (manager.load_latest(state_of(0)), manager.save(state_of(2), 2)):
        with pytest.raises(ValueError, match="format version 3: a newer fedcore"):
            run(call)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("root_dir", "", ValueError),
        ("root_dir", "gs://bucket/run", ValueError),
        ("root_dir", None, TypeError),
        ("prefix", "a/b", ValueError),
        ("prefix", 1, TypeError),
        ("keep_total", 1.5, TypeError),
        ("keep_first", None, TypeError),
        ("keep_every_k", 0, ValueError),
    ],
)
def test_bad_arguments(tmp_path, name, value, error):
    with pytest.raises(error, match=name):
        FileProgramStateManager(**{"root_dir": tmp_path, name: value})


@pytest.mark.slow
def test_checkpoints_and_csv_files_need_no_tensorflow(tmp_path):
    code = """if True:
        import asyncio, sys
        import fedcore as tff
        states = tff.program.FileProgramStateManager(sys.argv[1])
        asyncio.run(states.save([1.5], 1))
        assert asyncio.run(states.load(1, [0.0])) == [1.5]
        asyncio.run(tff.program.CSVFileReleaseManager(sys.argv[1] + "/m.csv").release({"a": 1}, 1))
        tff.simulation.run_training_process
        assert "tensorflow" not in sys.modules
        sys.modules["tensorboard"] = None
        tff.program.TensorBoardReleaseManager(sys.argv[1])
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert "needs the extra `fedcore[tensorboard]`" in done.stderr.splitlines()[-1]
