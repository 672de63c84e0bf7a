"""Puts the table's advice into the errors of attributes, imports and calls."""

import functools
import opcode
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from types import FrameType
from typing import Any, NoReturn

from fedcore import _manual
from fedcore._removed import table

_ROWS = (*table.RENAMED, *table.MISSING)


def refuse(module: str, name: str, caller: FrameType) -> NoReturn:
    """For a name that a public module lacks."""
    advice = advice_for(_path(module), name) or (
        f"If it is a name from TFF, {_manual.page('coming-from-tff')} says what fedcore offers in "
        "its place."
    )
    # `from module import name` would put its own message in place of an AttributeError's.
    is_import = caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]
    if is_import and f"{module}.{name}" not in sys.modules:
        raise ImportError(f"cannot import name {name!r} from {module!r}. {advice}", name=module)
    message = f"module {module!r} has no attribute {name!r}. {advice}"
    raise AttributeError(message, name=name, obj=sys.modules[module])


def advice_for(within: str, name: str) -> str | None:
    """For a namespace that is gone, that of each name in it."""
    for row in _ROWS:
        if row.within == within and _fits(name, row.names):
            return _advice(row.line.replace("NAME", name), row.note)
    namespace = f"{within}.{name}".lstrip(".")
    lines = [
        f"\n  {old}: {_advice(row.line.replace('NAME', old), row.note)}"
        for row in _ROWS
        if row.within == namespace
        for old in row.names.split()
    ]
    return "TFF has removed it. For what it held:" + "".join(lines) if lines else None


def _advice(code: str, note: str) -> str:
    return f"Write `{code}` instead. {note}".rstrip() if code else note


def _fits(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _path(module: str) -> str:
    return module.partition(".")[2]


def guarded(module: str, name: str, value: Any) -> Any:
    """What a public module gives for `name`: a value that explains its own removed parts."""
    path = f"{_path(module)}.{name}".lstrip(".")
    if isinstance(value, type):
        within = path.removeprefix("types.")
        for row in (row for row in _ROWS if row.within == within):
            for old in (old for old in row.names.split() if old not in vars(value)):
                setattr(value, old, _Removed(within, old))
        return value
    advice = {
        keyword: _advice(row.argument, row.note)
        for row in table.KEYWORDS
        if _fits(path, row.functions)
        for keyword in row.keywords.split()
    }
    return _refusing(module, name, value, advice) if advice else value


class _Removed:
    """An attribute that is missing, with a message. A subclass or an instance may define it."""

    def __init__(self, within: str, name: str) -> None:
        self._within, self._name = within, name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        advice = advice_for(self._within, self._name)
        raise AttributeError(f"{owner.__name__} has no attribute {self._name!r}. {advice}")


def _refusing(
    module: str, name: str, function: Callable[..., Any], advice: dict[str, str]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for keyword in (keyword for keyword in kwargs if keyword in advice):
            raise TypeError(
                f"{name}() got an unexpected keyword argument {keyword!r}. {advice[keyword]}"
            )
        return function(*args, **kwargs)

    # Where pickle finds it.
    call.__module__, call.__qualname__ = module, name
    return call


class RemovedModules:
    """The last of the finders of modules, which finds none but explains `import fedcore.utils`."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        parent, _, last = name.rpartition(".")
        if name.startswith("fedcore.") and (advice := advice_for(_path(parent), last)):
            raise ModuleNotFoundError(f"No module named {name!r}. {advice}", name=name)
