"""Rounds as TFF's users write them. One source for both libraries; a JSON line each.

    python real_workloads.py fedcore|tensorflow_federated [WORKLOAD ...]

`round_s` is the median call after the first; `datasets_s` is what making its datasets took.
"""

import argparse
import collections
import importlib
import json
import os
import statistics
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

tff = importlib.import_module(sys.argv[1] if __name__ == "__main__" else "fedcore")
keras, layers = tf.keras, tf.keras.layers
rng = np.random.default_rng(0)
ROUNDS = 4
clock = time.perf_counter


def images(count):
    """Each class lights up a row of its own, so there is something to learn."""
    labels = rng.integers(0, 10, count, dtype=np.int32)
    pixels = rng.random((count, 28, 28), dtype=np.float32) / 4
    pixels[np.arange(count), 2 * labels] += 0.75
    return collections.OrderedDict(label=labels, pixels=pixels)


def population(clients, examples):
    return tff.simulation.datasets.TestClientData({f"c{i:04}": examples() for i in range(clients)})


def image_batches(shape, epochs):
    def to_inputs(batch):
        return collections.OrderedDict(x=tf.reshape(batch["pixels"], shape), y=batch["label"])

    return lambda data: (
        data.repeat(epochs).shuffle(100, seed=1).batch(20).map(to_inputs).prefetch(10)
    )


def rounds(data, preprocess, cohort, step):
    losses = []
    for _ in range(ROUNDS):
        chosen = rng.choice(data.client_ids, cohort, replace=False)
        start = clock()
        datasets = [preprocess(data.create_tf_dataset_for_client(str(c))) for c in chosen]
        made = clock()
        losses.append(step(datasets))
        yield made - start, clock() - made
    assert losses[-1] < losses[0], losses


def fed_avg(network, data, preprocess, cohort, rate):
    spec = preprocess(data.create_tf_dataset_for_client(data.client_ids[0])).element_spec

    def model_fn():
        return tff.learning.models.from_keras_model(
            network(),
            input_spec=spec,
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=[keras.metrics.SparseCategoricalAccuracy()],
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, tff.learning.optimizers.build_sgdm(rate)
    )
    state = process.initialize()

    def step(datasets):
        nonlocal state
        output = process.next(state, datasets)
        state = output.state
        return output.metrics["client_work"]["train"]["loss"]

    return rounds(data, preprocess, cohort, step)


def perceptron():
    return keras.Sequential(
        [keras.Input((784,)), layers.Dense(64, activation="relu"), layers.Dense(10)]
    )


def pipeline():
    """100 of 400 clients a round, each through repeat, shuffle, batch, map and prefetch."""
    data = population(400, lambda: images(rng.integers(30, 91)))
    return fed_avg(perceptron, data, image_batches([-1, 784], 1), 100, 0.05)


def preprocessed():
    """The same, with the steps given once to `ClientData.preprocess`."""
    data = population(400, lambda: images(rng.integers(30, 91))).preprocess(
        image_batches([-1, 784], 1)
    )
    return fed_avg(perceptron, data, lambda dataset: dataset, 100, 0.05)


def config_object():
    """The same, with a map that reads a parsed flag."""
    flags = argparse.Namespace(width=784)

    def to_inputs(batch):
        pixels = tf.reshape(batch["pixels"], [-1, flags.width])
        return collections.OrderedDict(x=pixels, y=batch["label"])

    data = population(400, lambda: images(rng.integers(30, 91)))
    return fed_avg(perceptron, data, lambda d: d.shuffle(100).batch(20).map(to_inputs), 100, 0.05)


def seeded_augmentation():
    """The same, with a random crop and flip of each example, after a global seed."""

    def augmented(example):
        wide = tf.pad(example["pixels"][..., None], [[0, 0], [2, 2], [0, 0]])
        image = tf.image.random_flip_left_right(tf.image.random_crop(wide, [28, 28, 1]))
        return collections.OrderedDict(x=tf.reshape(image, [784]), y=example["label"])

    def preprocess(data):
        return data.shuffle(100).map(augmented, num_parallel_calls=tf.data.AUTOTUNE).batch(20)

    tf.random.set_seed(0)
    data = population(400, lambda: images(rng.integers(30, 91)))
    return fed_avg(perceptron, data, preprocess, 100, 0.05)


def own_constructors():
    """The `pipeline` round, with each dataset made by TensorFlow's `from_tensor_slices`."""
    rows = {str(client): images(rng.integers(30, 91)) for client in range(400)}
    data = argparse.Namespace(
        client_ids=list(rows),
        create_tf_dataset_for_client=lambda name: tf.data.Dataset.from_tensor_slices(rows[name]),
    )
    return fed_avg(perceptron, data, image_batches([-1, 784], 1), 100, 0.05)


def other_steps():
    """The same round, with a step that only tf.data can take."""
    batches = image_batches([-1, 784], 1)
    data = population(400, lambda: images(rng.integers(30, 91)))
    return fed_avg(perceptron, data, lambda d: batches(d).unbatch().batch(20), 100, 0.05)


