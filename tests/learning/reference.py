"""FedAvg in plain, eager Keras, and small data to run it on."""

import keras
import numpy as np
import tensorflow as tf

from fedcore import learning

SIZES = (7, 3)
XENT = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
MSE = keras.losses.MeanSquaredError()


def floats(*shape):
    return lambda rng, n: rng.standard_normal((n, *shape), np.float32)


def ints(limit, *shape, dtype=np.int32):
    return lambda rng, n: rng.integers(0, limit, (n, *shape)).astype(dtype)


def clients(x, y, sizes=SIZES):
    """`x` and `y` are nests of `floats` and `ints`."""
    rng = np.random.default_rng(0)
    rows = [tf.nest.map_structure(lambda make, n=n: make(rng, n), (x, y)) for n in sizes]
    return [tf.data.Dataset.from_tensor_slices(r).batch(4) for r in rows]


def stack(*layers, shape=(4,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def model_fn(net, data, loss=XENT, **options):
    return lambda: learning.models.from_keras_model(net, loss, data[0].element_spec, **options)


def fed_avg(net, data, loss=XENT, client=None, server=None, **options):
    client = client or learning.optimizers.build_sgdm(0.1)
    build = learning.algorithms.build_weighted_fed_avg
    return build(model_fn(net, data, loss, **options), client, server)


def run(process, data, rounds=2):
    """The final weights and the last round's metrics."""
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, data)
    return process.get_model_weights(state), metrics["client_work"]["train"]


def eager_fed_avg(
    net, data, loss=XENT, client=None, server=None, metrics=(), rounds=2, proximal_strength=0
):
    """As `run`, by training `net` itself. `client` makes an optimizer, and `server` is one."""
    server = server or keras.optimizers.SGD(1.0)
    for _ in range(rounds):
        everything = net.get_weights()
        start = [w.numpy() for w in net.trainable_weights]
        changes, counts, losses, ends = [], [], [], []
        for metric in metrics:
            metric.reset_state()
        for dataset in data:
            optimizer = client() if client else keras.optimizers.SGD(0.1)
            counts.append(0)
            for layer in net.layers:
                if getattr(layer, "stateful", False):
                    layer.reset_state()
            for x, y in dataset:
                with tf.GradientTape() as tape:
                    predictions = net(x, training=True)
                    fit = loss(y, predictions)
                    total = fit + sum(net.losses)
                    for w, w0 in zip(net.trainable_weights, start, strict=True):
                        total += (
                            proximal_strength
                            / 2
                            * tf.cast(tf.reduce_sum((w - w0) ** 2), total.dtype)
                        )
                    total = optimizer.scale_loss(total)
                optimizer.apply(tape.gradient(total, net.trainable_weights), net.trainable_weights)
                rows = tf.nest.flatten(x)[0].shape[0]
                counts[-1] += rows
                losses.append(float(fit) * rows)
                for metric in metrics:
                    metric.update_state(y, predictions)
            changes.append(
                [w0 - w.numpy() for w0, w in zip(start, net.trainable_weights, strict=True)]
            )
            ends.append([w.numpy() for w in net.non_trainable_weights])
            net.set_weights(everything)
        for w, each in zip(net.non_trainable_weights, zip(*ends, strict=True), strict=True):
            w.assign(np.average(each, 0, counts).astype(each[0].dtype))
        mean = [np.average(c, 0, counts).astype(c[0].dtype) for c in zip(*changes, strict=True)]
        server.apply([tf.constant(change) for change in mean], net.trainable_weights)
    weights = learning.models.ModelWeights.from_model(net).convert_variables_to_arrays()
    return weights, [*(m.result() for m in metrics), sum(losses) / sum(counts), sum(counts)]


def assert_agree(found, expected, tolerance=2e-5):
    """Compares the results of `run` and of `eager_fed_avg`."""
    leaves = tf.nest.flatten((found[0], list(found[1].values())[:-1]))
    for a, b in zip(leaves, tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
