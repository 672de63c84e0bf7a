"""Checkpoints as folders and in each format, written by the formats' own libraries."""

import asyncio
import io
import json
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import zipfile

import gguf
import h5py
import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict

import fedcore as tff
from fedcore import structure as st
from fedcore.__main__ import main
from fedcore.runtime.values import frozen
from fedcore.structure import values

W = np.arange(192, dtype="f4").reshape(3, 64) % 16
GOOD = {"a.w": W, "b.w": W[0] + 1, "n": np.arange(3, dtype="i4")}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(values, "PIECE_ELEMENTS", 40)
    yield
    assert not os.path.exists("sprung")


def tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


def save_h5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)


def save_gguf(path, arrays, raw_dtype=None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    for name, array in arrays.items():
        writer.add_tensor(name, array, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_folder(path, arrays=GOOD, **options):
    os.makedirs(path, exist_ok=True)
    save_torch_state_dict(tensors(arrays), path, **options)
    pathlib.Path(path, "config.json").write_text('{"width": 64, "eps": 1e-12, "sizes": [1, 2]}')


WRITERS = {
    "safetensors": lambda path, x: safetensors.torch.save_file(tensors(x), path),
    "pt": lambda path, x: torch.save(tensors(x), path),
    "old.bin": lambda path, x: torch.save(tensors(x), path, _use_new_zipfile_serialization=False),
    "npz": lambda path, x: np.savez(path, **x),
    "f.npz": lambda path, x: np.savez(path, **{k: np.asfortranarray(v) for k, v in x.items()}),
    "z.npz": lambda path, x: np.savez_compressed(path, **{k: v.T.copy().T for k, v in x.items()}),
    "h5": save_h5,
    "z.h5": lambda path, x: save_h5(path, x, compression="gzip", fletcher32=True),
    "gguf": save_gguf,
    "shards": lambda path, x: save_folder(path, x, max_shard_size=300),
    "bin-shards": lambda path, x: save_folder(
        path, x, max_shard_size=300, safe_serialization=False
    ),
}
WRITERS["old.bin"](old := io.BytesIO(), {})
try:
    torch.load(io.BytesIO(old.getvalue()), weights_only=True)
except pickle.UnpicklingError:  # Later versions of PyTorch no longer read that format safely.
    del WRITERS["old.bin"]


def faults(reference, candidates, **options):
    found = {}
    for group in st.validate(reference, candidates, check_finite=True, **options).groups:
        for name in group.candidates or ["reference"]:
            found.setdefault(name, []).append(f"{group.difference}")
    return {name: "; ".join(words) for name, words in found.items()}


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_back_what_was_written(suffix):
    good, bad, far = (f"{name}.{suffix}" for name in ("good", "bad", "far"))
    for path, last in (good, W[-1, -1]), (bad, np.nan), (far, W[-1, -1] + 3):
        WRITERS[suffix](
            path, {**GOOD, "a.w": np.append(W.flat[:-1], last).astype("f4").reshape(3, 64)}
        )
    opened = st.open_checkpoint(good)
    assert sorted(opened) == sorted(GOOD) and tuple(opened["a.w"].shape) == (3, 64)
    for name, array in GOOD.items():
        np.testing.assert_array_equal(opened[name], array, strict=True)
    assert st.compare(GOOD, good).ok
    assert [(d.path, d.max_error, d.count) for d in st.compare(good, far).differences] == [
        (("a.w",), 3, 1)
    ]
    report = st.validate(
        GOOD, [tensors(GOOD), opened, far, bad], check_duplicates=True, keep_norms=True
    )
    assert [(g.difference.kind, g.candidates) for g in report.groups] == [
        ("non_finite", (3,)),
        ("duplicate", (1,)),
    ]
    assert report.norms[1] == pytest.approx(np.hypot(np.linalg.norm(W), np.linalg.norm(W[0] + 1)))


@pytest.mark.parametrize("suffix", [name for name in WRITERS if "shards" not in name])
def test_a_file_that_is_cut_short_is_a_finding(suffix):
    WRITERS[suffix](f"good.{suffix}", GOOD)
    whole = pathlib.Path(f"good.{suffix}").read_bytes()
    lengths = [0, 5, 30, len(whole) // 2, len(whole) - 40]
    for length in lengths:
        pathlib.Path(f"{length}.{suffix}").write_bytes(whole[:length])
    report = st.validate(f"good.{suffix}", ".")
    assert report.failed == tuple(f"./{length}.{suffix}" for length in lengths)


@pytest.mark.parametrize("suffix", ["pt", "npz", "sums.h5"])
def test_every_checksum_is_verified(suffix):
    write = WRITERS.get(suffix, lambda path, x: save_h5(path, x, fletcher32=True))
    arrays = {"w": W, "n": np.full(50_000, 0x41414141, "i4")}
    write(f"good.{suffix}", arrays)
    data = bytearray(pathlib.Path(f"good.{suffix}").read_bytes())
    data[data.rindex(b"A" * 64)] ^= 1
    pathlib.Path(f"bad.{suffix}").write_bytes(data)
    assert st.validate(arrays, ".").ok and list(faults(arrays, ".")) == [f"./bad.{suffix}"]
    assert list(faults(arrays, iter([arrays, st.open_checkpoint(f"bad.{suffix}")]))) == [1]
    assert not st.compare(f"bad.{suffix}", f"bad.{suffix}").ok


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_narrow_floats(dtype):
    for name, value in ("good", 2.0), ("bad", np.nan):
        narrow = {"w": torch.tensor([1.0, value]).to(getattr(torch, dtype))}
        safetensors.torch.save_file(narrow, f"{name}.safetensors")
        torch.save(narrow, f"{name}.pt")
    if not hasattr(ml_dtypes, dtype):
        pytest.skip("the oldest TensorFlow holds ml_dtypes back")
    reference = {"w": np.array([1, 2], getattr(ml_dtypes, dtype))}
    assert faults(reference, ".").keys() == {"./bad.pt", "./bad.safetensors"}
    assert st.compare(reference, "good.safetensors").ok
    np.savez("bare.npz", w=np.ones(2, ml_dtypes.bfloat16))
    assert "unknown type" in faults("bare.npz", ["bare.npz"])["bare.npz"]


def test_files_that_hold_no_mapping():
    np.save("w.npy", W)
    torch.save([torch.tensor(W)], "w.pt")
    assert st.compare(W, "w.npy").ok and st.validate([W], ["w.pt"]).ok
    assert "missing" in str(st.compare(W, "w.pt"))


def test_a_tensor_that_is_listed_twice():
    entry = '"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}'
    for name, entries in ("once", entry), ("twice", f"{entry},{entry}"):
        header = f'{{"__metadata__":{{"by":"{name}"}},{entries}}}'.encode()
        data = len(header).to_bytes(8, "little") + header + bytes(4)
        pathlib.Path(f"{name}.safetensors").write_bytes(data)
    assert "lists 'w' twice" in faults("once.safetensors", ".")["./twice.safetensors"]


def test_a_run_as_a_trainer_leaves_it():
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    for step in range(1, 12):
        save_folder(folder := f"run/checkpoint-{step}")
        torch.save(optimizer.state_dict(), f"{folder}/optimizer.pt")
        torch.save(Trap(), f"{folder}/training_args.bin")
        pathlib.Path(folder, "trainer_state.json").write_text(json.dumps({"log": [0] * step}))
    save_folder("run")
    os.mkdir("run/logs")
    os.symlink("checkpoint-11", "run/a-link")
    report = st.validate("run/checkpoint-1", "run", check_finite=True)
    assert report.ok and report.total == 12
    assert {"training_args.bin", "config.json", "run/logs"} < {x.name for x in report.skipped}

    os.remove("run/checkpoint-2/model.safetensors")
    os.truncate("run/checkpoint-3/model.safetensors", 500)
    save_folder("run/checkpoint-4", {**GOOD, "a.w": W * np.nan})
    os.remove("run/checkpoint-5/optimizer.pt")
    os.truncate("run/checkpoint-6/training_args.bin", 100)
    os.truncate("run/checkpoint-7/config.json", 10)
    optimizer.state[model.bias]["exp_avg"][0] = np.inf
    torch.save(optimizer.state_dict(), "run/checkpoint-8/optimizer.pt")
    torch.save(Trap(), "run/checkpoint-9/optimizer.pt")
    shutil.rmtree("run/checkpoint-10")
    os.mkdir("run/checkpoint-10")
    words = ["no weights", "model.safetensors: ", "NaN", "['optimizer.pt']: no_file"]
    words += ["training_args.bin", "config.json", "['optimizer.pt']['state'][1]['exp_avg']"]
    found = faults("run/checkpoint-1", "run")
    assert len(found) == 9
    for step, expected in enumerate([*words, "weights_only", "no weights"], 2):
        assert expected in found[f"run/checkpoint-{step}"]
    by_file = faults("run/checkpoint-1/model.safetensors", "run")
    assert {name.split("/")[1][11:] for name in by_file} == {"2", "3", "4", "10"}


def test_only_pytorchs_files_are_given_to_pytorch():
    for name in "good", "zeroed", "text":
        save_folder(name)
        torch.save(Trap(), f"{name}/training_args.bin")
        pathlib.Path(name, "openvino_model.bin").write_bytes(b"e" * 99)
    pathlib.Path("zeroed/training_args.bin").write_bytes(bytes(5000))
    pathlib.Path("text/training_args.bin").write_text("version 1")
    found = faults("good", ".")
    assert found.keys() == {"./zeroed", "./text"}
    assert all("does not start as" in words for words in found.values())
    assert st.compare("good", "good").ok


def test_nothing_stands_in_for_a_folders_weights():
    for name in "step-1", "step-2", "step-3":
        save_folder(name)
        torch.save({"moment": torch.ones(2)}, f"{name}/optimizer.pt")
    os.rename("step-2/model.safetensors", "step-2/ema.safetensors")
    WRITERS["safetensors"]("step-3/model.safetensors", {})
    os.symlink("gone", "step-4")
    found = faults("step-1", ".")
    assert found.keys() == {"./step-2", "./step-3", "./step-4"}
    assert "model.safetensors is missing" in found["./step-2"]
    assert "no tensors" in faults("step-3", "step-3")["reference"]
    save_folder("step-5")
    save_folder("step-5/step-1")
    assert "no_file" in faults("step-1", "step-5")["step-5"]
    WRITERS["safetensors"]("step-1/ema.safetensors", GOOD)
    assert [d.path for d in st.compare("step-1", "step-2").differences] == [("model.safetensors",)]


def test_infinity_in_training_state():
    optimizer = torch.optim.SGD([torch.ones(1)])
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict()
    torch.save({"state_dict": tensors(GOOD), "lr_schedulers": [scheduler]}, "m.ckpt")
    assert not faults("m.ckpt", "m.ckpt") and st.compare("m.ckpt", "m.ckpt").ok
    save_folder("m")
    torch.save(scheduler, "m/scheduler.pt")
    optimizer.param_groups[0]["lr"] = np.inf
    torch.save(optimizer.state_dict(), "m/optimizer.pt")
    assert "['lr']" in faults("m", "m")["m"]
    assert not faults("m", "m", allow_infinite="optimizer.pt/param_groups.0.lr")


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz", "h5"])
def test_complex_numbers_are_close_by_their_modulus(suffix):
    a, b = np.random.default_rng(0).normal(size=(2, 90, 2)).astype("f4").view("c8")
    WRITERS[suffix](f"b.{suffix}", {"z": b})
    (found,) = st.compare({"z": a}, f"b.{suffix}", rtol=0.5, atol=1).differences
    far = ~np.isclose(a, b, 0.5, 1)
    assert (found.a, found.count) == ("90 values", far.sum())
    assert found.max_error == pytest.approx(abs(a - b)[far].max())


@pytest.mark.parametrize("stored", "abc")
def test_three_tied_weights(stored):
    np.savez("all.npz", a=W, b=W, c=W)
    np.savez("one.npz", **{stored: W})
    for ties in "--tie a b --tie a c", "--tie a b --tie b c":
        assert main(["diff", "all.npz", "one.npz", *ties.split()]) == 0


def test_a_pipeline_of_several_models():
    for root in "good", "all/same", "all/partial", "all/nan":
        save_folder(f"{root}/encoder")
        save_folder(f"{root}/decoder", {"w": W * (np.nan if "nan" in root else 1)})
    shutil.rmtree("all/partial/encoder")
    assert faults("good", "all").keys() == {"all/partial", "all/nan"}
    assert st.compare("good", "all/nan", ignore="decoder/model.safetensors/w").ok
    os.truncate("all/same/decoder/model.safetensors", 9)
    assert "decoder/model.safetensors: " in faults("good", "all")["all/same"]


def test_paths_from_a_glob_name_their_candidates():
    np.savez("good.npz", w=W)
    np.savez("bad.npz", w=W * np.nan)
    assert list(faults("good.npz", pathlib.Path().glob("*.npz"))) == ["bad.npz"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda listed: os.remove(f"m/{listed['a.w']}"), "is missing"),
        (lambda listed: listed.update(ghost=listed["n"]), "'ghost'"),
        (lambda listed: listed.pop("n"), "has 'n' in no shard"),
        (lambda listed: listed.update(n=listed["a.w"]), "has 'n' in"),
        (lambda listed: WRITERS["safetensors"](f"m/{listed['n']}", GOOD), "is in both"),
        (lambda listed: listed.update(n="../out.safetensors"), "leads out"),
        (lambda listed: listed.update(n=os.path.abspath("out.safetensors")), "leads out"),
        (lambda x: os.symlink("../out.safetensors", "m/" + x.setdefault("x", "x.pt")), "leads out"),
        (lambda listed: listed.clear(), "index"),
    ],
)
def test_shards_are_checked_against_their_index(change, words):
    WRITERS["shards"]("m", GOOD)
    WRITERS["safetensors"]("out.safetensors", {"n": GOOD["n"]})
    index = pathlib.Path("m/model.safetensors.index.json")
    change(listed := json.loads(index.read_text())["weight_map"])
    index.write_text(json.dumps({"weight_map": listed})) if listed else index.unlink()
    with pytest.raises(ValueError, match=words):
        st.open_checkpoint("m")
    assert words in "".join(faults(GOOD, ["m"]).values())


def test_shards_may_be_links_into_a_cache_and_any_one_names_them_all():
    WRITERS["shards"]("blobs", GOOD)
    os.mkdir("snapshot")
    for name in os.listdir("blobs"):
        os.symlink(f"../blobs/{name}", f"snapshot/{name}")
    assert st.compare("snapshot", "blobs").ok
    assert st.compare(GOOD, next(pathlib.Path("snapshot").glob("*-00002-*"))).ok


def test_configuration_and_other_files_are_compared():
    for name, text in ("a", "one"), ("b", "two"):
        save_folder(name)
        pathlib.Path(name, "vocab.txt").write_text(text)
    pathlib.Path("b/config.json").write_text('{"sizes": [1, 3], "eps": 1e-5, "width": 64, "x": 1}')
    pathlib.Path("a/notes.md").touch()
    result = st.compare("a", "b", atol=1, ignore="config.json/x")
    assert {(d.kind, d.path) for d in result.differences} == {
        ("no_file", ("notes.md",)),
        ("bytes", ("vocab.txt",)),
        ("setting", ("config.json", "eps")),
        ("setting", ("config.json", "sizes", 1)),
    }


def test_keras_files():
    def model(activation):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(2, activation, dtype="bfloat16", name="d")]
        return keras.Sequential([keras.Input([3], name="x"), *layers], name="m")

    (relu := model("relu")).save("relu.keras")
    relu.save_weights("relu.weights.h5")
    model("tanh").save("tanh.keras")
    kernel = st.open_checkpoint("relu.keras")["layers/dense/vars/0"]
    np.testing.assert_array_equal(kernel, relu.get_weights()[0], strict=True)
    assert st.compare("relu.keras", "relu.weights.h5").ok
    assert [d.path[-1] for d in st.compare("relu.keras", "tanh.keras").differences] == [
        "activation"
    ]
    relu.layers[0].bias.assign([1, np.inf])
    relu.save("bad.keras")
    with zipfile.ZipFile("bad.keras") as old, zipfile.ZipFile("small.keras", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert faults("relu.keras", ".").keys() == {"./bad.keras", "./small.keras"}


def test_keras_shards_are_checked_against_their_index():
    model = keras.Sequential([keras.Input([30]), keras.layers.Dense(30), keras.layers.Dense(30)])
    os.mkdir("m")
    model.save_weights("m/model.weights.json", max_shard_size=3.4e-6)
    model.save_weights("whole.weights.h5")
    result = st.compare("m", "whole.weights.h5")
    assert result.ok and result.total == 4
    save_h5("m/model_00001.weights.h5", {})
    assert "its index has '/layers/dense" in faults("whole.weights.h5", "m")["m/model.weights.json"]
    os.remove("m/model_00001.weights.h5")
    with pytest.raises(ValueError, match=r"model_00001\.weights\.h5 is missing"):
        st.validate("m", "m")


def test_floats_in_attributes_and_bytes_are_listed_as_skipped():
    save_h5("m.h5", GOOD)
    with h5py.File("m.h5", "a") as file:
        file["n"].attrs["scale"] = np.nan
    assert [x.name for x in st.compare("m.h5", "m.h5").skipped] == ["n/scale"]
    save_folder("m")
    torch.save({"blob": bytearray(3)}, "m/optimizer.pt")
    assert "optimizer.pt/blob" in str(st.validate("m", "m", check_finite=True))


def test_no_link_leads_out_of_an_hdf5_file():
    save_h5("other.h5", {"w": W})
    W.tofile("raw")
    layout = h5py.VirtualLayout(W.shape, W.dtype)
    layout[:] = h5py.VirtualSource("other.h5", "w", W.shape)
    makers = [
        lambda file: file.update(w=h5py.ExternalLink("other.h5", "w")),
        lambda file: file.create_virtual_dataset("w", layout),
        lambda file: file.create_dataset("w", W.shape, W.dtype, external="raw"),
    ]
    for make in makers:
        with h5py.File("m.h5", "w") as file:
            make(file)
        with pytest.raises(ValueError, match="another file"):
            st.open_checkpoint("m.h5")


def test_quantized_and_split_gguf():
    kind = gguf.GGMLQuantizationType.Q8_0
    packed = gguf.quantize(W, kind)
    save_gguf("q.gguf", {"w": packed}, kind)
    (difference,) = st.compare({"w": W}, "q.gguf", any_float=True).differences
    assert difference.max_error == np.abs(gguf.dequantize(packed, kind) - W.astype("f8")).max()
    packed[2, :2] = np.array([np.nan], "f2").view("u1")
    save_gguf("nan.gguf", {"w": packed}, kind)
    assert list(faults("q.gguf", ".")) == ["./nan.gguf"]
    save_gguf("s.gguf", GOOD, split_max_tensors=1)
    assert st.compare(GOOD, "s-00001-of-00003.gguf").ok
    os.remove("s-00003-of-00003.gguf")
    assert not st.compare(GOOD, "s-00001-of-00003.gguf").ok


def test_a_gguf_count_that_is_absurd_ends_at_once():
    key = (1).to_bytes(8, "little") + b"k"
    array = np.array([9, 0], "<u4").tobytes() + (2**60).to_bytes(8, "little")
    start = b"GGUF" + (3).to_bytes(4, "little") + np.array([0, 1], "<u8").tobytes()
    pathlib.Path("m.gguf").write_bytes(start + key + array)
    with pytest.raises(ValueError, match="shorter"):
        st.open_checkpoint("m.gguf")


def test_no_pickled_code_is_run_and_no_tensors_is_no_pass():
    torch.save({"w": Trap()}, "trap.pt")
    torch.save({"epoch": 3}, "none.pt")
    assert "weights_only" in faults(GOOD, ["trap.pt"])["trap.pt"]
    assert "no tensors" in faults("none.pt", ["none.pt"])["reference"]
    assert not st.compare("none.pt", "none.pt").ok


def test_fedcores_checkpoint_is_the_state_that_was_saved():
    state = {
        "base": frozen.freeze(np.ones(5000, "f4")),
        "layers": [W.astype(ml_dtypes.bfloat16), np.array(["a", "é"], object), np.float32(2)],
        "record": np.array([(1, 2.0)], "i4,f4"),
        "plain": [1, 0.5, "text", None, True],
    }
    asyncio.run(tff.program.FileProgramStateManager("run", "v").save(state, 0))
    assert st.compare(state, "run/v0.npz").differences == () and faults(state, "run") == {}
    assert not st.validate(state, "run", check_finite=True).skipped
    (file,) = pathlib.Path("run/vfrozen").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    assert "have changed" in faults(state, "run")["run/v0.npz"]
    file.unlink()
    assert not st.validate(state, "run").ok


def test_the_commands(capsys):
    def run(*arguments):
        status = main([*arguments, "--json"])
        printed = json.loads(capsys.readouterr().out)
        assert status == (not printed["ok"])
        return printed

    save_folder("a")
    torch.save(
        {f"module.{k}": v.half() if k != "n" else v for k, v in tensors(GOOD).items()}, "b.pt"
    )
    options = ["--strip-prefix", "module.", "--any-float", "--ignore", "config.json"]
    assert "module." in run("diff", "a", "b.pt")["hints"][0]
    assert run("diff", "a", "b.pt", *options)["skipped"][0]["name"] == "config.json"
    assert run("validate", "a", "b.pt", *options)["skipped"][0]["name"] == "values"
    printed = run("validate", "a", "a", "b.pt", *options, "--max-norm", "1", "--html", "r.html")
    assert printed["failed"] == list(printed["norms"]) == ["a", "b.pt"]
    assert "<svg" in pathlib.Path("r.html").read_text()


@pytest.mark.slow
def test_no_format_loads_tensorflow():
    for suffix in "safetensors", "pt", "h5", "gguf", "npz":
        WRITERS[suffix](f"m.{suffix}", GOOD)
    script = """
import sys
from fedcore.__main__ import main
assert main(["validate", "--finite", "m.pt", "."]) == main(["diff", "m.h5", "m.gguf"]) == 0
assert not {"tensorflow", "keras", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
