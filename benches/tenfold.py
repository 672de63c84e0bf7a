"""Time and peak memory at each benchmark's size and at ten times that."""

import json
import os
import sys

import numpy as np

from fedcore import kernels, structure
from fedcore.program.sampler import Sampler
from processes import FEDCORE, HERE, last_json
from timing import race


def compare(scale: int):
    def nest():
        rows = [{f"k{key}": float(key) for key in range(10)} for _ in range(10_000 * scale)]
        return structure.Struct.named(rows=rows)

    a, b = nest(), nest()
    return lambda: structure.is_same_structure(a, b)


def kernel(scale: int):
    values = np.random.default_rng(0).integers(0, 2**10, (10_000 * scale, 1000), np.int32)
    return lambda: kernels.bounded_sum(values, 2**10)


def draws(scale: int):
    sampler = Sampler(10**9, True, 0)
    return lambda: sampler.next(1_000_000 * scale)


NATIVE = {job.__name__: job for job in (compare, kernel, draws)}


def measure(name: str, scale: int) -> dict[str, float]:
    if name in NATIVE:
        return last_json(FEDCORE, __file__, name, scale)
    os.environ["WORKLOAD_SCALE"] = str(scale)
    return last_json(FEDCORE, HERE / "workloads.py", "fedcore", name)


def main() -> None:
    if sys.argv[1:]:
        print(json.dumps(race({"round_s": NATIVE[sys.argv[1]](int(sys.argv[2]))}, repeats=7)))
        return
    for name in (*NATIVE, "secure_sum", "map_mean", "histogram", "fedavg"):
        one, ten = measure(name, 1), measure(name, 10)
        print(
            f"{name:<12} {one['round_s'] * 1e3:8.2f} -> {ten['round_s'] * 1e3:8.2f} ms "
            f"({ten['round_s'] / one['round_s']:4.1f}x)   peak memory, data included, "
            f"{one['peak_mib']:5.0f} -> {ten['peak_mib']:5.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
