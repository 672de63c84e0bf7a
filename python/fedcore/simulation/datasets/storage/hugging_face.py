"""A Hugging Face data set as indexing gives it: transformed, formatted and decoded."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks

Readers: TypeAlias = dict[str, Callable[[], object]]
# These formats change no value.
_AS_STORED = (None, "arrow", "pandas", "polars")
_READ_TWICE = 32


def is_a(value: object, name: str) -> bool:
    """Whether `value` is of the library's class `name`."""
    return isinstance(value, getattr(sys.modules.get("datasets"), name, ()))


def given_columns(dataset: Any) -> Readers:
    """Only those that are wanted are decoded."""
    form = dataset.format
    if form["type"] == "custom" and len(dataset):
        transformed = rows(dataset, "frame")
        return {name: functools.partial(_field, transformed, name) for name in transformed[0]}
    return {
        name: functools.partial(_formatted, dataset, name)
        for name in dataset.column_names
        if form["output_all_columns"] or name in form["columns"]
    }


def stored_column(dataset: Any, name: str) -> Any:
    # Its own `data` would ignore a `select`, `filter` or `shuffle`.
    return dataset.with_format("arrow", columns=[name])[:][name]


def rows(source: Any, subject: str) -> list[Any]:
    """A data set's or a column's rows. One at a time, since a transform may look at its batch."""
    found = list(source)
    for row, first in enumerate(found[:_READ_TWICE]):
        if not _is_same(first, source[row]):
            advice = "A random transform would be drawn only once. Apply it in `preprocess`."
            raise checks.invalid(
                f"{subject}, row {row}", "the same values at each reading", "others", advice
            )
    return found


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_is_same(a[name], b.get(name)) for name in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    a, b = np.asarray(a), np.asarray(b)
    # Other objects, such as a decoder, cannot be compared, and are refused if they are wanted.
    return a.dtype == object or (a.shape, a.tobytes()) == (b.shape, b.tobytes())


def _field(transformed: list[Any], name: str) -> object:
    return _unnarrowed([row.get(name) for row in transformed])


def _formatted(dataset: Any, name: str) -> object:
    feature = dataset.features[name]
    while hasattr(feature, "feature"):
        feature = feature.feature
    if not hasattr(feature, "decode_example"):
        stored = stored_column(dataset, name)
        # Arrow's nulls are refused, where another format would make them NaN.
        if dataset.format["type"] in _AS_STORED or _has_nulls(stored):
            return stored
    return _unnarrowed(dataset[name][:])


def _has_nulls(column: Any) -> bool:
    """At any depth of lists."""
    if column.null_count or not hasattr(column.type, "value_field"):
        return bool(column.null_count)
    return any(_has_nulls(chunk.flatten()) for chunk in getattr(column, "chunks", [column]))


def _unnarrowed(column: object) -> object:
    """The numbers of a list would become 32-bit."""
    return np.fromiter(column, object, len(column)) if isinstance(column, list) else column
