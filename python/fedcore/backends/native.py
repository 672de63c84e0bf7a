"""The default backend, which runs computations in this process."""

from collections.abc import Collection
from typing import Any

from fedcore._lazy import explain_missing_names
from fedcore.backends.passes import checked_passes
from fedcore.runtime.context import Evaluator, ExecutionContext, refuse_secure_intrinsics
from fedcore.tracing.context import AsyncContext, SyncContext, set_default_context

__all__ = [
    "create_async_local_cpp_execution_context",
    "create_sync_local_cpp_execution_context",
    "local_context",
    "set_async_local_cpp_execution_context",
    "set_sync_local_cpp_execution_context",
]


def local_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    evaluator: Evaluator = "fused",
    use_kernels: bool = True,
    disabled_passes: Collection[str] = (),
) -> SyncContext:
    """A context that runs computations in this process, and refuses secure intrinsics.

    Args:
        default_num_clients: The number of clients when no argument is placed at the clients.
        max_concurrent_computation_calls: The most threads to use; below 1, one for each core.
        stream_structs: Without effect, since nothing is sent to another process.
        evaluator: "fused", or "plain" for the slow client-by-client reference.
        use_kernels: If False, rewritten secure sums run their NumPy bodies, not Rust.
        disabled_passes: The names of optimisations to do without, such as "lockstep".
    """
    return ExecutionContext(
        refuse_secure_intrinsics,
        default_num_clients,
        max_concurrent_computation_calls,
        evaluator,
        use_kernels,
        checked_passes(disabled_passes),
    )


# TFF's names. fedcore has no C++ worker.
create_sync_local_cpp_execution_context = local_context


def set_sync_local_cpp_execution_context(*args: Any, **kwargs: Any) -> None:
    """Makes `local_context(*args, **kwargs)` the default context."""
    set_default_context(local_context(*args, **kwargs))


def create_async_local_cpp_execution_context(*args: Any, **kwargs: Any) -> AsyncContext:
    """As `local_context`, but a call gives a coroutine, which runs it on another thread."""
    from fedcore.backends.threaded import ThreadedContext  # asyncio is slow to import.

    return ThreadedContext(local_context(*args, **kwargs))


def set_async_local_cpp_execution_context(*args: Any, **kwargs: Any) -> None:
    """Makes `create_async_local_cpp_execution_context(*args, **kwargs)` the default context."""
    set_default_context(create_async_local_cpp_execution_context(*args, **kwargs))


explain_missing_names(__name__)
