"""What the JAX and DrJAX peers share: the data, the network, and timing a jitted round."""

import json
import time

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_platforms", "cpu")
CLIENTS, ROUNDS = 100, 11
rng = np.random.default_rng(0)
X = jax.device_put(rng.random((CLIENTS, 60, 784), dtype=np.float32))
Y = jax.device_put(rng.integers(0, 10, (CLIENTS, 60)))
init = [
    rng.normal(0, 0.05, (64, 784)).T,
    np.zeros(64),
    rng.normal(0, 0.05, (10, 64)).T,
    np.zeros(10),
]
init, counts = jax.device_put((init, np.full(CLIENTS, 60.0)))


def loss(w, x, y):
    logits = jax.nn.relu(x @ w[0] + w[1]) @ w[2] + w[3]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()


def local_epoch(w, x, y):
    def step(w, batch):
        return jax.tree.map(lambda p, g: p - 0.05 * g, w, jax.grad(loss)(w, *batch)), None

    return jax.lax.scan(step, w, (x.reshape(-1, 20, 784), y.reshape(-1, 20)))[0]


def run(peer, version, one_round):
    w, ends, jitted = init, [], jax.jit(one_round)
    for _ in range(ROUNDS):
        w = jax.block_until_ready(jitted(w, X, Y, counts))
        ends.append(time.perf_counter())
    before, after = (float(loss(p, X.reshape(-1, 784), Y.reshape(-1))) for p in (init, w))
    assert after < before
    seconds = float(np.median(np.diff(ends)))
    print(json.dumps({"peer": peer, "version": version, "round_s": seconds}))
