"""`fedcore validate`, on files that the formats' own libraries wrote."""

import asyncio
import io
import json
import os
import pathlib
import random
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import fedcore as tff
from fedcore.__main__ import main

GOOD = {"w": np.ones((3, 2), np.float32), "n": np.arange(4)}
WRITERS = {
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "small.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "npy": lambda path, arrays: np.save(path, arrays["w"]),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status = main(["validate", "--json", *arguments])
        printed = json.loads(capsys.readouterr().out)
        assert status == (not printed["ok"]) == bool(printed["failed"])
        found = {}
        for group in printed["groups"]:
            for name in group["candidates"]:
                found.setdefault(pathlib.Path(name).name.partition(".")[0], []).append(group)
        return found

    return run


def kinds(found):
    return {name: [group["kind"] for group in groups] for name, groups in found.items()}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_folder_of_files(suffix, check):
    os.makedirs("all/deeper")
    os.symlink("..", "all/deeper/loop")
    changes = {"good": GOOD["w"], "turned": GOOD["w"].T.copy(), "wide": GOOD["w"].astype("f8")}
    for name, w in {**changes, "deeper/nan": GOOD["w"] * np.nan}.items():
        WRITERS[suffix](f"all/{name}.{suffix}", {**GOOD, "w": w})
    whole = pathlib.Path(f"all/good.{suffix}").read_bytes()
    for name, data in {"cut": whole[:-3], "empty": b"", "text": b"hello" * 99}.items():
        pathlib.Path(f"all/{name}.{suffix}").write_bytes(data)
    pathlib.Path("all/notes.txt").touch()
    os.mkfifo(f"all/pipe.{suffix}")
    os.symlink("nowhere", f"all/link.{suffix}")
    unreadable = {name: ["unreadable"] for name in ("cut", "empty", "text", "pipe", "link")}
    expected = {"turned": ["shape"], "wide": ["dtype"], **unreadable}
    assert kinds(check(f"all/good.{suffix}", "all")) == expected
    assert kinds(check("--finite", f"all/good.{suffix}", "all")) == expected | {
        "nan": ["non_finite"]
    }
    assert check(f"all/good.{suffix}", f"all/good.{suffix}") == {}


def test_formats_compare_with_one_another(check):
    np.savez("a.npz", **GOOD)
    safetensors.numpy.save_file(GOOD, "b.safetensors")
    safetensors.numpy.save_file({"w": GOOD["w"], "v": GOOD["n"]}, "c.safetensors")
    assert kinds(check("a.npz", "b.safetensors", "c.safetensors")) == {"c": ["missing", "extra"]}


def test_checkpoints(check):
    def state(w=1.0, rate=0.5, step=1, rows=2):
        source = tff.program.ClientIdDataSource(["a", "b"]).iterator()
        weights = [np.full(rows, w, ml_dtypes.bfloat16), np.array(["a", "bc"], object)]
        return {"weights": weights, "rate": rate, "step": step, (1, 2): None, "cohorts": source}

    manager = tff.program.FileProgramStateManager("run", "v", keep_total=0)
    states = [
        state(),
        state(2, 1.0, 9),
        state(np.nan),
        state(rate=np.inf),
        state(step=None, rows=3),
    ]
    for version, item in enumerate(states):
        asyncio.run(manager.save(item, version))
    assert kinds(check("run/v0.npz", "run")) == {"v4": ["leaf", "shape"]}
    found = check("--finite", "run/v0.npz", "run")
    assert [found[name][0]["path"] for name in ("v2", "v3")] == [["weights", 0], ["rate"]]
    assert "v1" not in found


def test_a_released_checkpoint_matches_itself(check):
    stored = str(
        pathlib.Path(__file__).parents[1] / "program/checkpoints/fixtures/program_state_1.npz"
    )
    assert check(stored, stored) == {}


def test_nothing_is_unpickled(check):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    np.save("good.npy", np.ones(1))
    np.save("a.npy", np.array([Trap()]))
    np.savez("b.npz", w=np.array([Trap()]))
    found = check("--finite", "good.npy", "a.npy", "b.npz")
    assert ["pickled" in found[name][0]["found"] for name in "ab"] == [True, True]
    assert not os.path.exists("sprung")


def test_absurd_sizes_are_refused(check):
    np.save("good.npy", np.ones(1))
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**9)}
    np.lib.format.write_array_header_1_0(header, claim)
    pathlib.Path("a.npy").write_bytes(header.getvalue())
    pathlib.Path("b.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff")
    os.truncate("b.npy", 5 << 30)
    with zipfile.ZipFile("c.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    pathlib.Path("d.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    assert kinds(check("--finite", "good.npy", ".")) == {name: ["unreadable"] for name in "abcd"}


def test_values_are_read_only_on_request(check):
    np.savez("good.npz", w=np.ones(100_000))
    data = bytearray(pathlib.Path("good.npz").read_bytes())
    data[500_000] ^= 1
    pathlib.Path("flipped.npz").write_bytes(data)
    assert check("good.npz", "flipped.npz") == {}
    assert "CRC" in check("--finite", "good.npz", "flipped.npz")["flipped"][0]["found"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_any_damage_gives_a_report(suffix, check):
    WRITERS[suffix](f"good.{suffix}", GOOD)
    rng, whole = random.Random(0), pathlib.Path(f"good.{suffix}").read_bytes()
    for number in range(200):
        data = bytearray(whole)
        for _ in range(3):
            data[rng.randrange(len(data))] = rng.randrange(256)
        pathlib.Path(f"{number}.{suffix}").write_bytes(data)
    assert len(check("--finite", f"good.{suffix}", ".")) > 100


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        (["validate", "good.npy"], "PATH"),
        (["validate", "good.npy", "absent.npy"], "absent.npy"),
        (["diff", "absent.npy", "good.npy"], "absent.npy"),
        (["diff", "good.npy", "good.npy", "--atol", "nan"], "atol: expected"),
        (["validate", "empty", "good.npy"], "reference empty cannot be read: it has no weights"),
        (["validate", "model\x1b.txt", "good.npy"], r"model\x1b.txt cannot be read"),
    ],
)
def test_misuse(arguments, words, capsys):
    np.save("good.npy", np.ones(1))
    os.mkdir("empty")
    pathlib.Path("model\x1b.txt").touch()
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capsys.readouterr().err


def test_as_a_program_it_prints_names_as_text_and_loads_no_tensorflow():
    np.savez("good.npz", w=np.ones(1))
    np.savez(os.fsdecode(b"\x1b[2J\xff\xc3\xa9.npz"), **{"\x1b]0;title\x07": np.ones(1)})
    command = [sys.executable, "-X", "importtime", "-m", "fedcore", "validate", "good.npz", "."]
    plain = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=plain)
    assert done.returncode == 1 and "1 of 2" in done.stdout
    assert done.stdout.replace("\n", "").isprintable() and r"\x1b[2J\udcff\xe9" in done.stdout
    assert not [line for line in done.stderr.splitlines() if line.endswith(" tensorflow")]
    script = pathlib.Path(sys.executable).with_name("fedcore")
    assert "exit status" in subprocess.check_output([script, "validate", "--help"], text=True)
