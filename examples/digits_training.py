"""Trains a Keras model on handwritten digits by federated averaging with secure aggregation.

The data is scikit-learn's copy of the UCI set "Optical Recognition of Handwritten Digits"
(E. Alpaydin and C. Kaynak, 1998).
"""

import argparse
import pathlib

import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import fedcore as tff

CLIENTS, COHORT = 50, 20


def make_network() -> keras.Model:
    layers = [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
    return keras.Sequential(layers)


def save_curve(accuracies: list[float], path: pathlib.Path) -> None:
    figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
    axis.plot(range(1, len(accuracies) + 1), accuracies)
    axis.set(xlabel="round", ylabel="held-out accuracy", ylim=(0, 1))
    axis.set_title(f"FedAvg with secure aggregation, {COHORT} of {CLIENTS} clients a round")
    axis.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default="out", help="folder for the curve")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    # The default context refuses secure sums; this one simulates them.
    tff.backends.test.set_sync_test_cpp_execution_context()

    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        images.astype(np.float32) / 16, labels, test_size=0.2, random_state=0, stratify=labels
    )
    owners = tff.simulation.datasets.iid_partition(len(labels), CLIENTS, seed=0)
    data = tff.simulation.datasets.ClientData.from_arrays((images, labels), owners)
    source = data.as_data_source(batch_size=10, epochs=2, shuffle=True, replace=False, seed=0)

    def model_fn():
        return tff.learning.models.from_keras_model(
            make_network(),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            input_spec=source.federated_type.member.element,
        )

    secure_mean = tff.aggregators.MeanFactory(
        value_sum_factory=tff.aggregators.SecureSumFactory(32.0),
        weight_sum_factory=tff.aggregators.SecureSumFactory(128.0, 0.0),
    )
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, tff.learning.optimizers.build_sgdm(0.3), model_aggregator=secure_mean
    )
    tff.test.assert_contains_secure_aggregation(process.next)

    state, cohorts = process.initialize(), source.iterator()
    network, accuracies = make_network(), []
    for _ in (progress := trange(options.rounds, unit="round")):
        state = process.next(state, cohorts.select(COHORT)).state
        process.get_model_weights(state).assign_weights_to(network)
        accuracies.append(np.mean(np.argmax(network(test_images), axis=1) == test_labels))
        progress.set_postfix_str(f"accuracy {accuracies[-1]:.1%}", refresh=False)

    print(f"Held-out accuracy after {options.rounds} rounds: {accuracies[-1]:.1%}")
    save_curve(accuracies, curve := options.out / "accuracy.png")
    print(f"Saved {curve}")


if __name__ == "__main__":
    main()
