"""The model and the process of the training workloads, for fedcore or TFF."""

import numpy as np
import tensorflow as tf

from peers import tasks


def datasets(task: str):
    return [
        tf.data.Dataset.from_tensor_slices(rows).batch(tasks.BATCH)
        for rows in tasks.make_clients(task)
    ]


def client_data(tff):
    """The clients of `fedavg`, backed by arrays."""
    clients = tasks.make_clients("fedavg")
    arrays = tuple(map(np.concatenate, zip(*clients, strict=True)))
    owners = np.repeat(np.arange(len(clients)), [len(labels) for _, labels in clients])
    return tff.simulation.datasets.ClientData.from_arrays(arrays, owners)


def build_process(tff, task: str, input_spec, aggregator=None):
    """FedAvg on a 784-64-10 network, or for "cnn" on one of two convolutions."""

    def model_fn():
        layers = tf.keras.layers
        if task == "cnn":
            body = [
                layers.Reshape((28, 28, 1)),
                layers.Conv2D(8, 3, activation="relu"),
                layers.MaxPooling2D(),
                layers.Conv2D(16, 3, activation="relu"),
                layers.MaxPooling2D(),
                layers.Flatten(),
            ]
        else:
            body = [layers.Dense(64, activation="relu")]
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential([tf.keras.Input((784,)), *body, layers.Dense(10)]),
            input_spec=input_spec,
            loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
        )

    optimizer = tff.learning.optimizers.build_sgdm(tasks.LEARNING_RATE)
    return tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, optimizer, model_aggregator=aggregator
    )
