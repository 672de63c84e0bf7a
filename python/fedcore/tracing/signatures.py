"""Maps between Python's many arguments and a computation's one parameter."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedcore.structure import Struct
from fedcore.types import StructType, Type, core, nests
from fedcore.types.nests import Where


@dataclasses.dataclass(frozen=True)
class _AllArguments(Where):
    """The place of a parameter whose fields are the Python function's arguments."""

    name: str = ""

    def field(self, key: str | int) -> Where:
        return Where(f"{self.name}, argument {key}")


@dataclasses.dataclass(frozen=True)
class Signature:
    """How a computation was declared in Python."""

    name: str
    # The Python parameter that takes the whole argument; None if its fields are spread out.
    parameter_name: str | None

    @property
    def where(self) -> Where:
        if self.parameter_name is None:
            return _AllArguments(f"{self.name}, arguments", name=self.name)
        return Where(f"{self.name}, argument {self.parameter_name}")

    def pack(self, parameter: Type | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The one value that the arguments of a call stand for."""
        if parameter is None:
            if args or kwargs:
                raise TypeError(f"{self.name} takes no arguments, found {len(args) + len(kwargs)}.")
            return None
        if not args and list(kwargs) == [self.parameter_name]:
            return next(iter(kwargs.values()))
        if len(args) == 1 and not kwargs:
            return args[0]
        names = (None,) * len(args) + tuple(kwargs)
        order = nests.align(parameter, names) if isinstance(parameter, StructType) else None
        if order is None:
            keywords = f" and the keywords {', '.join(kwargs)}" if kwargs else ""
            raise TypeError(
                f"{self.name}: expected arguments for {parameter}, found {len(args)} "
                f"positional{keywords}."
            )
        values = (*args, *kwargs.values())
        return Struct.unnamed(*(values[index] for index in order))


class PythonFunction:
    """A user's function, and the ways in which it can take a parameter."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        inner = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        self._signature = inspect.signature(function)
        self._positional = [
            parameter.name
            for parameter in self._signature.parameters.values()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]

    @property
    def takes_arguments(self) -> bool:
        parameters = self._signature.parameters.values()
        return not self._accepts(0) or any(p.kind is p.VAR_POSITIONAL for p in parameters)

    def _accepts(self, count: int, keywords: Sequence[str] = ()) -> bool:
        try:
            self._signature.bind(*range(count), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True

    def gather(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, bool]:
        """The value of a call made without declared types, and whether it is many arguments."""
        if len(args) == 1 and not kwargs:
            return args[0], False
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}.") from None
        if len(bound.args) == 1 and not bound.kwargs:
            return bound.args[0], False
        return Struct([*((None, value) for value in bound.args), *bound.kwargs.items()]), True

    def declare(self, parameter: Type | None, is_many: bool) -> tuple[Type | None, Signature]:
        """The parameter's type, with Python's names if it is spread out, and the signature."""
        if parameter is None:
            if not self._accepts(0):
                raise TypeError(f"{self.name}{self._signature}: expected no required parameters.")
            return None, Signature(self.name, None)
        if isinstance(parameter, StructType) and (is_many or not self._accepts(1)):
            names = nests.names_of(parameter)
            count, keywords = _leading_unnamed(names)
            if None not in names[count:] and self._accepts(count, keywords):
                if count <= len(self._positional):
                    names = (*self._positional[:count], *keywords)
                container = None if None in names else collections.OrderedDict
                return core.struct_type(names, parameter, container), Signature(self.name, None)
        if not self._accepts(1):
            raise TypeError(f"{self.name}{self._signature} cannot take a value of {parameter}.")
        return parameter, Signature(self.name, next(iter(self._positional), "args"))

    def call(self, signature: Signature, parameter: Any, argument: Any) -> Any:
        """Calls the function on a stand-in for the parameter that `declare` gave."""
        if parameter is None:
            result = self.function()
        elif signature.parameter_name is not None:
            result = self.function(argument)
        else:
            names = nests.names_of(parameter)
            values = list(argument.values() if isinstance(argument, Mapping) else argument)
            count = 0
            while count < len(names) and names[count] in (None, *self._positional[count:][:1]):
                count += 1
            keywords: Any = zip(names[count:], values[count:], strict=True)
            result = self.function(*values[:count], **dict(keywords))
        if result is None:
            raise ValueError(f"{self.name} returned None. A computation must return a value.")
        return result


def _leading_unnamed(names: Sequence[str | None]) -> tuple[int, list[str]]:
    count = next((index for index, name in enumerate(names) if name is not None), len(names))
    return count, [name for name in names if name is not None]
