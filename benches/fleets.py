"""A step of FedBuff with a buffer of 1,000, beside a round of FedAvg with as many clients.

    python fleets.py [keras] [torch] [jax]

Both draw from a million clients. The bar is a third of FedAvg's speed.
"""

import itertools
import sys

import numpy as np

import fedcore as tff
from timing import race, report

POPULATION, BUFFER, FEATURES, CLASSES = 1_000_000, 1000, 20, 10
# Enough for the staleness to settle, and for each shape to be compiled.
WARM_ROUNDS = 30
UNEQUAL = tff.simulation.Devices(
    lambda rng, n: rng.lognormal(4, 1, n),
    lambda rng, n: rng.beta(2, 5, n),
    dropout=0.05,
    population=POPULATION,
)
FLEETS = {"equal": (tff.simulation.Devices(1), BUFFER), "unequal": (UNEQUAL, 5 * BUFFER)}


def in_keras(batch):
    import keras

    def model_fn():
        network = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(CLASSES)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(network, loss, batch)

    return model_fn


def in_torch(batch):
    import torch

    module = torch.nn.Linear(FEATURES, CLASSES)
    return tff.learning.models.from_torch(module, torch.nn.CrossEntropyLoss(), batch)


def in_jax(batch):
    import jax

    def loss(logits, labels):
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).sum(-1)

    first = [np.zeros((FEATURES, CLASSES), np.float32), np.zeros(CLASSES, np.float32)]
    return tff.learning.models.from_jax(first, lambda w, x: x @ w[0] + w[1], loss, batch)


def warmed(process, select=None):
    """A function that runs the next round."""
    state, numbers = process.initialize(), itertools.count(1)

    def one_round():
        nonlocal state
        state = process.next(state, *([select(next(numbers))] if select else [])).state

    for _ in range(WARM_ROUNDS):
        one_round()
    return one_round


def make_source():
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(POPULATION), rng.integers(4, 17, POPULATION))
    x = rng.random((len(owners), FEATURES), np.float32)
    data = tff.simulation.datasets.ClientData.from_arrays((x, x[:, :CLASSES].argmax(1)), owners)
    return data.as_data_source(8, shuffle=True, replace=False, seed=0)


def contenders_for(model, source):
    algorithms, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm(0.1)
    fed_avg = algorithms.build_weighted_fed_avg(model, sgd)
    contenders = {"FedAvg": warmed(fed_avg, source.selection_fn(BUFFER))}
    for name, (devices, at_once) in FLEETS.items():
        process = algorithms.build_fed_buff(
            model, sgd, buffer_size=BUFFER, concurrency=at_once, devices=devices, data_source=source
        )
        contenders[f"FedBuff, {at_once:,} {name} devices at once"] = warmed(process)
    return contenders


def main():
    source = make_source()
    for framework in sys.argv[1:] or ("keras", "torch", "jax"):
        model = globals()[f"in_{framework}"](source.federated_type.member.element)
        times = race(contenders_for(model, source), repeats=31)
        plain = times.pop("FedAvg")
        for name, seconds in times.items():
            report(f"{framework}: {name}", seconds, "FedAvg", plain, 1 / 3)


if __name__ == "__main__":
    main()
