"""Arrow's columns as a table's leaves. Numbers in one chunk are not copied."""

import sys
from typing import Any

import numpy as np

from fedcore import _extras, checks
from fedcore.simulation.datasets.storage import text_cells
from fedcore.simulation.datasets.storage.cells import Origin
from fedcore.simulation.datasets.storage.leaves import UnevenRows
from fedcore.types.arrays import Array


def is_needed(column: Any) -> bool:
    """Whether it is Arrow's, or has lists that NumPy would flatten or fill with NaN."""
    arrow, polars = sys.modules.get("pyarrow"), sys.modules.get("polars")
    if polars and isinstance(column, polars.Series):
        return column.dtype.is_nested() or isinstance(
            column.dtype, getattr(polars, "BaseExtension", ())
        )
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        return column.dtype.kind == "O"
    return bool(arrow and isinstance(column, arrow.Array | arrow.ChunkedArray))


def read(column: Any, origin: Origin) -> Array | UnevenRows:
    arrow = _arrow()
    is_pandas = hasattr(getattr(column, "dtype", None), "pyarrow_dtype")
    column = arrow.array(column) if is_pandas else column
    column = [column] if isinstance(column, arrow.Array) else column
    values = column if isinstance(column, arrow.ChunkedArray) else arrow.chunked_array(column)
    # For each level of lists, the length of each list, and its type as it was given.
    levels: list[Array] = []
    kinds = []
    while True:
        kind, values = values.type, _plain(values, origin)
        if values.null_count:
            origin.refuse_missing(_rows_with(values.is_null().to_numpy(), levels), "a value")
        if not hasattr(values.type, "value_type"):
            break
        kinds.append(kind)
        levels.append(arrow.compute.list_value_length(values).to_numpy().astype(np.int64))
        values = arrow.compute.list_flatten(values)
    flat = _scalars(values, origin)
    if not levels and len(flat) and "string" in str(kind) and not _is_chosen_text(kind, origin):
        text_cells.check(flat, origin)
    for depth in reversed(range(len(levels))):
        lengths = levels[depth]
        width = int(lengths[0]) if len(lengths) else 0
        if (lengths == width).all():
            flat = _as_tensors(
                flat.reshape(len(lengths), width, *flat.shape[1:]), kinds[depth], origin
            )
        elif depth:
            row = int(_rows_with(lengths != width, levels[:depth]).argmax())
            found = f"one of {lengths[lengths != width][0]}"
            raise ValueError(origin.mismatch(row, f"inner lists of {width} items", found))
        else:
            return UnevenRows.of_lengths(flat, lengths)
    return flat


def _is_chosen_text(kind: Any, origin: Origin) -> bool:
    """A file's reader does not fall back on categories."""
    return _arrow().types.is_dictionary(kind) and not origin.needs_numbers


def _arrow() -> Any:
    _extras.load("pyarrow.compute", "arrow", "A column that is not NumPy's or pandas'")
    return sys.modules["pyarrow"]


def _as_tensors(rows: Array, kind: Any, origin: Origin) -> Array:
    """A tensor type stores each row flat, and notes its shape and the order of its axes."""
    if rows.ndim != 2 or not hasattr(kind, "shape") or None in kind.shape:
        return rows
    order = np.array(getattr(kind, "permutation", None) or range(len(kind.shape)), np.int64)
    if (order[order] != np.arange(len(order))).any():
        advice = (
            "pyarrow writes such a permutation as its inverse, so the axes are in doubt. "
            "Make the tensors from np.ascontiguousarray(array)."
        )
        found = f"the permutation {order.tolist()}"
        raise checks.invalid(
            origin.name, "tensors whose axes are in order or swapped", found, advice
        )
    return rows.reshape(len(rows), *kind.shape).transpose(0, *(order + 1))


def _plain(values: Any, origin: Origin) -> Any:
    """Without an extension type, a dictionary or runs."""
    arrow, kind = _arrow(), values.type
    if isinstance(kind, arrow.BaseExtensionType):
        storage = arrow.chunked_array([chunk.storage for chunk in values.chunks], kind.storage_type)
        if kind.extension_name == "arrow.bool8":
            return storage.cast(arrow.bool_())
        if arrow.types.is_primitive(storage.type):  # Such as the count that stands for a period.
            raise _wrong_type(kind, origin)
        return _plain(storage, origin)
    if arrow.types.is_run_end_encoded(kind):
        return _plain(arrow.compute.run_end_decode(values), origin)
    if arrow.types.is_dictionary(kind):
        decoded = [
            chunk.dictionary.cast(_without_views(kind.value_type)).take(chunk.indices)
            for chunk in values.chunks
        ]
        return arrow.chunked_array(decoded, _without_views(kind.value_type))
    return values


def _without_views(kind: Any) -> Any:
    return _arrow().large_binary() if _is_text(kind) else kind


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def _scalars(values: Any, origin: Origin) -> Array:
    types, kind = _arrow().types, values.type
    if _is_text(kind):
        return values.cast(_without_views(kind)).to_numpy()
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return values.to_numpy()
    raise _wrong_type(kind, origin)


def _wrong_type(kind: Any, origin: Origin) -> TypeError:
    advice = "Convert it to numbers or strings, or leave it out."
    return checks.mismatch(origin.name, "numbers, booleans, strings or lists of them", kind, advice)


def _rows_with(marked: Array, levels: list[Array]) -> Array:
    """For each row, whether any of the items that it holds through `levels` is marked."""
    for lengths in reversed(levels):
        owners = np.repeat(np.arange(len(lengths)), lengths)
        marked = np.bincount(owners[marked], minlength=len(lengths)) > 0
    return marked
