"""Finds the bad updates among thousands that clients have sent, and averages the rest."""

import argparse
import time
from typing import Any

import numpy as np

from fedcore import structure

SIZES = [(64, 32), (32, 32), (32, 10)]


def update(rng: np.random.Generator) -> dict[str, Any]:
    layers = [
        {"kernel": rng.standard_normal(shape, np.float32), "bias": np.zeros(shape[1], np.float32)}
        for shape in SIZES
    ]
    return {"layers": layers, "examples": int(rng.integers(1, 500))}


def spoil(sent: dict[str, Any], rng: np.random.Generator) -> None:
    """Does one of the things that go wrong in the field."""
    layer = sent["layers"][1]
    match rng.choice(["diverged", "half", "turned", "older", "count", "boosted"]):
        case "diverged":
            layer["kernel"][3, 7] = np.nan
        case "half":
            layer["kernel"] = layer["kernel"].astype(np.float16)
        case "turned":
            sent["layers"][0]["kernel"] = sent["layers"][0]["kernel"].T
        case "older":
            layer["b"] = layer.pop("bias")
        case "boosted":
            layer["kernel"] *= 100
        case "count":
            sent["examples"] = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=5000)
    rng = np.random.default_rng(0)
    updates = {f"client-{n}": update(rng) for n in range(parser.parse_args().clients)}
    spoilt = [name for name in updates if rng.random() < 0.02]
    for name in spoilt:
        spoil(updates[name], rng)

    start = time.perf_counter()
    report = structure.validate(update(rng), updates, check_finite=True, outlier_factor=3)
    print(report)
    print(f"Checked in {(time.perf_counter() - start) * 1000:.0f} ms; {len(spoilt)} were spoilt.")

    for name in report.failed:
        del updates[name]
    layers = [sent["layers"] for sent in updates.values()]
    mean = structure.map_structure(lambda *arrays: np.mean(arrays, axis=0), *layers)
    largest = max(np.abs(array).max() for array in structure.flatten(mean))
    print(f"In the mean of the other {len(updates):,}, the largest change is {largest:.3f}.")


if __name__ == "__main__":
    main()
