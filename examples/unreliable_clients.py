"""Trains on handwritten digits with clients that drop out, lag behind or poison their updates.

It prints the held-out accuracy of each aggregator under each kind of trouble. The data is
scikit-learn's copy of the UCI set "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, 1998).
"""

import argparse
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fedcore as tff

CLIENTS, COHORT = 50, 20
BATCH_SPEC = tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int64)
SGD = tff.learning.optimizers.build_sgdm(0.5)


class Trouble(NamedTuple):
    """The first is a chance in each round. The others are shares of the population."""

    dropping: float = 0.0
    lagging: float = 0.0
    poisoning: float = 0.0


TROUBLES = {
    "none": Trouble(),
    "50% drop out": Trouble(dropping=0.5),
    "50% lag": Trouble(lagging=0.5),
    "10% poison": Trouble(poisoning=0.1),
    "all three": Trouble(0.5, 0.5, 0.1),
}
AGGREGATORS = {
    "mean": tff.aggregators.UnweightedMeanFactory(),
    "clipped mean": tff.learning.robust_aggregator(weighted=False),
    "trimmed mean": tff.aggregators.TrimmedMeanFactory(0.25),
    "median": tff.aggregators.MedianFactory(),
    "geometric": tff.aggregators.GeometricMedianFactory(),
}


def model_fn():
    layers = [keras.Input((64,)), keras.layers.Dense(10, kernel_initializer="zeros")]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff.learning.models.from_keras_model(keras.Sequential(layers), loss, BATCH_SPEC)


def train(aggregator, source, trouble: Trouble, rounds: int):
    def poison(update, client_id):
        is_attacker = client_id < trouble.poisoning * CLIENTS
        return [-20 * tensor for tensor in update] if is_attacker else update

    aggregator = tff.aggregators.transforming_factory(poison, aggregator)
    is_slow = np.random.default_rng(0).random(CLIENTS) < trouble.lagging
    devices = tff.simulation.Devices(np.where(is_slow, 5, 1), dropout=trouble.dropping)
    algorithms = tff.learning.algorithms
    if trouble.lagging:
        # The server goes on without the slow clients, so their updates come from old weights.
        process = algorithms.build_fed_buff(
            model_fn,
            SGD,
            buffer_size=COHORT,
            concurrency=2 * COHORT,
            devices=devices,
            data_source=source,
            model_aggregator=aggregator,
        )
        select = None
    else:
        fed_avg = algorithms.build_unweighted_fed_avg(model_fn, SGD, model_aggregator=aggregator)
        process = tff.simulation.SynchronousRounds(fed_avg, devices)
        select = source.selection_fn(COHORT)
    state = tff.simulation.run_training_process(process, select, rounds)
    return process.get_model_weights(state).trainable


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args(arguments)
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        images.astype(np.float32) / 16, labels, test_size=0.2, random_state=0, stratify=labels
    )
    owners = tff.simulation.datasets.iid_partition(len(labels), CLIENTS, seed=0)
    data = tff.simulation.datasets.ClientData.from_arrays((images, labels), owners)
    source = data.as_data_source(batch_size=10, shuffle=True, replace=False, seed=0)

    print(" " * 12, *(f"{name:>13}" for name in TROUBLES))
    for name, aggregator in AGGREGATORS.items():
        scores = []
        for trouble in TROUBLES.values():
            kernel, bias = train(aggregator, source, trouble, options.rounds)
            scores.append(np.mean(np.argmax(test_images @ kernel + bias, 1) == test_labels))
        print(f"{name:12}", *(f"{score:13.1%}" for score in scores))


if __name__ == "__main__":
    main()
