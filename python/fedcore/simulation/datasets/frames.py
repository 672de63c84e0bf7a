"""Reads data frames: pandas' own, and those of any library that speaks Arrow."""

import collections
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedcore import _extras, checks
from fedcore.simulation.datasets import arrow_columns, cells, groups, tables
from fedcore.simulation.datasets.cells import Origin
from fedcore.simulation.datasets.leaves import Leaf
from fedcore.simulation.datasets.tables import Table

Name: TypeAlias = str | int


class Roles(NamedTuple):
    """The columns that `from_dataframe` was given by name."""

    features: Name | Sequence[Name] | None
    label: Name | None
    sample_weight: Name | None


def split_frame(frame: Any, client_column: Name, roles: Roles) -> tuple[groups.Groups, Table]:
    """A frame's clients, and the table of its examples."""
    is_pandas = isinstance(frame, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    frame = frame if is_pandas else _as_arrow(frame)
    names = _checked_names(frame.columns.tolist() if is_pandas else frame.column_names)

    def read(name: Name) -> Leaf:
        if not is_pandas:
            return arrow_columns.read(frame[name], Origin(f"column {name!r}"))
        return tables.read_leaf(frame[name], len(frame), Origin.of(f"column {name!r}", frame[name]))

    if client_column in names:
        ids = frame[client_column] if is_pandas else read(client_column)
    elif is_pandas and client_column is not None and client_column in frame.index.names:
        ids = frame.index.get_level_values(client_column)
    else:
        raise checks.invalid("client_column", f"one of {names}", repr(client_column))
    owners = groups.group_rows(ids, Origin.of(f"column {client_column!r}", ids))
    others = [name for name in names if name != client_column]
    if not others:
        raise checks.invalid("frame", f"a column besides {client_column!r}", "none")
    if roles == (None, None, None):
        return owners, Table.of(collections.OrderedDict((str(name), read(name)) for name in others))
    return owners, Table.of(_examples(others, roles, read))


def _as_arrow(frame: Any) -> Any:
    hugging_face: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    if isinstance(frame, hugging_face):
        # Its own `data` would ignore a `select`, `filter` or `shuffle`.
        return frame.with_format("arrow")[:]
    if not hasattr(frame, "__arrow_c_stream__") or not hasattr(frame, "schema"):
        expected = "a pandas or Polars DataFrame, an Arrow table or a Hugging Face Dataset"
        advice = "Collect a lazy frame, or take one split of a DatasetDict, first."
        raise checks.mismatch("frame", expected, type(frame).__name__, advice)
    return _extras.load("pyarrow", "arrow", "A frame that is not pandas'").table(frame)


def _checked_names(names: list[Any]) -> list[Name]:
    for name in names:
        if not isinstance(name, str | int) or name == "":
            expected = "columns named by integers or by strings that are not empty"
            raise checks.mismatch("frame", expected, cells.describe(name), "Rename it.")
    for name, count in collections.Counter(map(str, names)).items():
        if count > 1:
            raise checks.invalid("frame", f"one column named {name!r}", count)
    return names


def _examples(names: list[Name], roles: Roles, read: Callable[[Name], Leaf]) -> object:
    """`x`, `(x, y)` or `(x, y, sample_weight)`."""
    if roles.label is None and roles.sample_weight is not None:
        raise checks.invalid("label", "a column, since `sample_weight` is given", None)
    targets = [
        (role, name)
        for role, name in zip(roles._fields[1:], roles[1:], strict=True)
        if name is not None
    ]
    features = roles.features
    if features is None:
        features = [name for name in names if name not in roles[1:]]
    listed = [features] if isinstance(features, str | int) else list(features)
    if not listed:
        raise checks.invalid("features", "at least one column", "none")
    taken: set[Name] = set()
    for role, name in [*targets, *(("features", name) for name in listed)]:
        if name not in names:
            raise checks.invalid(role, f"one of {checks.brief(names)}", repr(name))
        if name in taken:
            raise checks.invalid(role, "a column that has no other use", repr(name))
        taken.add(name)
    is_one = isinstance(features, str | int)
    fields = [read(listed[0]) if is_one else _as_vectors(listed, read)]
    fields += [read(name) for _, name in targets]
    return tuple(fields) if targets else fields[0]


def _as_vectors(names: list[Name], read: Callable[[Name], Leaf]) -> Leaf:
    """The columns side by side, as one float32 vector for each row."""
    columns = []
    for name in names:
        leaf, origin = read(name), Origin(f"column {name!r}")
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            found = "rows of unequal lengths" if None in leaf.shape else "text"
            advice = "Encode it as numbers, leave it out of `features`, or name it alone."
            raise checks.mismatch(origin.name, "numbers of one shape", found, advice)
        with np.errstate(over="ignore"):
            column = leaf.reshape(len(leaf), -1).astype(np.float32)
        # One such value would make its client's whole update NaN.
        origin.refuse_missing(np.isnan(column), "a number")
        for row in np.flatnonzero(np.isinf(column).any(axis=1))[:1].tolist():
            raise ValueError(origin.mismatch(row, "a number that float32 holds", str(leaf[row])))
        columns.append(column)
    return np.concatenate(columns, axis=1)
