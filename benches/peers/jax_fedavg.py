"""The `fedavg` workload in plain JAX: one jitted round, lax.map over stacked client arrays."""

import jax
import jax.numpy as jnp
from jax_task import local_epoch, run


def one_round(w, x, y, n):
    trained = jax.lax.map(lambda d: local_epoch(w, *d), (x, y))
    return jax.tree.map(lambda p: jnp.tensordot(n / n.sum(), p, 1), trained)


run("jax", jax.__version__, one_round)
