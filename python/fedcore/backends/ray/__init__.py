"""Runs computations on a Ray cluster that the program has connected to with `ray.init`."""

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
        use_kernels: If False, rewritten secure sums run their TensorFlow bodies, not Rust.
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
