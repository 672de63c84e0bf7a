"""Contexts in which a call returns at once, with references to what it will compute."""

import abc
import asyncio
import functools
from collections.abc import Callable
from typing import Any

from fedcore import checks
from fedcore.backends.threaded import ThreadedContext
from fedcore.program import values
from fedcore.program.references import (
    MaterializableTypeSignature,
    MaterializableValueReference,
    MaterializedValue,
    materialize_value,
)
from fedcore.tracing.computation import Computation, signature_of
from fedcore.tracing.context import AsyncContext, Context, SyncContext, get_context_stack
from fedcore.types import (
    FederatedType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    containers,
    contains_only,
    nests,
    tensors,
)
from fedcore.types.nests import Where


class FederatedContext(SyncContext):
    """A context for programs, which see only what is at the server, and that through references."""

    @abc.abstractmethod
    def invoke(self, comp: Computation, arg: Any) -> Any:
        """Starts `comp` on `arg`, which may hold references, and returns a nest of references."""


def check_in_federated_context() -> None:
    """Raises ValueError unless the current context is a `FederatedContext`."""
    current = get_context_stack().current
    if not isinstance(current, FederatedContext):
        raise checks.invalid(
            "The current context",
            "a program.FederatedContext",
            type(current).__name__,
            "Install program.NativeFederatedContext("
            "backends.native.create_async_local_cpp_execution_context()).",
        )


def contains_only_server_placed_data(type_signature: Type) -> bool:
    """Whether the type holds only tensors and sequences, which are unplaced or at the server."""
    checks.instance(type_signature, Type, "type_signature")
    return contains_only(
        type_signature,
        lambda kind: (
            kind.placement.is_server()
            if isinstance(kind, FederatedType)
            else isinstance(kind, StructType | TensorType | SequenceType)
        ),
    )


class _SharedTask:
    """A task that is cancelled when all who wait for it have been."""

    def __init__(self, task: asyncio.Future[Any]) -> None:
        self.task = task
        self._waiting = 0

    async def result(self) -> Any:
        if not self.task.done():
            self._waiting += 1
            try:
                await asyncio.wait([self.task])
            finally:
                self._waiting -= 1
                if not self._waiting:
                    self.task.cancel()
        if self.task.cancelled():
            # A CancelledError would end, in silence, a task that nobody has cancelled.
            raise RuntimeError(
                "The call behind this reference was cancelled, or its event loop ended first."
            )
        return self.task.result()


class NativeValueReference(MaterializableValueReference):
    """A reference to the result of an asyncio task."""

    def __init__(
        self, task: asyncio.Future[Any], type_signature: MaterializableTypeSignature
    ) -> None:
        checks.instance(task, asyncio.Future, "task")
        checks.instance(type_signature, Type, "type_signature")
        self._shared = _SharedTask(task)
        self._type = type_signature
        # The place of the value within the result.
        self._positions: tuple[int, ...] = ()

    @property
    def type_signature(self) -> MaterializableTypeSignature:
        """The value's type."""
        return self._type

    async def get_value(self) -> MaterializedValue:
        """Waits for the value. If all who wait are cancelled, so is the task."""
        value = await self._shared.result()
        for position in self._positions:
            _, value = (values.children(value, ()) or [])[position]
        return value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NativeValueReference):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<NativeValueReference of {self._type}>"

    def _identity(self) -> object:
        return self._shared.task, self._positions, self._type


class NativeFederatedContext(FederatedContext):
    """Starts each call as an asyncio task, which first waits for the references in its argument.

    A call returns its result's containers, filled with references. References can go into further
    calls, release managers and state managers. `materialize_value` waits for their values.

    - A call needs a running event loop, and its result must be unplaced or at the server.
    - An error in a call is raised where its reference is awaited.
    - Once everything that waits for a call has been cancelled, the call stops, as it would on
      Ctrl-C.
    - fedcore's managers handle values in the order in which `release` or `save` started, whichever
      is ready first.

    Args:
        context: What runs the calls. A synchronous one, such as Ray's, runs them on other threads.
    """

    def __init__(self, context: Context) -> None:
        if not isinstance(context, Context) or isinstance(context, FederatedContext):
            raise checks.mismatch("context", "an execution context", checks.brief(context))
        self._context = context if isinstance(context, AsyncContext) else ThreadedContext(context)

    def invoke(self, comp: Computation, arg: Any) -> Any:
        """Starts `comp` on `arg`, and returns its result's containers, filled with references.

        Raises:
            ValueError: If the result holds a function, or anything at the clients.
            RuntimeError: If no event loop is running.
        """
        kind, signature = comp.type_signature, signature_of(comp)
        if not contains_only_server_placed_data(kind.result):
            expected = "only data that is unplaced or at the server"
            raise checks.invalid(f"{signature.name}, result", expected, kind.result)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                f"{signature.name} was called in a NativeFederatedContext with no running event "
                "loop. Call it inside an `async def`, and start that with asyncio.run."
            ) from None
        needed: list[MaterializableValueReference] = []
        argument = _deferred(arg, kind.parameter, signature.where, needed)

        async def call() -> Any:
            return await self._context.invoke(comp, argument(await materialize_value(needed)))

        return _references(_SharedTask(loop.create_task(call())), kind.result, ())


def _member(kind: Any) -> Any:
    return kind.member if isinstance(kind, FederatedType) and kind.all_equal else kind


def _is_ragged_or_sparse(container: object) -> bool:
    """TensorFlow's containers cannot hold references."""
    classes = map(tensors.tensorflow_class, ("RaggedTensor", "SparseTensor"))
    return container is not None and container in classes


def _deferred(
    value: Any, kind: Type | None, where: Where, needed: list[MaterializableValueReference]
) -> Callable[[list[Any]], Any]:
    """A function from the values of `needed`, to which it adds, to `value` as it now stands.

    It follows the type, since a search of every client's data would hold up the event loop.
    """
    if isinstance(value, MaterializableValueReference):
        needed.append(value)
        return functools.partial(lambda index, known: known[index], len(needed) - 1)
    member = _member(kind)
    if isinstance(member, StructType) and not _is_ragged_or_sparse(type(value)):
        fields = zip(nests.keyed(member), nests.split(value, member, where), strict=True)
        parts = [_deferred(item, child, where.field(key), needed) for (key, child), item in fields]
        names = nests.names_of(member)
        build = containers.builder(containers.plain_container(names), names)
        return lambda known: build([part(known) for part in parts])
    kept = list(value) if type(value) is list else value
    return lambda _: kept


def _references(shared: _SharedTask, kind: Type, positions: tuple[int, ...]) -> Any:
    member = _member(kind)
    if isinstance(member, StructType) and not _is_ragged_or_sparse(member.python_container):
        fields = [_references(shared, child, (*positions, i)) for i, child in enumerate(member)]
        return nests.result_builder(member)(fields)
    reference = NativeValueReference(shared.task, member)
    reference._shared, reference._positions = shared, positions
    return reference
