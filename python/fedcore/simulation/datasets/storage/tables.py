"""A nest of arrays with one row for each example, from users' arrays."""

import collections
import dataclasses
import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from fedcore import checks, structure
from fedcore.runtime.sequences.chains import Link
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.loading import Load, Loader, Seeding
from fedcore.runtime.sequences.tensors import Tensors
from fedcore.simulation.datasets.storage import (
    arrow_columns,
    cells,
    headers,
    lazy_arrays,
    text_cells,
)
from fedcore.simulation.datasets.storage.cells import Origin
from fedcore.simulation.datasets.storage.lazy_arrays import LazyRows
from fedcore.simulation.datasets.storage.leaves import Leaf, UnevenRows, as_tensors
from fedcore.types import TensorType, arrays, containers, core, tensors
from fedcore.types.arrays import Array

_VALUE = "a number, a boolean or a string"
_CONVERT = "Convert it to numbers or strings, or leave it out."
_SCALAR_KINDS: dict[str, Any] = {
    "a string": str | bytes,
    "a boolean": bool | np.bool_,
    "a number": int | float | complex | np.integer | np.inexact,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    # A nest of the `TensorType`s of one row.
    example: Any
    # In a dataset's order. They are the user's own arrays wherever those can be used.
    leaves: Sequence[Leaf]
    # With this, a row is only the number of an example that it reads.
    loader: Loader | None = None

    @classmethod
    def of(cls, nest: object) -> "Table":
        example = structure.map_structure(lambda x: TensorType(x.dtype, x.shape[1:]), nest)
        return cls(example, structure.flatten(nest))

    @functools.cached_property
    def form(self) -> Form:
        return Form(self.example)

    @property
    def example_form(self) -> Form:
        return self.form if self.loader is None else self.loader.form

    def loading(
        self, seeding: Seeding, key: int = 0, places: Any = 0, is_batched: bool = False
    ) -> list[Link]:
        """What makes examples of its rows, for the clients at these places of a cohort."""
        if self.loader is None:
            return []
        form = self.loader.form.batched if is_batched else self.loader.form
        return [Link(Load(self.loader, seeding), form, (key, places))]

    @functools.cached_property
    def row_bytes(self) -> int:
        return sum(x[:1].nbytes if isinstance(x, np.ndarray) else x.row_bytes for x in self.leaves)

    @functools.cached_property
    def is_uneven(self) -> bool:
        return any(isinstance(leaf, UnevenRows) for leaf in self.leaves)

    @functools.cached_property
    def tensors(self) -> list[Tensors]:
        return list(map(as_tensors, self.leaves))

    def gather(self, rows: Array) -> list[Array]:
        """Copies of some rows of each leaf, with uneven ones padded to the table's longest."""
        gathered = []
        for leaf, whole in zip(self.leaves, self.tensors, strict=True):
            chosen = whole.at(rows)
            gathered.append(values := chosen.values())
            if isinstance(leaf, UnevenRows):
                shape = (len(rows), leaf.longest, *values.shape[1:])
                gathered[-1] = np.full(shape, b"" if values.dtype.hasobject else 0, values.dtype)
                gathered[-1][np.arange(leaf.longest) < chosen.lengths[:, None]] = values
        return gathered


def read_arrays(nest: Any, count: int, name: str = "arrays") -> Table:
    """The table of a user's nest of arrays, each of which must have `count` rows."""
    read = _read_nest(nest, count, (name,))
    # A model takes the second of a pair, or `y`, for the label.
    if isinstance(nest, tuple) and len(nest) in (2, 3):
        _check_labels(read[1], Origin.of(f"{name}[1]", nest[1]))
    elif isinstance(nest, dict) and {"x", "y"} <= nest.keys():
        _check_labels(read["y"], Origin.of(f"{name}.y", nest["y"]))
    return Table.of(read)


def _check_labels(labels: object, origin: Origin) -> None:
    """Among several values for a row, NaN may be a mask. As the only one, it is a missing label."""
    is_one_a_row = isinstance(labels, np.ndarray) and labels.size == len(labels)
    if is_one_a_row and tensors.is_floating((values := cast(Array, labels)).dtype):
        origin.refuse_missing(np.isnan(values), "a label")


def _read_nest(nest: Any, count: int, path: containers.Path) -> Any:
    core.check_depth(len(path))
    name = containers.path_text(path)
    if isinstance(nest, np.ndarray) and nest.dtype.names:
        nest = collections.OrderedDict((field, nest[field]) for field in nest.dtype.names)
    if tensors.is_tensorflow(nest, "SparseTensor"):
        raise TypeError(f"{name}: expected a dense array, found a SparseTensor.")
    if isinstance(nest, getattr(sys.modules.get("torch.utils.data"), "Dataset", ())):
        advice = "Give a map-style data set to `ClientData.from_dataset`."
        raise checks.mismatch(name, "arrays", f"a {type(nest).__name__}", advice)
    nest = cells.listed(nest, name)
    if hasattr(type(nest), "columns") and arrays.is_array_like(nest):
        return read_leaf(_as_matrix(nest, name), count, Origin.of(name, nest))
    # As in tf.data, a list holds rows and a tuple holds fields. Zarr's array is a dataclass.
    try:
        is_leaf = isinstance(nest, list) or lazy_arrays.is_lazy(nest)
        fields = None if is_leaf else containers.fields(nest)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    if fields is None:
        return read_leaf(nest, count, Origin.of(name, nest))
    names, values = fields
    if not names:
        raise ValueError(f"{name}: expected at least one array, found none.")
    children = [
        _read_nest(value, count, (*path, index if key is None else key))
        for index, (key, value) in enumerate(zip(names, values, strict=True))
    ]
    return nest_like(nest, names, children)


def nest_like(nest: Any, names: containers.Names, children: list[Any]) -> Any:
    """In the user's container, if tf.data can hold that."""
    is_kept = isinstance(nest, tuple) or type(nest) is dict or hasattr(nest, "__attrs_attrs__")
    container = type(nest) if is_kept else containers.plain_container(names) or tuple
    return containers.builder(container, names)(children)


def _as_matrix(frame: Any, name: str) -> Array:
    """A frame's columns side by side, without an index that has become one of them."""
    names = list(frame.column_names if hasattr(frame, "column_names") else frame.columns)
    if index := headers.index_columns(frame, names):
        names = [column for column in names if column not in index]
        frame = frame[names] if hasattr(frame, "iloc") else frame.select(names)
    # Once they are side by side, what is missing is NaN, and no column has a name.
    leaves = [
        read_leaf(frame[column], len(frame), Origin.of(f"{name}, column {column!r}", frame))
        for column in names
    ]
    matrix = np.asarray(frame)
    # pandas makes objects of booleans beside numbers, as after `get_dummies`.
    kinds = {leaf.dtype.kind if len(leaf.shape) == 1 else "O" for leaf in leaves}
    if matrix.dtype == object and "b" in kinds and kinds <= set("biuf"):
        return matrix.astype(np.result_type(*(leaf.dtype for leaf in leaves)))
    return matrix


def read_leaf(column: Any, count: int, origin: Origin) -> Leaf:
    column = cells.listed(column, origin.name)
    array = _as_leaf(column, origin)
    is_list = isinstance(column, list)
    if array.shape[0] != count:
        advice = " A list holds rows; put several arrays in a tuple or a dict." if is_list else ""
        raise ValueError(
            f"{origin.name}: expected {count:,} rows, one for each client id, "
            f"found {array.shape[0]:,}.{advice}"
        )
    return array


def _as_leaf(column: Any, origin: Origin) -> Leaf:
    if arrow_columns.is_needed(column):
        return arrow_columns.read(column, origin)
    if lazy_arrays.is_lazy(column):
        lazy = LazyRows(column, origin)
        if lazy.sample.dtype != object or all(isinstance(x, str | bytes) for x in lazy.sample.flat):
            _check_dtype(lazy.dtype, origin)
            return lazy
        message = f"{origin.name} is loaded whole, since its dtype and shape are not known before."
        warnings.warn(message, stacklevel=2)
    array = cells.as_rows(column, origin, "a value")
    if array.dtype == object:
        # A file's reader does not fall back on these, so their strings are meant.
        is_list = isinstance(column, list)
        is_chosen = is_list or hasattr(getattr(column, "dtype", None), "categories")
        return _from_objects(array, origin, narrow=is_list, is_chosen=is_chosen)
    _check_dtype(array.dtype, origin)
    if array.dtype.kind == "U" and array.ndim == 1 and len(array) and origin.ends is None:
        text_cells.check(array, origin)
    return array


def _check_dtype(dtype: tensors.DType, origin: Origin) -> None:
    try:
        tensors.to_dtype(dtype)
    except TypeError:
        raise TypeError(
            f"{origin.name}: expected numbers, booleans or strings, found {dtype}. {_CONVERT}"
        ) from None


def _from_objects(
    array: Array, origin: Origin, narrow: bool, is_chosen: bool = False
) -> Array | UnevenRows:
    """A typed array. With `narrow`, Python's numbers are 32-bit, as they are in TensorFlow."""
    items = array.ravel().tolist()
    classes = set(map(type, items))
    if array.ndim == 1 and any(map(_is_nested, classes)):
        return _stack_rows(items, origin, narrow)
    per_row = len(items) // max(len(array), 1)

    def refuse(error: type[Exception], index: int, expected: str, advice: str = "") -> Exception:
        found = cells.describe(items[index])
        return error(origin.mismatch(index // per_row, expected, found, advice))

    kinds = set(map(_scalar_kind, classes))
    if len(kinds) > 1 or None in kinds:
        origin.refuse_missing(
            cells.where_true(cells.is_missing, items).reshape(array.shape), _VALUE
        )
        if kinds == {"a number", "a string"} and text_cells.are_mostly_numbers(items):
            raise text_cells.error(items, origin, width=per_row)
        first = _scalar_kind(type(items[0]))
        index = next(i for i, x in enumerate(items) if not first or _scalar_kind(type(x)) != first)
        expected = f"{first}, as in {origin.row(0)}" if first else _VALUE
        raise refuse(TypeError, index, expected, _CONVERT)
    if kinds == {"a string"}:
        if (
            array.ndim == 1
            and isinstance(items[0], str)
            and (origin.needs_numbers or not is_chosen)
        ):
            text_cells.check(items, origin)
        try:
            encoded = [item.encode() if isinstance(item, str) else item for item in items]
        except UnicodeEncodeError as error:
            raise refuse(ValueError, items.index(error.object), "valid Unicode") from None
        return np.array(encoded, object).reshape(array.shape)
    typed = np.array(items)
    is_integer = all(issubclass(found, int | np.integer) for found in classes)
    if items and (typed.dtype == object or (is_integer and typed.dtype.kind == "f")):
        if not is_integer or not 0 <= min(items) <= max(items) < 2**64:
            index = items.index(max(items, key=abs))
            raise refuse(ValueError, index, "a number that fits 64 bits", _CONVERT)
        typed = np.array(items, np.uint64)
    if narrow and classes <= {int, float}:
        typed = _narrowed(typed)
    return typed.reshape(array.shape)


def _narrowed(array: Array) -> Array:
    with np.errstate(over="ignore"):
        small = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    fits = np.isinf(small) == np.isinf(array) if array.dtype.kind == "f" else small == array
    return small if fits.all() else array


def _scalar_kind(found: type) -> str | None:
    if issubclass(found, np.timedelta64):
        return None
    return next((name for name, bases in _SCALAR_KINDS.items() if issubclass(found, bases)), None)


def _is_nested(found: type) -> bool:
    return _is_array(found) or issubclass(found, list | tuple)


def _is_array(found: type) -> bool:
    """Pillow's images are among them."""
    has_array = hasattr(found, "__array__") or hasattr(found, "__array_interface__")
    return has_array and not issubclass(found, np.generic)


def _has_gaps(row: Any) -> bool:
    """Whether it has missing items that NumPy would fill."""
    return bool(
        np.asarray(row.is_null()).any() if hasattr(row, "is_null") else np.ma.is_masked(row)
    )


def _stack_rows(items: list[Any], origin: Origin, narrow: bool) -> Array | UnevenRows:
    """One leaf from rows that are lists or arrays themselves, and may differ in length."""
    origin.refuse_missing(cells.where_true(cells.is_missing, items), "an array")
    origin.refuse_missing(cells.where_true(_has_gaps, items), "a value")
    rows = [
        cells.unwrapped(x, origin) if _is_array(type(x)) else np.asarray(x, object) for x in items
    ]
    # An empty list says nothing of the dtype or of the other sizes.
    filled = {index: row for index, row in enumerate(rows) if row.shape != (0,)} or {0: rows[0]}
    first, model = next(iter(filled.items()))
    for index, row in filled.items():
        if (row.ndim, row.shape[1:]) != (model.ndim, model.shape[1:]):
            expected = f"the shape {model.shape}, as in {origin.row(first)}"
            advice = "Only the first size may differ between rows."
            raise ValueError(origin.mismatch(index, expected, str(row.shape), advice))
    is_even = all(row.shape == model.shape for row in rows)
    kept = list(filled.values())
    if len({row.dtype.kind for row in kept}) > 1:
        kept = [row.astype(object) for row in kept]
    joined = np.stack(kept if model.shape != (0,) else rows) if is_even else np.concatenate(kept)
    lengths = None if is_even else np.fromiter(map(len, rows), np.int64)
    inner = origin if lengths is None else dataclasses.replace(origin, ends=lengths.cumsum())
    if joined.dtype == object:
        joined = cast(Array, _from_objects(joined[..., None], inner, narrow))[..., 0]
    else:
        joined = cast(Array, read_leaf(joined, len(joined), inner))
    return joined if lengths is None else UnevenRows.of_lengths(joined, lengths)
