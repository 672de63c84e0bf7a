"""Reads data frames: pandas' own, Hugging Face's, and those of any library that speaks Arrow."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedcore import _extras, checks
from fedcore.simulation.datasets.storage import arrow_columns, groups, headers, hugging_face, tables
from fedcore.simulation.datasets.storage.cells import Origin
from fedcore.simulation.datasets.storage.headers import Name
from fedcore.simulation.datasets.storage.leaves import Leaf, UnevenRows
from fedcore.simulation.datasets.storage.tables import Table
from fedcore.types import tensors

# For each column's name, a function that gives it.
_Readers: TypeAlias = dict[Any, Callable[[], object]]
# How far down a header is looked for.
_TOP_ROWS = 20
_TOTALS = ("total", "total:", "totals", "grand total")
# How far a shown total may be from the sum of the shown cells.
_ROUNDED = 0.01


class Roles(NamedTuple):
    """The columns that `from_dataframe` was given by name."""

    features: Name | Sequence[Name] | None
    label: Name | None
    sample_weight: Name | None


@dataclasses.dataclass(frozen=True)
class _Frame:
    """Any library's frame."""

    given: Any
    columns: _Readers
    # No part of an example, though one may hold the client ids: an index, above all.
    aside: _Readers
    top_lines: Callable[[], list[str]] = list

    def origin(self, name: Name) -> Origin:
        return Origin.of(f"column {name!r}", self.given)

    def read(self, name: Name, needs_numbers: bool = False) -> Leaf:
        origin = dataclasses.replace(self.origin(name), needs_numbers=needs_numbers)
        return tables.read_leaf(self.columns[name](), len(self.given), origin)


def split_frame(given: Any, client_column: Name, roles: Roles) -> tuple[groups.Groups, Table]:
    """A frame's clients, and the table of its examples."""
    frame = _as_frame(given)
    everything = {**frame.aside, **frame.columns}
    if not isinstance(client_column, str | int | np.integer) or client_column not in everything:
        raise headers.unknown("client_column", client_column, [*everything], frame.top_lines())
    ids, origin = everything[client_column](), frame.origin(client_column)
    if arrow_columns.is_needed(ids):
        ids = arrow_columns.read(ids, origin)
    owners = groups.group_rows(ids, origin)
    others = [name for name in frame.columns if name != client_column]
    if not others:
        raise checks.invalid("frame", f"a column besides {client_column!r}", "none")
    _refuse_totals(owners, origin, (frame.columns[name]() for name in others))
    if all(role is None for role in roles):
        return owners, Table.of(collections.OrderedDict((str(x), frame.read(x)) for x in others))
    return owners, Table.of(_examples(frame, others, roles))


def _refuse_totals(owners: groups.Groups, origin: Origin, columns: Iterable[object]) -> None:
    """A spreadsheet's last row would be a client with huge values. A client may have its name."""
    last = int(owners.counts.sum()) - 1
    for word in (
        case(x) for x in _TOTALS for case in (str.lower, str.capitalize, str.title, str.upper)
    ):
        position = owners.find(word)
        is_last = position is not None and owners.rows(np.array([position])).tolist() == [last]
        if is_last and any(map(_ends_as_totals_do, columns)):
            advice = "The last row probably adds up the others. Drop it, or rename the client."
            raise ValueError(origin.mismatch(last, "a client's id", repr(word), advice))


def _ends_as_totals_do(column: object) -> bool:
    """Whether its last number is the sum of several others, or is the only one left out."""
    values = np.asarray(column)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        return False
    above, last = values[:-1].astype(np.float64), values[-1]
    if np.isnan(last):
        return not np.isnan(above).any()
    return bool(np.count_nonzero(above) > 1 and np.isclose(last, np.nansum(above), _ROUNDED))


