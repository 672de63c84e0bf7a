"""Checks of checkpoints and of PyTorch's tensors, beside the loops that users would write."""

import contextlib
import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fedcore import structure
from fedcore.__main__ import main as fedcore
from timing import race, report

Tensors = dict[str, torch.Tensor]


def model(width: int, layers: int, words: int, dtype: torch.dtype = torch.float32) -> Tensors:
    """A transformer's shapes: one embedding, and eight tensors for each layer."""
    shapes = {"qkv": (3 * width, width), "out": (width, width)}
    shapes |= {"up": (4 * width, width), "down": (width, 4 * width)}
    tensors = {"embedding.weight": torch.rand(words, width)} if words else {}
    for layer in range(layers):
        for name, shape in shapes.items():
            tensors[f"encoder.layers.{layer}.{name}.weight"] = torch.rand(shape)
            tensors[f"encoder.layers.{layer}.{name}.bias"] = torch.rand(shape[0])
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def command(*arguments: object) -> None:
    """In this process, since the peers' time leaves out importing PyTorch."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert fedcore(list(map(str, arguments))) == 0


def finite_files(work: str, tensors: Tensors) -> None:
    with tempfile.TemporaryDirectory() as root:
        paths = [f"{root}/{number}.safetensors" for number in range(3)]
        for path in paths:
            save_file(tensors, path)

        def loop() -> None:
            for path in paths:
                extremes = [x for tensor in load_file(path).values() for x in torch.aminmax(tensor)]
                assert torch.stack(extremes).isfinite().all()

        def ours() -> None:
            command("validate", "--finite", paths[0], root)

        times = race({"fedcore": ours, "loop": loop}, repeats=9)
    report(f"--finite: 3 files of {work}", times["fedcore"], "aminmax", times["loop"], 1)


def headers() -> None:
    def header(path: str) -> dict[str, Any]:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (x.get_dtype(), x.get_shape()) for name, x in slices.items()}

    def loop() -> None:
        expected = header(paths[0])
        assert all(header(path) == expected for path in paths)

    with tempfile.TemporaryDirectory() as root:
        paths, tensors = [f"{root}/{n}.safetensors" for n in range(1000)], model(4, 10, 0)
        for number, path in enumerate(paths):
            save_file(tensors, path, {"client": str(number)})
        times = race({"fedcore": lambda: command("validate", paths[0], root), "loop": loop})
    report("headers of 1,000 files of 80 tensors", times["fedcore"], "safe_open", times["loop"], 2)


def adapters(rank: int, width: int) -> None:
    def adapter() -> Tensors:
        shapes = {"lora_A": (rank, width), "lora_B": (width, rank)}
        return {f"{n}.{name}": torch.rand(shapes[name]) for n in range(24) for name in shapes}

    def ours() -> None:
        assert structure.validate(reference, updates, check_finite=True).ok

    def foreach() -> None:
        for update in updates:
            assert torch.stack(torch._foreach_norm(list(update.values()))).isfinite().all()

    reference, updates = adapter(), [adapter() for _ in range(500)]
    times = race({"fedcore": ours, "foreach": foreach})
    work = f"check_finite: 500 adapters of 48 x [{rank}, {width}]"
    report(work, times["fedcore"], "_foreach_norm", times["foreach"], 1)


def state_dicts() -> None:
    reference = model(4, 12, 10)
    updates = [{name: tensor.clone() for name, tensor in reference.items()} for _ in range(1000)]

    def ours() -> None:
        assert structure.validate(reference, updates).ok

    def loop() -> None:
        expected = {name: (tensor.shape, tensor.dtype) for name, tensor in reference.items()}
        for update in updates:
            assert update.keys() == expected.keys()
            for name, (shape, dtype) in expected.items():
                assert (tensor := update[name]).shape == shape and tensor.dtype == dtype

    times = race({"fedcore": ours, "loop": loop})
    report("1,000 state_dicts of 97 tensors", times["fedcore"], "a loop", times["loop"], 4)


def compare(work: str, noise: float) -> None:
    a = model(384, 6, 30_000)
    b = {name: tensor + noise for name, tensor in a.items()}

    def ours() -> None:
        assert structure.compare(a, b, rtol=1e-5, atol=1e-5).ok

    def peer() -> None:
        torch.testing.assert_close(a, b, rtol=1e-5, atol=1e-5)

    times = race({"fedcore": ours, "peer": peer}, repeats=7)
    report(
        f"compare: two models of 89 MB, {work}", times["fedcore"], "assert_close", times["peer"], 3
    )


def diff_memory() -> None:
    """The files are zeros, which take no room on the disk. The peak counts mapped pages too."""
    size = 2_500_000_000
    entries = {
        f"w{n}": {"dtype": "F32", "shape": [size // 4], "data_offsets": [n * size, (n + 1) * size]}
        for n in range(4)
    }
    text = json.dumps(entries).encode()
    with tempfile.TemporaryDirectory() as root:
        paths = [pathlib.Path(root, f"{name}.safetensors") for name in "ab"]
        for path in paths:
            path.write_bytes(len(text).to_bytes(8, "little") + text)
            os.truncate(path, 8 + len(text) + 4 * size)
        # A child's `ru_maxrss` would start at this process's own.
        script = (
            "import sys, fedcore.__main__ as m; print(m.main(), open('/proc/self/status').read())"
        )
        output = subprocess.check_output([sys.executable, "-c", script, "diff", *paths], text=True)
    assert "Differences: 0." in output
    peak = int(output.partition("VmHWM:")[2].split()[0]) / 1024
    verdict = "met" if peak < 1024 else "MISSED"
    print(f"fedcore diff of two 10 GB files: a peak of {peak:.0f} MiB  bar 1,024 MiB {verdict}")


def main() -> None:
    torch.manual_seed(0)
    finite_files("89 MB, float32", model(384, 6, 30_000))
    finite_files("324 MB, float32", model(768, 6, 50_000))
    finite_files("247 MB, bfloat16", model(768, 12, 50_000, torch.bfloat16))
    headers()
    adapters(4, 64)
    adapters(8, 768)
    state_dicts()
    compare("equal", 0)
    compare("close", 1e-6)
    diff_memory()


if __name__ == "__main__":
    main()
