"""The local context that rewrites secure intrinsics by itself."""

from collections.abc import Collection
from typing import Any

from fedcore.backends.passes import checked_passes
from fedcore.backends.secure_rewrite import replace_secure_nodes
from fedcore.runtime.context import Evaluator, ExecutionContext
from fedcore.tracing.context import AsyncContext, SyncContext, set_default_context


def local_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    evaluator: Evaluator = "fused",
    use_kernels: bool = True,
    disabled_passes: Collection[str] = (),
) -> SyncContext:
    """As `native.local_context`, and it runs secure intrinsics.

    It simulates them, and gives no privacy.
    """
    return ExecutionContext(
        replace_secure_nodes,
        default_num_clients,
        max_concurrent_computation_calls,
        evaluator,
        use_kernels,
        checked_passes(disabled_passes),
    )


# TFF's names. fedcore has no C++ worker.
create_sync_test_cpp_execution_context = local_context


def set_sync_test_cpp_execution_context(*args: Any, **kwargs: Any) -> None:
    """Makes `local_context(*args, **kwargs)` the default context."""
    set_default_context(local_context(*args, **kwargs))


def create_async_test_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    evaluator: Evaluator = "fused",
    use_kernels: bool = True,
) -> AsyncContext:
    """As `local_context`, but a call gives a coroutine, which runs it on another thread."""
    from fedcore.backends.threaded import ThreadedContext  # asyncio is slow to import.

    limit = max_concurrent_computation_calls
    return ThreadedContext(
        local_context(default_num_clients, limit, evaluator=evaluator, use_kernels=use_kernels)
    )


def set_async_test_cpp_execution_context(*args: Any, **kwargs: Any) -> None:
    """Makes `create_async_test_cpp_execution_context(*args, **kwargs)` the default context."""
    set_default_context(create_async_test_cpp_execution_context(*args, **kwargs))