def handwritten():
    """The same round by hand: a model made inside the computation, and `iter(dataset)`."""
    data, preprocess = (
        population(400, lambda: images(rng.integers(30, 91))),
        image_batches([-1, 784], 1),
    )
    weights = [np.asarray(w) for w in perceptron().get_weights()]
    weights_type = tff.to_type([tff.TensorType(np.float32, w.shape) for w in weights])
    data_type = tff.SequenceType(
        collections.OrderedDict(
            x=tff.TensorType(np.float32, [None, 784]), y=tff.TensorType(np.int32, [None])
        )
    )

    @tf.function
    def descend(network, dataset, start):
        for variable, value in zip(network.trainable_variables, start, strict=False):
            variable.assign(value)
        total, steps = 0.0, 0.0
        for batch in iter(dataset):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(
                    tf.nn.sparse_softmax_cross_entropy_with_logits(
                        batch["y"], network(batch["x"], training=True)
                    )
                )
            for variable, slope in zip(
                network.trainable_variables,
                tape.gradient(loss, network.trainable_variables),
                strict=False,
            ):
                variable.assign_sub(0.05 * slope)
            total, steps = total + loss, steps + 1
        return [tf.convert_to_tensor(v) for v in network.trainable_variables], total / steps

    train = tff.tensorflow.computation(
        lambda d, w: descend(perceptron(), d, w), data_type, weights_type
    )
    one_round = tff.federated_computation(
        lambda w, d: tff.federated_mean(tff.federated_map(train, (d, tff.federated_broadcast(w)))),
        tff.FederatedType(weights_type, tff.SERVER),
        tff.FederatedType(data_type, tff.CLIENTS),
    )

    def step(datasets):
        nonlocal weights
        weights, loss = one_round(weights, datasets)
        return loss

    return rounds(data, preprocess, 100, step)


def emnist_cnn():
    """The EMNIST network of Reddi et al. 2021 (1.2M weights): 10 clients of about 100 examples."""

    def network():
        return keras.Sequential(
            [
                keras.Input((28, 28, 1)),
                layers.Conv2D(32, 3, activation="relu"),
                layers.Conv2D(64, 3, activation="relu"),
                layers.MaxPool2D(),
                layers.Dropout(0.25),
                layers.Flatten(),
                layers.Dense(128, activation="relu"),
                layers.Dropout(0.5),
                layers.Dense(62),
            ]
        )

    data = population(40, lambda: images(rng.integers(80, 121)))
    return fed_avg(network, data, image_batches([-1, 28, 28, 1], 1), 10, 0.1)


def resnet():
    """Three residual blocks with group normalisation: 10 clients of 3 batches of 20."""

    def network():
        hidden = layers.Conv2D(16, 3, padding="same")(inputs := keras.Input((28, 28, 1)))
        for width, stride in (16, 1), (32, 2), (64, 2):
            branch = layers.GroupNormalization(2)(layers.Conv2D(width, 3, stride, "same")(hidden))
            branch = layers.Conv2D(width, 3, 1, "same")(layers.ReLU()(branch))
            shortcut = layers.Conv2D(width, 1, stride)(hidden)
            hidden = layers.ReLU()(layers.GroupNormalization(2)(branch) + shortcut)
        return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(hidden)))

    data = population(40, lambda: images(60))
    return fed_avg(network, data, image_batches([-1, 28, 28, 1], 1), 10, 0.05)


def tokens(vocabulary, rows, length):
    return {
        "tokens": np.minimum(rng.zipf(1.3, (rows, length + 1)), vocabulary - 1).astype(np.int32)
    }


def next_token(batch_size):
    return lambda data: (
        data.shuffle(50, seed=1)
        .batch(batch_size)
        .map(
            lambda batch: collections.OrderedDict(
                x=batch["tokens"][:, :-1], y=batch["tokens"][:, 1:]
            )
        )
    )


def shakespeare_lstm():
    """Their character model, two LSTMs of 256: 10 clients of 8 lines of 80, in batches of 4."""

    def network():
        return keras.Sequential(
            [
                keras.Input((80,), dtype="int32"),
                layers.Embedding(90, 8),
                layers.LSTM(256, return_sequences=True),
                layers.LSTM(256, return_sequences=True),
                layers.Dense(90),
            ]
        )

    return fed_avg(network, population(40, lambda: tokens(90, 8, 80)), next_token(4), 10, 0.5)


def embedding():
    """A table of 100,000 x 32, of which each of 100 clients touches a few hundred rows."""

    def network():
        return keras.Sequential(
            [
                keras.Input((20,), dtype="int32"),
                layers.Embedding(100_000, 32),
                layers.GlobalAveragePooling1D(),
                layers.Dense(2),
            ]
        )

    def preprocess(data):
        return (
            data.shuffle(50, seed=1)
            .batch(16)
            .map(
                lambda batch: collections.OrderedDict(
                    x=batch["tokens"][:, :-1], y=tf.cast(batch["tokens"][:, -1] > 100, tf.int32)
                )
            )
        )

    return fed_avg(network, population(400, lambda: tokens(100_000, 48, 20)), preprocess, 100, 0.1)


WORKLOADS = [
    "pipeline",
    "preprocessed",
    "config_object",
    "seeded_augmentation",
    "own_constructors",
    "other_steps",
    "handwritten",
    "resnet",
    "emnist_cnn",
    "shakespeare_lstm",
    "embedding",
]

if __name__ == "__main__":
    for name in sys.argv[2:] or WORKLOADS:
        (_, first), *later = globals()[name]()
        datasets_s, round_s = map(statistics.median, zip(*later, strict=False))
        print(
            json.dumps(
                {"workload": name, "first_s": first, "round_s": round_s, "datasets_s": datasets_s}
            ),
            flush=True,
        )
