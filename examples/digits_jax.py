"""FedAvg of a Flax network on scikit-learn's handwritten digits. It never loads TensorFlow."""

import argparse
from typing import Any

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import fedcore as tff

HELD_OUT = 300


def accuracy(logits: Any, labels: Any) -> Any:
    return logits.argmax(-1) == labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.target))
    pixels, labels = np.float32(digits.data / 16)[order], np.int32(digits.target)[order]

    owners = rng.integers(0, 50, len(labels) - HELD_OUT)
    examples = pixels[HELD_OUT:], labels[HELD_OUT:]
    clients = tff.simulation.datasets.ClientData.from_arrays(examples, owners)
    source = clients.as_data_source(10, shuffle=True, replace=False, seed=0)

    rngs = nnx.Rngs(0)
    network = nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(64, 10, rngs=rngs),
    )
    model = tff.learning.models.from_jax(
        network,
        apply_fn=None,
        loss=optax.softmax_cross_entropy_with_integer_labels,
        input_spec=source.federated_type.member.element,
        metrics=[accuracy],
    )
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, optax.sgd(0.1), optax.sgd(1.0, momentum=0.8)
    )
    rounds = parser.parse_args().rounds
    state = tff.simulation.run_training_process(process, source.selection_fn(10), rounds)

    process.get_model_weights(state).assign_weights_to(network)
    network.eval()
    right = accuracy(network(pixels[:HELD_OUT]), labels[:HELD_OUT])
    print(f"Held-out accuracy: {100 * right.mean():.1f}%")


if __name__ == "__main__":
    main()
