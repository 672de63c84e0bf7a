"""The workloads of `crowd.py`, and `fedavg`, with fedcore in JAX.

    python in_jax.py                 each beside hand-written JAX
    python in_jax.py WORKLOAD MODE   one JSON line

In the mode "model" a round of `from_jax` draws its cohort. The others are local computations. In
"ready" all clients are padded and on the device beforehand, as they are for the hand-written peers.
In "drawn" each round draws and pads its cohort.
"""

import json
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedcore as tff
from peers import tasks
from processes import FEDCORE, HERE, PEERS, last_json
from timing import report

rng = np.random.default_rng(0)
REPEATS = 3
BARS = {("ready", "JAX"): 0.8, ("ready", "DrJAX"): 1, ("model", "Keras"): 1}


def owners_of(clients, least, most):
    return np.repeat(np.arange(clients), rng.integers(least, most + 1, clients))


def cohorts_of(arrays, owners, batch_size, mode):
    """A function that gives a round's data, and that data's type."""
    data = tff.simulation.datasets.ClientData.from_arrays(arrays, owners)
    cohorts = data.as_data_source(batch_size, replace=False, seed=0).iterator()

    def drawn():
        return dict(zip(("batches", "mask"), cohorts.select(owners[-1] + 1).padded(), strict=True))

    ready = jax.device_put(drawn())
    member = jax.tree.map(lambda x: tff.TensorType(x.dtype, x.shape[1:]), ready)
    return drawn if mode == "drawn" else lambda: ready, tff.FederatedType(member, tff.CLIENTS)


def histogram(mode):
    owners = owners_of(1_000_000, 1, 8)
    values = rng.integers(0, 64, len(owners), dtype=np.int32)
    next_data, kind = cohorts_of(values, owners, 4, mode)

    @tff.jax.computation
    def count(data):
        return jnp.zeros(64, jnp.int32).at[data["batches"]].add(data["mask"].astype(jnp.int32))

    total = tff.backends.test.replace_secure_intrinsics_with_bodies(
        tff.federated_computation(
            lambda x: tff.federated_secure_sum(tff.federated_map(count, x), 8), kind
        )
    )
    want = np.bincount(values)
    return lambda: np.testing.assert_array_equal(total(next_data()), want)


def averaging(outputs, losses, rate, weights, rows, owners, batch_size, mode):
    """A function that runs one round of FedAvg, and returns the weights."""
    if mode == "model":
        return from_jax(outputs, losses, rate, weights, rows, owners, batch_size)
    next_data, kind = cohorts_of(rows, owners, batch_size, mode)

    def loss(w, x, y, mask):
        return jnp.sum(mask * losses(outputs(w, x), y)) / jnp.maximum(mask.sum(), 1)

    @tff.jax.computation
    def train(weights, data):
        def step(w, batch):
            slopes = jax.grad(loss)(w, *batch["batches"], batch["mask"])
            return jax.tree.map(lambda p, g: p - rate * g, w, slopes), None

        return jax.lax.scan(step, weights, data)[0], data["mask"].sum(dtype=np.float32)

    held = [tff.TensorType(w.dtype, w.shape) for w in weights]
    one_round = tff.federated_computation(
        lambda w, x: tff.federated_mean(*tff.federated_map(train, (tff.federated_broadcast(w), x))),
        tff.FederatedType(held, tff.SERVER),
        kind,
    )

    def run():
        weights[:] = one_round(weights, next_data())
        return weights

    return run


def from_jax(outputs, losses, rate, weights, rows, owners, batch_size):
    data = tff.simulation.datasets.ClientData.from_arrays(rows, owners)
    source = data.as_data_source(batch_size, replace=False, seed=0)
    model = tff.learning.models.from_jax(weights, outputs, losses, source.federated_type.member)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, optax.sgd(rate))
    state, cohorts = process.initialize(), source.iterator()

    def run():
        nonlocal state
        state = process.next(state, cohorts.select(owners[-1] + 1)).state
        return process.get_model_weights(state).trainable

    return run


def regression(mode):
    owners = owners_of(100_000, 5, 24)
    x = rng.standard_normal((len(owners), 20), np.float32)
    y = (x.sum(1, keepdims=True) > 0).astype(np.float32)

    def losses(logits, y):
        return (jax.nn.softplus(logits) - y * logits)[:, 0]

    weights = [np.zeros((20, 1), np.float32), np.zeros(1, np.float32)]
    run = averaging(lambda w, x: x @ w[0] + w[1], losses, 0.1, weights, (x, y), owners, 8, mode)
    return lambda: np.testing.assert_array_less(0, run()[0])


def fedavg(mode):
    clients = tasks.make_clients("fedavg")
    x, y = map(np.concatenate, zip(*clients, strict=True))
    owners = np.repeat(np.arange(len(clients)), [len(labels) for _, labels in clients])

    def outputs(w, x):
        return jax.nn.relu(x @ w[0] + w[1]) @ w[2] + w[3]

    losses = optax.softmax_cross_entropy_with_integer_labels
    shapes = [(784, 64), (64,), (64, 10), (10,)]
    weights = [rng.standard_normal(shape, np.float32) / 20 for shape in shapes]
    before = losses(outputs(weights, x), y).mean()
    run = averaging(
        outputs, losses, tasks.LEARNING_RATE, weights, (x, y), owners, tasks.BATCH, mode
    )
    assert losses(outputs(run(), x), y).mean() < before
    return run


def measure(workload, mode):
    one_round, seconds = globals()[workload](mode), []
    for _ in range(8):
        start = time.perf_counter()
        one_round()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"round_s": statistics.median(seconds[1:])}))


def main():
    for workload in ("histogram", "regression", "fedavg"):
        modes = ("ready", "drawn") if workload == "histogram" else ("model", "ready", "drawn")
        commands = {mode: (FEDCORE, __file__, workload, mode) for mode in modes}
        peers = {"JAX": (PEERS, HERE / "crowd.py", "jax", workload)}
        if workload == "regression":
            peers["Keras"] = (FEDCORE, HERE / "crowd.py", "fedcore", workload)
        if workload == "fedavg":
            peers = {
                n: (PEERS, HERE / "peers" / f"{n.lower()}_fedavg.py") for n in ("JAX", "DrJAX")
            }
        runs = [
            {name: last_json(*command)["round_s"] for name, command in (commands | peers).items()}
            for _ in range(REPEATS)
        ]
        times = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        for mode in commands:
            for peer in peers:
                label = "from_jax" if mode == "model" else f"data {mode}"
                if peer != "Keras" or mode == "model":
                    report(
                        f"{workload}, {label}",
                        times[mode],
                        peer,
                        times[peer],
                        BARS.get((mode, peer)),
                    )


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
