"""The context stack."""

from fedcore.tracing.context import (
    ContextStack,
    SyncContext,
    get_context_stack,
    set_default_context,
)

__all__ = ["ContextStack", "SyncContext", "get_context_stack", "set_default_context"]
