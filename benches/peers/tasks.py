"""The data of the training workloads, the same for every library."""

import os

import numpy as np

# Multiplies every workload's clients; in `secure_sum`, whose total would overflow, their length.
SCALE = int(os.environ.get("WORKLOAD_SCALE", "1"))
CLIENTS, BATCH, LEARNING_RATE = 100 * SCALE, 20, 0.05


def make_clients(task: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each client's images and labels: 60, or for "unequal" from 1 to over 1,000."""
    rng = np.random.default_rng(0)
    sizes = np.full(CLIENTS, 60)
    if task == "unequal":
        sizes = np.ceil(rng.lognormal(3, 1.8, CLIENTS)).astype(int)
    return [
        (rng.random((size, 784), dtype=np.float32), rng.integers(0, 10, size, dtype=np.int32))
        for size in sizes
    ]
