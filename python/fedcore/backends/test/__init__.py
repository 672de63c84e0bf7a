"""Simulates secure intrinsics with ordinary arithmetic. None of this gives privacy."""

from typing import Any, cast

from fedcore._lazy import explain_missing_names
from fedcore.backends import native
from fedcore.backends.secure_rewrite import (
    replace_secure_intrinsics_with_bodies,
    replace_secure_nodes,
)
from fedcore.runtime.context import ExecutionContext
from fedcore.tracing.context import AsyncContext, SyncContext, set_default_context

__all__ = [
    "create_async_test_cpp_execution_context",
    "create_sync_test_cpp_execution_context",
    "local_context",
    "replace_secure_intrinsics_with_bodies",
    "set_async_test_cpp_execution_context",
    "set_sync_test_cpp_execution_context",
]


def local_context(*args: Any, **kwargs: Any) -> SyncContext:
    """`native.local_context(*args, **kwargs)`, which also runs secure intrinsics.

    It simulates them, and gives no privacy.
    """
    context = cast(ExecutionContext, native.local_context(*args, **kwargs))
    context.rewrite = replace_secure_nodes
    return context


# TFF's names. fedcore has no C++ worker.
create_sync_test_cpp_execution_context = local_context


def set_sync_test_cpp_execution_context(*args: Any, **kwargs: Any) -> None:
    """Makes `local_context(*args, **kwargs)` the default context."""
    set_default_context(local_context(*args, **kwargs))


def create_async_test_cpp_execution_context(*args: Any, **kwargs: Any) -> AsyncContext:
    """As `local_context`, but a call gives a coroutine, which runs it on another thread."""
    from fedcore.backends.threaded import ThreadedContext  # asyncio is slow to import.

    return ThreadedContext(local_context(*args, **kwargs))


def set_async_test_cpp_execution_context(*args: Any, **kwargs: Any) -> None:
    """Makes `create_async_test_cpp_execution_context(*args, **kwargs)` the default context."""
    set_default_context(create_async_test_cpp_execution_context(*args, **kwargs))


explain_missing_names(__name__)
