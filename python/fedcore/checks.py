"""Checks of users' arguments. Each error reads `argument: expected this, found that.`"""

import itertools
import math
import numbers
import operator
import os
import re
import reprlib
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import SupportsIndex, TypeVar, cast, get_args

_T = TypeVar("_T")
_FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127
_FLOAT32_TINY = 2.0**-126
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120


class TypeAndRuntimeError(TypeError, NotImplementedError):
    """For a wrong type, where programs for TFF catch a NotImplementedError or a RuntimeError."""


def message(subject: object, expected: object, found: object, advice: str = "") -> str:
    return f"{subject}: expected {expected}, found {found}.{advice and ' ' + advice}"


def mismatch(subject: object, expected: object, found: object, advice: str = "") -> TypeError:
    """The error for a value of the wrong kind."""
    return TypeError(message(subject, expected, found, advice))


def invalid(subject: object, expected: object, found: object, advice: str = "") -> ValueError:
    """The error for a value of the right kind that cannot be used."""
    return ValueError(message(subject, expected, found, advice))


def brief(value: object) -> str:
    """`repr`, cut short: a wrong argument may be a million clients."""
    return _BRIEF.repr(value)


def instance(value: object, kind: type | types.UnionType, argument: str, advice: str = "") -> None:
    if not isinstance(value, kind):
        expected = " or ".join(item.__name__ for item in get_args(kind) or [cast(type, kind)])
        raise mismatch(argument, f"an instance of {expected}", brief(value), advice)


def function(value: object, argument: str) -> None:
    if not callable(value):
        raise mismatch(argument, "a function", brief(value))


def _is_boolean(value: object) -> bool:
    # By its name, so that NumPy's is known without importing NumPy.
    return type(value).__name__ in ("bool", "bool_")


def flag(value: object, argument: str) -> bool:
    if not _is_boolean(value):
        raise mismatch(argument, "True or False", brief(value))
    return bool(value)


def integer(
    value: object, argument: str, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Takes whatever Python takes as an index, but for a boolean or a masked value."""
    try:
        whole = None if _is_boolean(value) else operator.index(cast(SupportsIndex, value))
    except TypeError:
        whole = None
    if whole is None or hasattr(value, "mask"):
        raise mismatch(argument, "an integer", brief(value))
    if minimum is not None and whole < minimum:
        raise invalid(argument, f"at least {minimum:,}", f"{whole:,}")
    if maximum is not None and whole > maximum:
        raise invalid(argument, f"at most {maximum:,}", f"{whole:,}")
    return whole


def number(value: object, argument: str, accepts: Callable[[float], bool], expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise mismatch(argument, expected, brief(value))
    if not accepts(float(value)):
        raise invalid(argument, expected, value)
    return float(value)


def positive(value: object, argument: str) -> float:
    expected = "a positive number that float32 can hold"
    return number(value, argument, lambda x: _FLOAT32_TINY <= x <= _FLOAT32_MAX, expected)


def nonnegative(value: object, argument: str) -> float:
    expected = "a number, 0 or more, that float32 can hold"
    return number(value, argument, lambda x: 0 <= x <= _FLOAT32_MAX, expected)


def probability(value: object, argument: str) -> float:
    return number(value, argument, lambda x: 0 <= x <= 1, "a number from 0 to 1")


def norm_limit(value: object, argument: str) -> float:
    """A limit on a norm. Infinity is no limit."""
    expected = "a number, 0 or more, or an EstimationProcess"
    limit = number(value, argument, lambda x: x >= 0, expected)
    return limit if limit <= _FLOAT32_MAX else math.inf


def local_path(value: object, argument: str) -> Path:
    """An absolute path, so that a later change of directory does not move the files."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise mismatch(argument, "a path", brief(value))
    text = os.fsdecode(value)
    if not text or re.match(r"[a-z][a-z0-9]+://", text):
        raise invalid(argument, "a path on a mounted disk", repr(text))
    return Path(text).resolve()


def copied(items: Sequence[_T]) -> tuple[_T, ...]:
    """`tuple(items)`, which would not end if a user's `__getitem__` answered every index."""
    is_plain = isinstance(items, list | tuple)
    return tuple(items if is_plain else itertools.islice(items, len(items)))