def _as_frame(frame: Any) -> _Frame:
    if isinstance(frame, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return _of_pandas(frame)
    if hugging_face.is_a(frame, "Dataset"):
        return _of_hugging_face(frame)
    if not hasattr(frame, "__arrow_c_stream__") or not hasattr(frame, "schema"):
        expected = "a pandas or Polars DataFrame, an Arrow table or a Hugging Face Dataset"
        advice = "Collect a lazy frame, or take one split of a DatasetDict, first."
        raise checks.mismatch("frame", expected, type(frame).__name__, advice)
    arrow = _extras.load("pyarrow", "arrow", "A frame that is not pandas'")
    # Up to version 21 at least, PyArrow crashes when it exports text that was cast to views.
    table = frame if isinstance(frame, arrow.Table) else arrow.table(frame)
    return _Frame(
        table,
        *_sorted_out(table, table.column_names, lambda name: table[name].null_count == len(table)),
        lambda: [",".join(map(str, row.values())) for row in table[:_TOP_ROWS].to_pylist()],
    )


def _of_pandas(frame: Any) -> _Frame:
    def is_empty(name: Name) -> bool:
        return bool(frame[name].isna().to_numpy().all())

    names, index = frame.columns.tolist(), frame.index
    columns, aside = _sorted_out(frame, names, is_empty)
    # Where each line has more cells than the header, pandas takes the first for the index.
    is_unnamed = len(frame) and names and not any(index.names) and not headers.is_blank(names[-1])
    if is_unnamed and not _is_usual_index(index) and is_empty(names[-1]):
        advice = (
            "The file's lines probably end in a separator that its header lacks, which moves each "
            "column. Read it with `index_col=False`, or else drop this column."
        )
        raise checks.invalid(f"column {names[-1]!r}", "values", "none in any row", advice)
    for name in filter(lambda name: name is not None, index.names):
        aside[name] = functools.partial(index.get_level_values, name)
    return _Frame(frame, columns, aside, lambda: frame.head(_TOP_ROWS).to_csv().splitlines()[1:])


def _is_usual_index(index: Any) -> bool:
    """Times, or rows' numbers."""
    return index.dtype.kind in "mM" or (index.dtype.kind in "iu" and bool(index.is_unique))


def _of_hugging_face(dataset: Any) -> _Frame:
    columns, stored = hugging_face.given_columns(dataset), hugging_face.stored_column
    index = headers.index_columns(dataset, list(columns))
    aside: _Readers = {x: functools.partial(stored, dataset, x) for x in dataset.column_names}
    return _Frame(dataset, {name: x for name, x in columns.items() if name not in index}, aside)


def _sorted_out(
    frame: Any, names: list[Any], is_empty: Callable[[Name], bool]
) -> tuple[_Readers, _Readers]:
    """The columns of examples, and those of an index. One with no name or value is neither."""
    index = headers.index_columns(frame, names)
    kept = [x for x in names if x not in index and not (headers.is_blank(x) and is_empty(x))]
    headers.check(kept)

    def readers(chosen: list[Any]) -> _Readers:
        return {name: functools.partial(frame.__getitem__, name) for name in chosen}

    return readers(kept), readers(index)


def _examples(frame: _Frame, names: list[Name], roles: Roles) -> object:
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
        for _, name in targets:
            headers.refuse_repeats(name, features)
    is_one = isinstance(features, str | int)
    listed: list[Any] = [features] if isinstance(features, str | int) else list(features)
    _check_roles(frame, names, [*targets, *(("features", name) for name in listed)])
    if not listed:
        raise checks.invalid("features", "at least one column", "none")
    fields = [_finite(frame, listed[0], may_be_text=True) if is_one else _as_vectors(frame, listed)]
    fields += [_finite(frame, name) for _, name in targets]
    if roles.label is not None and hugging_face.is_a(frame.given, "Dataset"):
        is_class = hugging_face.is_a(frame.given.features.get(roles.label), "ClassLabel")
        if is_class and isinstance(fields[1], np.ndarray):
            frame.origin(roles.label).refuse_missing(fields[1] == -1, "a class other than -1")
    return tuple(fields) if targets else fields[0]


def _check_roles(frame: _Frame, names: list[Name], uses: list[tuple[str, Name]]) -> None:
    taken: set[Name] = set()
    for role, name in uses:
        is_known = name in list(frame.columns)
        if not is_known and name in list(frame.aside):
            advice = "It is an index, or the data set's format leaves it out. Make it a column."
            raise checks.invalid(role, "a column of the examples", repr(name), advice)
        if not is_known:
            raise headers.unknown(role, name, names, ())
        if name in taken or name not in names:
            raise checks.invalid(role, "a column that has no other use", repr(name))
        taken.add(name)


def _finite(frame: _Frame, name: Name, may_be_text: bool = False) -> Leaf:
    """A column without NaN or infinity, one of which would spoil its client's whole update."""
    leaf, origin = frame.read(name, needs_numbers=not may_be_text), frame.origin(name)
    values = leaf.values if isinstance(leaf, UnevenRows) else np.asarray(leaf)
    if isinstance(leaf, UnevenRows):
        origin = dataclasses.replace(origin, ends=leaf.offsets[1:])
    if tensors.to_dtype(values.dtype) == tensors.STRING and not may_be_text:
        raise checks.mismatch(origin.name, "numbers", "text", "Encode it as numbers.")
    if tensors.is_floating(values.dtype) and not np.isfinite(values).all():
        origin.refuse_missing(np.isnan(values), "a number")
        place = tuple(np.argwhere(np.isinf(values))[0])
        advice = "A division by zero is the likely cause. Correct or drop such rows."
        raise ValueError(origin.mismatch(int(place[0]), "a finite number", values[place], advice))
    return leaf


def _as_vectors(frame: _Frame, names: list[Name]) -> Leaf:
    """The columns side by side, as one float32 vector for each row."""
    columns = []
    for name in names:
        leaf, origin = _finite(frame, name), frame.origin(name)
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            found = "rows of unequal lengths" if None in leaf.shape else leaf.dtype
            advice = "Leave it out of `features`, or name it alone."
            raise checks.mismatch(origin.name, "real numbers of one shape", found, advice)
        with np.errstate(over="ignore"):
            column = leaf.reshape(len(leaf), -1).astype(np.float32)
        for row in np.flatnonzero(np.isinf(column).any(axis=1))[:1].tolist():
            raise ValueError(origin.mismatch(row, "a number that float32 holds", str(leaf[row])))
        columns.append(column)
    return np.concatenate(columns, axis=1)
