"""Runs every benchmark, or those named: `make bench ONLY="structure kernels"`."""

import pathlib
import subprocess
import sys

BENCHMARKS = [
    "structure",
    "validation",
    "checkpoints",
    "kernels",
    "sampling",
    "real_rounds",
    "crowd_edits",
    "passes",
    "rounds",
    "heavy_hitters",
    "population",
    "in_jax",
    "torch_models",
    "fleets",
    "cliffs",
    "scaling",
    "tenfold",
    "leaks",
    "ray_workers",
]

for name in sys.argv[1:] or BENCHMARKS:
    if name not in BENCHMARKS:
        raise SystemExit(f"Expected one of {', '.join(BENCHMARKS)}; found {name}.")
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, pathlib.Path(__file__).with_name(f"{name}.py")], check=True)
