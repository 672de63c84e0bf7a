"""`copy.deepcopy` shares functions, so a copy's hooks and lambdas would work on the original."""

import contextlib
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def rebind(objects: Iterable[Any], copies: Mapping[int, Any]) -> None:
    """The functions that `objects` hold then name `copies`, which go by their originals' ids."""
    for item in objects:
        holder = item if isinstance(item, dict | list) else getattr(item, "__dict__", None)
        if isinstance(holder, dict | list):
            for key, value in list(
                holder.items() if isinstance(holder, dict) else enumerate(holder)
            ):
                if type(value) is types.FunctionType:
                    holder[key] = _rebound(value, copies)


def _rebound(function: types.FunctionType, copies: Mapping[int, Any]) -> types.FunctionType:
    cells, scope = list(function.__closure__ or ()), function.__globals__
    for place, cell in enumerate(cells):
        with contextlib.suppress(KeyError, ValueError):  # An empty cell raises the second.
            cells[place] = types.CellType(copies[id(cell.cell_contents)])
    named = {x: id(scope[x]) for x in _names_in(function.__code__) if x in scope}
    replaced = {name: copies[key] for name, key in named.items() if key in copies}
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    before = (*(function.__closure__ or ()), *(function.__defaults__ or ()))
    if not replaced and list(map(id, (*cells, *defaults))) == list(map(id, before)):
        return function
    scope = {**scope, **replaced} if replaced else scope
    made = types.FunctionType(function.__code__, scope, function.__name__, defaults, tuple(cells))
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    return made


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
