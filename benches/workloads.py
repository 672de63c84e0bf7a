"""The reference workloads, one source for both libraries. Prints a JSON line each.

    python workloads.py fedcore|tensorflow_federated [WORKLOAD ...]

`first_s` is the first call, tracing included; `round_s` is the median of the later ones.
Every round gets fresh values or new weights, and every result is checked.
"""

import importlib
import json
import os
import statistics
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

import training
from peers import tasks

tff = importlib.import_module(sys.argv[1])
rewrite = tff.backends.test.replace_secure_intrinsics_with_bodies
rng = np.random.default_rng(0)
ROUNDS = 4
SCALE = tasks.SCALE


def clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


def timed(fn, *args):
    start = time.perf_counter()
    result = fn(*args)
    return result, time.perf_counter() - start


def secure_sum():
    """10,000 clients, a separate int32[1000] array each, 16 bits."""
    total = rewrite(
        tff.federated_computation(
            lambda x: tff.federated_secure_sum_bitwidth(x, 16),
            clients(tff.TensorType(np.int32, [1000 * SCALE])),
        )
    )
    for _ in range(ROUNDS):
        values = rng.integers(0, 2**16, (10_000, 1000 * SCALE), dtype=np.int32)
        result, seconds = timed(total, [row.copy() for row in values])
        np.testing.assert_array_equal(result, values.sum(0))
        yield seconds


def map_mean():
    """10,000 clients, a Python float each: broadcast, map, mean."""
    error = tff.tensorflow.computation(lambda a, b: (a - b) ** 2, np.float32, np.float32)
    mean = tff.federated_computation(
        lambda s, x: tff.federated_mean(tff.federated_map(error, (tff.federated_broadcast(s), x))),
        tff.FederatedType(np.float32, tff.SERVER),
        clients(np.float32),
    )
    for _ in range(ROUNDS):
        values = rng.random(10_000 * SCALE)
        result, seconds = timed(mean, 0.5, values.tolist())
        np.testing.assert_allclose(result, np.mean((values - 0.5) ** 2), rtol=1e-3)
        yield seconds


def histogram():
    """1,000 clients, a tf.data.Dataset of 20 to 60 values each: reduce, then secure sum."""
    rows = [rng.integers(0, 64, rng.integers(20, 61), dtype=np.int32) for _ in range(1000 * SCALE)]
    data = [tf.data.Dataset.from_tensor_slices(r).batch(20) for r in rows]
    kind = tff.program.DatasetDataSource(data).federated_type

    @tff.tensorflow.computation(kind.member)
    def count(dataset):
        return dataset.reduce(
            tf.zeros([64], tf.int32),
            lambda a, b: a + tf.math.bincount(b, minlength=64, maxlength=64),
        )

    total = rewrite(
        tff.federated_computation(
            lambda x: tff.federated_secure_sum(tff.federated_map(count, x), 60), kind
        )
    )
    for _ in range(ROUNDS):
        chosen = rng.integers(0, len(data), len(data)) if _ else np.arange(len(data))
        result, seconds = timed(total, [data[i] for i in chosen])
        np.testing.assert_array_equal(
            result, np.bincount(np.concatenate([rows[i] for i in chosen]), minlength=64)
        )
        yield seconds


def train(name, aggregator=None):
    data = training.datasets(name)
    process = training.build_process(tff, name, data[0].element_spec, aggregator)
    state, losses = process.initialize(), []
    for _ in range(2 * ROUNDS):
        output, seconds = timed(process.next, state, data)
        state = output.state
        losses.append(output.metrics["client_work"]["train"]["loss"])
        yield seconds
    assert losses[-1] < losses[0], losses


def fedavg():
    """100 clients of 60 examples, batch 20, a 784-64-10 network, SGD at 0.05."""
    return train("fedavg")


def fedavg_secure():
    """The same, with the updates and their weights quantised and summed securely."""
    secure = tff.aggregators.SecureSumFactory
    with tff.framework.get_context_stack().install(
        tff.backends.test.create_sync_test_cpp_execution_context()
    ):
        yield from train("fedavg", tff.aggregators.MeanFactory(secure(8.0), secure(64.0, 0.0)))


def cnn():
    """The clients of `fedavg`, and a network of two convolutions."""
    return train("cnn")


def unequal():
    """The network of `fedavg`, and clients of very unequal sizes."""
    return train("unequal")


for name in sys.argv[2:] or ["secure_sum", "map_mean", "histogram", "fedavg"]:
    first, *later = globals()[name]()
    print(
        json.dumps({"workload": name, "first_s": first, "round_s": statistics.median(later)}),
        flush=True,
    )
