"""Runs computations on a Ray cluster that the program has connected to with `ray.init`.

Workers seldom run at one speed, so a share is cut again into up to four pieces: a half, a quarter
and two eighths of its work. Once a share has run for 0.2 s, an idle worker takes over its last
unstarted piece. The data alone decides the cuts and the order of merging, so on equal CPUs a result
is the same, bit for bit, whoever ran a piece. A share stays whole if:

- it matters which worker runs a client: the pass calls Python, or has seeded random ops other than
  those of a dataset's `map`;
- the pass is vectorised or has no map, so that its data takes longer to move than to compute on;
- it has fewer than four clients for each of a worker's threads, or there is only one worker.

What moves, and when:

- Traced functions, their constants and static lookup tables: once. A worker keeps 64 passes.
- Functions given to `tf.numpy_function` or `tf.py_function`: once, and again if what they close
  over changes. Their side effects stay on the worker.
- A broadcast value: into the object store once a round.
- A `tf.data.Dataset`: into the object store once, and to each worker that needs it once. A worker
  keeps 2 GiB of data.
- The arrays of a `ClientData`: once, up to 1 GiB and a quarter of a node's object store. Beyond
  that, the cohort's rows go each round.
- A map-style data set: once, pickled. Each worker reads its own clients' rows, so it needs any
  files that the data set opens.
- Tensors and lists at the clients: each pass, each share to its worker, and a piece to the worker
  that takes it over.
- Results at the clients: back to the driver, also when a later pass needs them.

The object store lets go of data when you do, and workers drop their copies at the next round.

A pass that cannot leave the process runs in the driver, with one `RuntimeWarning` that says why: a
dataset that calls Python (`from_generator`), a variable or mutable table that a dataset reads or
that was made outside the computation, a map in JAX, a `zero` that changes when it is merged with
itself, or a Python function that cannot be pickled, or imported on the workers.

When something fails:

- An error in your function: the same exception class as locally, for the first client at fault, by
  its index in the whole cohort.
- A worker dies: Ray restarts it and runs its share again. Only a finished share counts, so no
  client is lost or counted twice.
- It dies in three attempts at a share: `RuntimeError` that names the share's clients. The context
  stays usable.
- A node is lost, or the cluster is too small: after `worker_timeout` the share goes to another
  worker, with a warning. A replacement joins when there is room. With no worker left,
  `RuntimeError`.
- Ctrl-C: the round ends at once and the workers' loops stop. A worker stuck in Python code is
  restarted at the next round.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fedcore import _extras
from fedcore._lazy import explain_missing_names
from fedcore.tracing.context import set_default_context

if TYPE_CHECKING:
    from fedcore.backends.ray.execution import RayContext
    from fedcore.runtime.context import Evaluator

__all__ = ["create_ray_execution_context", "set_ray_execution_context"]
explain_missing_names(__name__)


def create_ray_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    num_workers: int | None = None,
    num_cpus_per_worker: float = 1,
    num_gpus_per_worker: float = 0,
    worker_timeout: float = 60,
    simulate_secure_intrinsics: bool = False,
    evaluator: Evaluator = "fused",
    use_kernels: bool = True,
) -> RayContext:
    """A context that divides each round's clients among Ray actors. It never starts Ray.

    The actors hold their CPUs and GPUs until the context is closed or collected.

    After `ray.shutdown()` a round raises `RuntimeError`; after another `ray.init(...)` the context
    starts new workers and sends everything again. Calls from several threads take turns at the
    workers. A worker imports TensorFlow only if the driver has.

    A fraction of a GPU is taken from a single GPU: at 0.4, a node with two GPUs holds four workers,
    not five. Workers take GPU memory as they need it. Neither Ray nor fedcore holds one to its
    fraction, so choose a fraction that its model fits into.

    Args:
        default_num_clients: The number of clients when no argument is placed at the clients.
        max_concurrent_computation_calls: The most threads for a worker; below 1, one for each CPU.
        stream_structs: Without effect.
        num_workers: The number of actors; by default, as many as the cluster's nodes can hold.
        num_cpus_per_worker: The CPUs that each actor reserves, and sizes its thread pools to.
        num_gpus_per_worker: The GPUs that each actor reserves, and may use; or a part of one.
        worker_timeout: The seconds that a worker may take to start or to answer a ping, before its
            share goes to another. It does not limit how long a round takes.
        simulate_secure_intrinsics: Runs secure intrinsics as the test context does, with no
            privacy. Otherwise they are refused.
        evaluator: "fused", or "plain" for the slow client-by-client reference.
        use_kernels: If False, rewritten secure sums run their NumPy bodies, not Rust.
    """
    _extras.load("ray", "ray", "The Ray backend")
    from fedcore.backends.ray import execution, pools

    return execution.RayContext(
        pools.Options(num_workers, num_cpus_per_worker, num_gpus_per_worker, worker_timeout),
        simulate_secure_intrinsics,
        default_num_clients,
        max_concurrent_computation_calls,
        evaluator,
        use_kernels,
    )


def set_ray_execution_context(*args: Any, **kwargs: Any) -> None:
    """Makes `create_ray_execution_context(*args, **kwargs)` the default context."""
    set_default_context(create_ray_execution_context(*args, **kwargs))
