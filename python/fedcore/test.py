"""Assertions and contexts for users' tests."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from fedcore import checks
from fedcore._lazy import explain_missing_names
from fedcore.ir import nodes, secure
from fedcore.tracing.computation import Computation, node_of
from fedcore.tracing.context import Context, SyncContext, get_context_stack, set_default_context
from fedcore.types import Type, nests

__all__ = [
    "assert_contains_secure_aggregation",
    "assert_contains_unsecure_aggregation",
    "assert_not_contains_secure_aggregation",
    "assert_not_contains_unsecure_aggregation",
    "assert_type_assignable_from",
    "assert_types_equivalent",
    "assert_types_identical",
    "create_runtime_error_context",
    "set_no_default_context",
    "with_context",
    "with_contexts",
]
explain_missing_names(__name__)

_Test: TypeAlias = Callable[..., Any]
_EnvironmentFn: TypeAlias = Callable[[], Iterable[contextlib.AbstractContextManager[object]]]

_UNSECURE = frozenset(
    f"federated_{name}"
    for name in (
        "aggregate",
        "max",
        "mean",
        "min",
        "reservoir",
        "sum",
        "trimmed_mean",
        "weighted_mean",
    )
)


def _aggregations(comp: Computation, is_secure: bool) -> list[str]:
    """An aggregation of an empty struct reveals nothing, and does not count."""
    names = secure.BOUND_NAMES if is_secure else _UNSECURE
    return [
        f"{node.name}: {node.type}"
        for node in nodes.walk(node_of(comp))
        if isinstance(node, nodes.Intrinsic)
        and node.name in names
        and nests.leaf_types(node.type.result.member)
    ]


def _expect_some(found: list[str], what: str) -> None:
    if not found:
        raise AssertionError(f"Expected {what} aggregation in the computation, found none.")


def _expect_none(found: list[str], what: str) -> None:
    if found:
        listed = "".join(f"\n  {line}" for line in found)
        raise AssertionError(f"Expected no {what} aggregation in the computation, found:{listed}")


def assert_contains_secure_aggregation(comp: Computation) -> None:
    """Fails unless `comp` calls a secure sum, at any depth."""
    _expect_some(_aggregations(comp, is_secure=True), "a secure")


def assert_not_contains_secure_aggregation(comp: Computation) -> None:
    """Fails if `comp` calls a secure sum, at any depth."""
    _expect_none(_aggregations(comp, is_secure=True), "secure")


def assert_contains_unsecure_aggregation(comp: Computation) -> None:
    """Fails unless `comp` calls an aggregation other than a secure sum, at any depth."""
    _expect_some(_aggregations(comp, is_secure=False), "an unsecure")


def assert_not_contains_unsecure_aggregation(comp: Computation) -> None:
    """Fails if `comp` calls an aggregation other than a secure sum, at any depth."""
    _expect_none(_aggregations(comp, is_secure=False), "unsecure")


def _as_assertion(check: Any, other: Type) -> None:
    try:
        check(other)
    except TypeError as error:
        raise AssertionError(str(error)) from None


def assert_type_assignable_from(target_type: Type, source_type: Type) -> None:
    """Fails unless `target_type` is assignable from `source_type`."""
    _as_assertion(target_type.check_assignable_from, source_type)


def assert_types_equivalent(first_type: Type, second_type: Type) -> None:
    """Fails unless each type is assignable from the other."""
    _as_assertion(first_type.check_equivalent_to, second_type)


def assert_types_identical(first_type: Type, second_type: Type) -> None:
    """Fails unless the types are equal, Python containers included."""
    _as_assertion(first_type.check_identical_to, second_type)


class _RefusingContext(SyncContext):
    def invoke(self, comp: Computation, arg: Any) -> NoReturn:
        raise RuntimeError(
            f"{comp!r} was called in a context that runs nothing. Install another, as with "
            "test.with_context or backends.native.set_sync_local_cpp_execution_context."
        )


def create_runtime_error_context() -> SyncContext:
    """A context in which every call raises RuntimeError. Computations can still be defined."""
    return _RefusingContext()


def set_no_default_context() -> None:
    """Makes every call raise RuntimeError, unless a context is installed."""
    set_default_context(_RefusingContext())


def with_context(
    context_fn: Callable[[], Context], environment_fn: _EnvironmentFn | None = None
) -> Callable[[_Test], _Test]:
    """A decorator that runs a test, which may be `async`, in a context of its own.

    Args:
        context_fn: Makes the context, anew for each run.
        environment_fn: Gives context managers, which are entered once the context is installed.
    """
    checks.function(context_fn, "context_fn")
    if environment_fn is not None:
        checks.function(environment_fn, "environment_fn")

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with get_context_stack().install(context_fn()), contextlib.ExitStack() as stack:
            for manager in environment_fn() if environment_fn else ():
                stack.enter_context(manager)
            yield

    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with entered():
                return await test(*args, **kwargs)

        return awaited if inspect.iscoroutinefunction(test) else entered()(test)

    return decorate


def with_contexts(*named_contexts: Sequence[Any] | Mapping[str, Any]) -> Callable[[_Test], Any]:
    """A decorator that repeats a method of absl's `parameterized.TestCase` in several contexts.

    Args:
        named_contexts: For each, a suffix for the test's name and the arguments of `with_context`.
    """
    if not named_contexts:
        raise checks.invalid("named_contexts", "at least one", "none")
    from absl.testing import parameterized  # It comes with TensorFlow.

    def decorate(test: _Test) -> Any:
        @functools.wraps(test)
        def called(self: object, *args: Any, **kwargs: Any) -> Any:
            return with_context(*args, **kwargs)(test)(self)

        @functools.wraps(test)
        async def awaited(self: object, *args: Any, **kwargs: Any) -> Any:
            return await called(self, *args, **kwargs)

        repeat = parameterized.named_parameters(*named_contexts)  # type: ignore[no-untyped-call]
        return repeat(awaited if inspect.iscoroutinefunction(test) else called)

    return decorate
