"""Computations, and the decorator logic that federated and local ones share."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any, Concatenate, Protocol, TypeAlias, TypeVar, cast, overload

from fedcore import checks
from fedcore._rebuilding import ContainerForm
from fedcore.ir import nodes, printing
from fedcore.tracing.context import get_context_stack
from fedcore.tracing.signatures import PythonFunction, Signature
from fedcore.types import FunctionType, StructType, Type, arrays, core, to_type
from fedcore.types.nests import Where

Tracer: TypeAlias = Callable[[PythonFunction, Signature, Type | None], nodes.Node[FunctionType]]


_Wrapper = TypeVar("_Wrapper", "Computation", "PolymorphicComputation")


class TypedObject(abc.ABC):
    """Anything with a `type_signature`."""

    @property
    @abc.abstractmethod
    def type_signature(self) -> Type:
        """The object's type."""


class Computation(TypedObject):
    """A typed function. What a call does depends on the current context."""

    _node: nodes.Node[FunctionType]
    _signature: Signature

    # Not `__init__`, whose arguments `mock.create_autospec(Computation)` would demand of each call.
    def __new__(cls, node: nodes.Node[FunctionType], signature: Signature) -> Computation:
        self = super().__new__(cls)
        self._node, self._signature = node, signature
        return self

    def __getnewargs__(self) -> tuple[nodes.Node[FunctionType], Signature]:
        return self._node, self._signature

    @property
    def type_signature(self) -> FunctionType:
        return self._node.type

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        argument = self._signature.pack(self._node.type.parameter, args, kwargs)
        return get_context_stack().current.invoke(self, argument)

    def __str__(self) -> str:
        return printing.to_text(self._node)

    def __repr__(self) -> str:
        return f"<Computation {self._signature.name}: {self._node.type}>"


class PolymorphicComputation:
    """A function declared without types. It is traced once for each type that it is called on."""

    def __init__(self, function: PythonFunction, tracer: Tracer) -> None:
        self._function = function
        self._tracer = tracer
        self._traced: dict[
            tuple[Type | None, bool], list[tuple[list[ContainerForm], Computation]]
        ] = {}
        self._loosened: set[tuple[Type, bool, Type]] = set()

    def fn_for_argument_type(self, arg_type: Type | None) -> Computation:
        """The computation for a parameter of this type."""
        return self._specialise(arg_type, is_many=False)

    def _specialise(self, parameter: Type | None, is_many: bool) -> Computation:
        # Equal types may give different results, such as defaultdicts with different factories.
        forms = core.forms(parameter)
        for known, traced in self._traced.get((parameter, is_many), ()):
            if all(map(ContainerForm.is_like, known, forms)):
                return traced
        traced = _trace(self._function, self._tracer, parameter, is_many)
        self._traced.setdefault((parameter, is_many), []).append((forms, traced))
        return traced

    def _specialise_or_loosen(
        self, parameter: Type, is_many: bool, loosen: Callable[[], Type]
    ) -> Computation:
        """For `parameter`, or if the function refuses it, for another that the argument fits."""
        if self._loosened and (parameter, is_many, loose := loosen()) in self._loosened:
            return self._specialise(loose, is_many)
        try:
            return self._specialise(parameter, is_many)
        except (TypeError, ValueError):
            if (loose := loosen()) != parameter:
                with contextlib.suppress(TypeError, ValueError):
                    traced = self._specialise(loose, is_many)
                    self._loosened.add((parameter, is_many, loose))
                    return traced
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        argument, is_many = self._function.gather(args, kwargs)
        where = Where(f"{self._function.name}, argument")
        comp = self._specialise_or_loosen(
            arrays.infer_type(argument, where),
            is_many,
            lambda: arrays.infer_type(argument, where, float64_as_float=True),
        )
        return get_context_stack().current.invoke(comp, argument)

    def __repr__(self) -> str:
        return f"<polymorphic Computation {self._function.name}>"


def node_of(comp: object, argument_name: str = "comp") -> nodes.Node[FunctionType]:
    """The IR of a computation that a user passed as `argument_name`."""
    return checked(comp, argument_name)._node


def checked(comp: object, argument_name: str) -> Computation:
    if isinstance(comp, Computation):
        return comp
    advice = "Give it its parameter types." if isinstance(comp, PolymorphicComputation) else ""
    raise Where(argument_name).mismatch("a computation", repr(comp), advice)


def signature_of(comp: Computation) -> Signature:
    return comp._signature


def _trace(
    function: PythonFunction, tracer: Tracer, parameter: Type | None, is_many: bool
) -> Computation:
    parameter, signature = function.declare(parameter, is_many)
    return _named_after(function, Computation(tracer(function, signature, parameter), signature))


def _named_after(function: PythonFunction, wrapper: _Wrapper) -> _Wrapper:
    functools.update_wrapper(wrapper, function.function, updated=())
    return wrapper


class Decorator(Protocol):
    """What each use of a decorator of computations gives, for type checkers and editors."""

    # The first is for dtypes such as `np.float32`, which could also be called.
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, parameter_type: type, /, *more_types: object
    ) -> Callable[[Callable[..., object]], Computation]: ...

    @overload
    def __call__(self, function: Callable[[], object], /) -> Computation: ...

    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, ...], object], /
    ) -> PolymorphicComputation: ...

    @overload
    def __call__(
        self, function: Callable[..., object], parameter_type: object, /, *more_types: object
    ) -> Computation: ...

    @overload
    def __call__(self, *types: object) -> Callable[[Callable[..., object]], Computation]: ...


def decorator(function: Callable[..., object]) -> Decorator:
    return cast(Decorator, function)


def wrap(tracer: Tracer, args: tuple[Any, ...]) -> Any:
    """Serves `@wrapper`, `@wrapper(*types)` and `wrapper(function, *types)`."""
    has_function = bool(args) and callable(args[0]) and not isinstance(args[0], type)
    specs = args[1:] if has_function else args
    types = [] if len(specs) == 1 and specs[0] is None else [to_type(spec) for spec in specs]

    def decorate(python_function: Callable[..., object]) -> Computation | PolymorphicComputation:
        checks.function(python_function, "The decorated object")
        function = PythonFunction(python_function)
        if len(types) > 1:
            return _trace(function, tracer, StructType.unnamed(*types), is_many=True)
        if types or not function.takes_arguments:
            return _trace(function, tracer, types[0] if types else None, is_many=False)
        return _named_after(function, PolymorphicComputation(function, tracer))

    return decorate(args[0]) if has_function else decorate
