"""What ids, labels and features share: columns as NumPy arrays, and errors that name a row."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fedcore.simulation.datasets.storage import hugging_face
from fedcore.types import arrays, tensors
from fedcore.types.arrays import Array


@dataclasses.dataclass(frozen=True)
class Origin:
    """The name of a user's column, for error messages."""

    name: str
    # A pandas index, by which users know their rows.
    index: Any = None
    # For the items of uneven rows, end to end: where each row stops.
    ends: Array | None = None
    needs_numbers: bool = False

    @classmethod
    def of(cls, name: str, column: Any) -> "Origin":
        return cls(name, column.index if hasattr(column, "iloc") else None)

    def row(self, row: int) -> str:
        row = row if self.ends is None else int(np.searchsorted(self.ends, row, side="right"))
        label = row if self.index is None else self.index[row : row + 1].tolist()[0]
        is_position = isinstance(label, int) and label == row
        return f"row {row}" if is_position else f"row {row} (index {label!r})"

    def mismatch(self, row: int, expected: str, found: str, advice: str = "") -> str:
        text = f"{self.name}, {self.row(row)}: expected {expected}, found {found}. {advice}"
        return text.rstrip()

    def refuse_missing(self, missing: Array, expected: str) -> None:
        """Raises a ValueError if `missing`, whose first axis is the rows, is true anywhere."""
        if missing.any():
            rows = np.flatnonzero(missing.reshape(len(missing), -1).any(axis=1))
            count = f"{len(rows):,} of {len(missing):,} {'rows' if self.ends is None else 'items'}"
            advice = (
                f"Fill or drop what is missing ({count}). From a file, the likely cause is an "
                "empty cell, a short or empty line, or a word such as NA."
            )
            raise ValueError(self.mismatch(int(rows[0]), expected, "a missing value", advice))


def listed(column: Any, name: str) -> Any:
    """A list for the holders of rows that NumPy cannot read. Anything else is returned as it is."""
    if tensors.is_tensorflow(column, "RaggedTensor"):
        return list(column.numpy())
    return hugging_face.rows(column, name) if hugging_face.is_a(column, "Column") else column


def as_rows(column: Any, origin: Origin, expected: str) -> Array:
    """`column` as an array, uncopied where it is one. A list's items stay Python objects."""
    column = listed(column, origin.name)
    if isinstance(column, range):
        return np.arange(column.start, column.stop, column.step)
    if isinstance(column, list | tuple):
        return np.fromiter(column, object, len(column))
    if not arrays.is_array_like(column) or not np.ndim(column):
        found = "a scalar" if arrays.is_array_like(column) else describe(column)
        raise TypeError(f"{origin.name}: expected an array with {expected} a row, found {found}.")
    if isinstance(column, np.ma.MaskedArray) and np.ma.is_masked(column):
        origin.refuse_missing(np.ma.getmaskarray(column), expected)
    # NumPy would turn pandas' integers into floats, to hold what is missing as NaN.
    dtype = getattr(column, "dtype", np.dtype(object))
    if hasattr(column, "isna") and not isinstance(dtype, np.dtype) and dtype.kind != "f":
        origin.refuse_missing(np.asarray(column.isna()), expected)
    if hasattr(column, "is_null"):  # Arrow's and Polars' too.
        origin.refuse_missing(np.asarray(column.is_null()), expected)
    array = unwrapped(column, origin)
    return array.astype(object) if array.dtype.kind == "T" else array


def as_scalars(column: Any, origin: Origin, expected: str) -> Array:
    """As `as_rows`, where a list's items may be any library's scalar tensors."""
    values = as_rows(column, origin, expected)
    if values.dtype != object or not any(hasattr(x, "__dlpack__") for x in _classes(values)):
        return values
    items = (x.item() if arrays.is_array_like(x) and not np.ndim(x) else x for x in values.flat)
    return np.fromiter(items, object, values.size).reshape(values.shape)


def _classes(values: Array) -> set[type]:
    return set(map(type, values.flat))


def unwrapped(value: Any, origin: Origin) -> Array:
    try:
        return arrays.unwrap(value)
    except TypeError as error:
        raise TypeError(f"{origin.name}: {error}") from None


def stored(rows: Array) -> Array:
    """As TensorFlow takes them: contiguous, in the machine's byte order, with strings as bytes."""
    if rows.dtype.kind == "U":
        rows = np.char.encode(rows, "utf-8").reshape(rows.shape)
    return np.ascontiguousarray(rows, tensors.storage_dtype(tensors.to_dtype(rows.dtype)))


def is_missing(item: Any) -> bool:
    if isinstance(item, float | np.floating):
        return bool(item != item)
    return item is None or type(item).__name__ in ("NAType", "NaTType")


def where_true(test: Callable[[Any], Any], items: Iterable[Any]) -> Array:
    return np.fromiter(map(test, items), bool)


def describe(item: Any) -> str:
    value = item.item() if isinstance(item, np.generic) else item
    return "None" if item is None else f"the {type(value).__name__} {reprlib.repr(value)}"


def plain_id(client_id: Any) -> Any:
    """An id as a Python string or integer, though it came from any library."""
    if type(client_id) in (str, int):
        return client_id
    value = client_id.numpy() if tensors.is_tensorflow(client_id, "Tensor") else client_id
    value = arrays.unwrap(value) if arrays.is_array_like(value) else value
    value = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
