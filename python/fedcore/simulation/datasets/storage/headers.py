"""A frame's column names: which hold examples, and why one that is wanted may not be there."""

import collections
import difflib
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from fedcore import checks
from fedcore.program.sources import spellings
from fedcore.simulation.datasets.storage import cells

Name: TypeAlias = str | int

_SEPARATORS = ";\t,| "
_MOST_LISTED = 30


def check(names: Sequence[Any]) -> None:
    for name in names:
        if not isinstance(name, str | int) or name == "":
            expected = "columns named by integers or by strings that are not empty"
            raise checks.mismatch("frame", expected, cells.describe(name), "Rename it.")
    for name, count in collections.Counter(map(str, names)).items():
        if count > 1:
            raise checks.invalid("frame", f"one column named {name!r}", count)


def is_blank(name: object) -> bool:
    """Whether a file's header had nothing there, as pandas and Polars show it."""
    return bool(re.fullmatch(r"|Unnamed: \d+(\.\d+)*|_duplicated_\d+", str(name)))


def index_columns(frame: Any, names: Sequence[Any]) -> list[Any]:
    """The columns that a pandas index became, in an Arrow table or a CSV file."""
    noted = getattr(getattr(frame, "schema", None), "pandas_metadata", None) or {}
    leading = list(itertools.takewhile(is_blank, names))
    return [
        name
        for name in names
        if name in (*leading, *noted.get("index_columns", ()), "Unnamed: 0")
        or re.fullmatch(r"__index_level_\d+__", str(name))
    ]


def refuse_repeats(name: Name, features: list[Name]) -> None:
    """A reader renames the second column of a name, which would give the model its answer."""
    for repeat in {f"{name}.1", f"{name}_duplicated_0"}.intersection(features):
        advice = "The file probably has that header twice. Drop one, or list the `features`."
        raise checks.invalid("frame", f"one column named {name!r}", f"{repeat!r} too", advice)


def unknown(role: str, wanted: object, names: list[Name], first_rows: Iterable[str]) -> ValueError:
    """The error for a column that is not among `names`."""
    listed = str(names) if len(names) <= _MOST_LISTED else checks.brief(names)
    advice = _cause(_key(wanted), names, first_rows)
    return checks.invalid(role, f"one of {listed}", checks.brief(wanted), advice)


def _cause(wanted: str, names: list[Name], first_rows: Iterable[str]) -> str:
    keys = {_key(name): name for name in names}
    if wanted in keys:
        return f"Did you mean {keys[wanted]!a}?"
    for name, separator in itertools.product(map(str, names), _SEPARATORS):
        # Among several columns, a name with spaces is only a name.
        has_parts = separator in name and (len(names) == 1 or separator != " ")
        if has_parts and wanted in map(_key, name.split(separator)):
            return _wrong_separator(separator)
    for row, line in enumerate(first_rows):
        if wanted in map(_key, re.split(f"[{_SEPARATORS.strip()}]", line)):
            return (
                f"That name is in row {row}, so the file probably has lines above its header. "
                "Skip them, as with `skiprows=`."
            )
    if len(names) == 1 and (separator := max(_SEPARATORS, key=str(names[0]).count)) in str(*names):
        return _wrong_separator(separator)
    for close in difflib.get_close_matches(wanted, keys, 1):
        return f"Did you mean {keys[close]!a}?"
    if any(re.fullmatch(r"-?\d+\.\d+", key) for key in keys):
        return "These look like values, so the file probably has no header. Give its `names=`."
    return ""


def _wrong_separator(separator: str) -> str:
    return (
        "The header row was not split, so the file was probably read with the wrong separator. "
        f"Read it with sep={separator!r}."
    )


def _key(name: object) -> str:
    return spellings.plain(str(name)).strip("\"'").casefold()
