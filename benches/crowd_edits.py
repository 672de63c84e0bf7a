"""FedAvg on 10,000 small clients with one ordinary edit each, as a multiple of the plain round.

    python crowd_edits.py [EDIT ...]

A round includes drawing its cohort, and is compared for each client.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import fedcore as tff
from timing import race

CLIENTS, FEATURES, BATCH = 10_000, 20, 8
rng = np.random.default_rng(0)


class Crowd:
    """Clients' rows, and training on them."""

    def __init__(self, sizes: Any = None) -> None:
        self.sizes = rng.integers(5, 25, CLIENTS) if sizes is None else sizes
        self.x = rng.standard_normal((self.sizes.sum(), FEATURES), np.float32)
        self.y = (self.x.sum(1, keepdims=True) > 0).astype(np.float32)
        owners = np.repeat(np.arange(CLIENTS), self.sizes)
        self.data = tff.simulation.datasets.ClientData.from_arrays((self.x, self.y), owners)

    def select(self, steps: Any = None) -> Callable[[int], Any]:
        data, size = (self.data.preprocess(steps), None) if steps else (self.data, BATCH)
        return data.as_data_source(size, replace=False, seed=0).iterator().select

    def each(self) -> list[Any]:
        cuts = np.cumsum(self.sizes)[:-1]
        return list(zip(np.split(self.x, cuts), np.split(self.y, cuts), strict=True))


def rounds(
    select: Callable[[int], Any], layers: Callable[[], Sequence[Any]] = list, cohort: int = CLIENTS
) -> tuple[Callable[[], float], int]:
    """A function that runs the next round and gives its loss; and the number of its clients."""

    def model_fn() -> Any:
        hidden = [keras.layers.Dense(16, "relu"), *layers()]
        return tff.learning.models.from_keras_model(
            keras.Sequential([keras.Input((FEATURES,)), *hidden, keras.layers.Dense(1)]),
            keras.losses.BinaryCrossentropy(from_logits=True),
            (tf.TensorSpec([None, FEATURES]), tf.TensorSpec([None, 1])),
        )

    optimizer = tff.learning.optimizers.build_sgdm(0.1)
    process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
    state = process.initialize()

    def run() -> float:
        nonlocal state
        state, metrics = process.next(state, select(cohort))
        return metrics["client_work"]["train"]["loss"]

    return run, cohort


def ready_datasets() -> Any:
    datasets = [tf.data.Dataset.from_tensor_slices(rows).batch(BATCH) for rows in Crowd().each()]
    return rounds(tff.program.DatasetDataSource(datasets, replace=True, seed=0).iterator().select)


def toy_data() -> Any:
    data = tff.simulation.datasets.TestClientData({str(i): x for i, x in enumerate(Crowd().each())})
    return rounds(data.as_data_source(BATCH, replace=False, seed=0).iterator().select)


def preprocessed() -> Any:
    return rounds(
        Crowd().select(lambda d: d.shuffle(30).batch(BATCH).map(lambda x, y: (x * 0.9, y)))
    )


def noisy_map() -> Any:
    def with_noise(x: Any, y: Any) -> Any:
        return x + tf.random.normal(tf.shape(x), stddev=0.1), y

    return rounds(Crowd().select(lambda d: d.batch(BATCH).map(with_noise)))


def as_a_list() -> Any:
    select = Crowd().select()
    return rounds(lambda count: list(select(count)))


def dropout() -> Any:
    return rounds(Crowd().select(), lambda: [keras.layers.Dropout(0.2)])


def skewed() -> Any:
    return rounds(Crowd(np.maximum(1, rng.lognormal(2, 1.2, CLIENTS)).astype(int)).select())


def cohort_of_200() -> Any:
    return rounds(Crowd().select(), cohort=200)


BARS = {
    ready_datasets: 2,
    toy_data: None,
    preprocessed: 3,
    noisy_map: None,
    dropout: 3,
    skewed: 3,
    as_a_list: 8,
    cohort_of_200: 10,
}

if __name__ == "__main__":
    plain, _ = rounds(Crowd().select())
    plain()
    for edit, bar in BARS.items():
        if sys.argv[1:] and edit.__name__ not in sys.argv:
            continue
        run, cohort = edit()
        first_loss = run()
        times = race({"plain": plain, "edited": run}, repeats=7)
        assert run() < first_loss
        each, base = times["edited"] / cohort, times["plain"] / CLIENTS
        verdict = "" if bar is None else f"  bar {bar} {'met' if each / base <= bar else 'MISSED'}"
        print(
            f"{edit.__name__:<16} {each * 1e6:6.1f} us a client  plain {base * 1e6:4.1f} us"
            f"  {each / base:5.1f} times{verdict}",
            flush=True,
        )
