"""A few clients' least squares, and one client's training in NumPy."""

import numpy as np

import fedcore as tff

RATE = 0.05
SGD = tff.learning.optimizers.build_sgdm(RATE)


def population(count, seed=0):
    """Each client's rows, and a data source over them."""
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(count), rng.integers(1, 6, count))
    x = rng.standard_normal((len(owners), 3), np.float32)
    y = x.sum(1, keepdims=True) + rng.standard_normal((len(owners), 1), np.float32)
    rows = [(x[owners == client], y[owners == client]) for client in range(count)]
    data = tff.simulation.datasets.ClientData.from_arrays((x, y), owners)
    return rows, data.as_data_source(2, replace=False, seed=seed)


def fall(start, rows):
    (x, y), now = rows, start
    for at in range(0, len(x), 2):
        a, b = x[at : at + 2], y[at : at + 2]
        now = now - RATE * 2 * a.T @ (a @ now - b) / len(a)
    return start - now


def kernel_of(process, state):
    return tff.structure.flatten(process.get_model_weights(state).trainable)[0].reshape(3, 1)


def run(process, select, rounds, **options):
    """The last state, and each round's flat metrics without the real time."""
    seen = []

    def note(metrics, number):
        seen.append({name: x for name, x in metrics.items() if "time_in" not in name})

    state = tff.simulation.run_training_process(
        process, select, rounds, metrics_managers=[note], **options
    )
    return state, seen
