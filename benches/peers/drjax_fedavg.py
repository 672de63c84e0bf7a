"""The `fedavg` workload on DrJAX (one jitted round over stacked client arrays)."""

import drjax
from jax_task import CLIENTS, local_epoch, run


@drjax.program(clients=CLIENTS)
def one_round(w, x, y, n):
    trained = drjax.map_fn(local_epoch, (drjax.broadcast(w), x, y))
    return drjax.reduce_weighted_mean(trained, [n] * len(trained))  # one weight per leaf


run("drjax", drjax.__version__, one_round)
