"""Trains a Keras model on Fashion-MNIST over 100 clients, with even and with skewed labels.

python examples/fashion_mnist.py                  # Keras downloads the data
python examples/fashion_mnist.py --data FOLDER    # or name a folder with the four idx .gz files
"""

import argparse
import gzip
import pathlib

import keras
import numpy as np
import tensorflow as tf
from tqdm.auto import trange

import fedcore as tff

CLIENTS = 100
CLIENTS_PER_ROUND = 20
BATCH_SPEC = (tf.TensorSpec([None, 784], tf.float32), tf.TensorSpec([None], tf.int32))
Examples = tuple[np.ndarray, np.ndarray]


def read_idx(path: pathlib.Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = np.frombuffer(content, ">u4", rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def load(folder: pathlib.Path | None) -> list[Examples]:
    """The training and the test examples."""
    if folder is None:
        parts = keras.datasets.fashion_mnist.load_data()
    else:
        names = ("images-idx3-ubyte.gz", "labels-idx1-ubyte.gz")
        parts = [[read_idx(folder / f"{p}-{name}") for name in names] for p in ("train", "t10k")]
    return [(x.reshape(-1, 784) / np.float32(255), y.astype(np.int32)) for x, y in parts]


def model_fn() -> tff.learning.models.VariableModel:
    layers = [keras.Input((784,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    return tff.learning.models.from_keras_model(
        keras.Sequential(layers),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        BATCH_SPEC,
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=pathlib.Path, metavar="FOLDER", help="idx .gz files")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        train, test = load(options.data)
    except OSError as error:
        parser.error(f"cannot read the data: {error}")

    keras.utils.set_random_seed(options.seed)
    optimizers, datasets = tff.learning.optimizers, tff.simulation.datasets
    cooling = keras.optimizers.schedules.CosineDecay(1.0, max(options.rounds, 1))
    training = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn=optimizers.build_sgdm(0.05),
        server_optimizer_fn=optimizers.schedule_learning_rate(
            optimizers.build_sgdm(momentum=0.9), cooling
        ),
    )
    evaluation = tff.learning.algorithms.build_fed_eval(model_fn)
    test_data = [tf.data.Dataset.from_tensor_slices(test).batch(1000)]

    labels = train[1]
    partitions = {
        "IID": datasets.iid_partition(len(labels), CLIENTS, seed=options.seed),
        "non-IID (Dirichlet, alpha 0.1)": datasets.dirichlet_partition(
            labels, CLIENTS, alpha=0.1, seed=options.seed
        ),
    }
    for name, owners in partitions.items():
        source = datasets.ClientData.from_arrays(train, owners).as_data_source(
            batch_size=20, shuffle=True, replace=False, seed=options.seed
        )
        cohorts = source.iterator()
        state = training.initialize()
        progress = trange(options.rounds, desc=name, unit="round", leave=False, disable=None)
        for _ in progress:
            state, metrics = training.next(state, cohorts.select(CLIENTS_PER_ROUND))
            progress.set_postfix(loss=metrics["client_work"]["train"]["loss"], refresh=False)

        weights = training.get_model_weights(state)
        tested = evaluation.set_model_weights(evaluation.initialize(), weights)
        results = evaluation.next(tested, test_data).metrics["client_work"]["eval"]
        print(f"{name}: {results['current_round_metrics']['accuracy']:.1%} test accuracy")


if __name__ == "__main__":
    main()
