"""What the leaves of other libraries are, and what stands for a nest. The Rust walks ask this.

A library is used only if the caller has already imported it.
"""

import cmath
import dataclasses
import datetime
import enum
import functools
import inspect
import numbers as number_classes
import os
import re
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fedcore.structure import pytrees, values

_MAX_ERROR_TEXT = 300
_PLAIN = (
    *(types.NoneType, types.EllipsisType, number_classes.Number, str, bytes, bytearray),
    *(datetime.date, datetime.time, datetime.timedelta, os.PathLike, uuid.UUID),
)
# These have attributes, but are no place for data.
_NAMES = (enum.Enum, type, types.ModuleType)
# As safetensors, Arrow, pandas and Polars spell them.
DTYPE_NAMES = {
    "BF16": "bfloat16",
    **{f"F8_{bits}": f"float8_{bits.lower()}" for bits in ("E5M2", "E4M3FNUZ", "E5M2FNUZ")},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    **{code: f"packed_{code.lower()}" for code in ("F4", "F6_E2M3", "F6_E3M2")},
    **{f"{code}{n}": f"float{n}" for code in ("F", "Float") for n in (16, 32, 64)},
    **{f"{code}{n}": f"int{n}" for code in ("I", "Int") for n in (8, 16, 32, 64)},
    **{f"{code}{n}": f"uint{n}" for code in ("U", "UInt") for n in (8, 16, 32, 64)},
    **dict.fromkeys(("BOOL", "Boolean", "boolean"), "bool"),
    **dict.fromkeys(("String", "large_string", "str"), "string"),
    "C64": "complex64",
    "halffloat": "float16",
    "double": "float64",
}
_FLOAT = re.compile(r"b?float|gguf_")
# Any other dtype may hold NaN, until its values show otherwise.
_EXACT = re.compile(r"u?int\d*$|bool|string|(large_)?binary|date|time|duration|packed_|key<", re.I)


class Signature(NamedTuple):
    dtype: str
    shape: list[int | None] | None
    # The dtype object, if it alone decides `dtype` for any array that has it.
    decisive: object = None
    is_opaque: bool = False
    is_ndarray: bool = False

    @property
    def is_float(self) -> bool:
        return bool(_FLOAT.match(self.dtype))

    @property
    def is_inexact(self) -> bool:
        return not _EXACT.match(self.dtype)


class Habits(NamedTuple):
    """How the instances of a class are looked at."""

    # Gives what stands for an instance, and whether to take that for a leaf.
    viewer: Callable[[Any], tuple[object, bool]] | None
    opener: object
    # DLPack's table of C functions.
    exchange: object


class Failure:
    """Stands for what could not be loaded, and raises its error when it is looked at."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def reraise(self) -> tuple[object, bool]:
        raise self.error


class _Spec:
    def __init__(self, dtype: object, shape: object) -> None:
        self.dtype, self.shape = dtype, shape


class _Summary(_Spec):
    """The dtype and shape that a record gives for values which lie in its other fields."""

    def _fedcore_pieces(self) -> tuple[()]:
        return ()


def habits(value: object) -> Habits:
    opener, torch = pytrees.opener(value), sys.modules.get("torch")
    # A subclass may keep its values elsewhere.
    is_tensor = torch and type(value) in (torch.Tensor, torch.nn.Parameter)
    exchange = getattr(value, "__dlpack_c_exchange_api__", None) if is_tensor else None
    return Habits(_viewer(value, opener is not None), opener, exchange)


def _viewer(value: object, is_registered: bool) -> Callable[[Any], tuple[object, bool]] | None:
    if isinstance(value, Failure):
        return Failure.reraise
    if values.is_instance(value, "torch.nn", "Module"):
        return lambda module: (module.state_dict(), False)
    if any(values.is_instance(value, name, "DataFrame") for name in ("pandas", "polars")):
        return lambda frame: (_columns(frame, list(frame.columns)), False)
    if values.is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return lambda table: (_columns(table, table.column_names), False)
    if isinstance(value, tuple) or hasattr(value, "__attrs_attrs__"):
        return _view_record if _is_array(value) else None
    if dataclasses.is_dataclass(type(value)):
        # JAX knows which fields are code, such as a `TrainState`'s optimizer.
        as_pytree = (lambda record: (record, True)) if is_registered else None
        return _view_record if _is_array(value) else as_pytree
    return None


def _columns(table: Any, names: list[Any]) -> dict[Any, Any]:
    if len(set(names)) < len(names):
        raise ValueError("it has two columns of one name")
    return {name: table[name] for name in names}


def _view_record(record: Any) -> tuple[object, bool]:
    """One with a dtype and a shape is a spec. Arrays among its fields are compared too."""
    shape = record.shape
    is_sized = isinstance(shape, tuple | list) and not any(isinstance(n, str) for n in shape)
    if not (is_sized or shape is None or hasattr(shape, "rank")):
        return record, False
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record)]
    else:
        names = getattr(record, "_fields", None) or [
            field.name for field in getattr(record, "__attrs_attrs__", ())
        ]
    fields = {name: getattr(record, name) for name in names if name not in ("dtype", "shape")}
    if not any(map(_holds_values, fields.values())):
        return _Spec(record.dtype, shape), True
    if "shape" not in names:
        return record, False
    return {**fields, "shape": _Summary(record.dtype, shape)}, False


def _holds_values(field: object) -> bool:
    if isinstance(field, dict | list | tuple):
        return any(map(_holds_values, field.values() if isinstance(field, dict) else field))
    return _is_array(field)


def signature(leaf: Any) -> Signature | bool:
    """An array's dtype and shape; for any other leaf, whether it is sure to hide no array."""
    if values.is_lazy_slice(leaf):
        return Signature(_dtype_name(leaf.get_dtype()), leaf.get_shape())
    if _is_arrow(leaf):
        return Signature(_dtype_name(leaf.type), [len(leaf)])
    if not _is_array(leaf):
        return _is_plain(leaf)
    dtype, shape, np = leaf.dtype, _sizes(leaf.shape), sys.modules.get("numpy")
    is_ndarray, kind = np is not None and type(leaf) is np.ndarray, getattr(dtype, "kind", None)
    if hasattr(dtype, "pyarrow_dtype"):
        return Signature(_dtype_name(dtype.pyarrow_dtype), shape)
    if np is not None and getattr(dtype, "hasobject", kind == "O") and kind != "T":
        items = values.distinct(np.asarray(leaf)).flat if hasattr(leaf, "__array__") else ()
        is_text = is_plain = True
        for item in items:
            if not isinstance(item, str | bytes):
                is_text, is_plain = False, is_plain and _is_plain(item)
        name = "string" if is_text else _dtype_name(dtype)
        return Signature(name, shape, None, not is_plain, is_ndarray)
    # The name of a record or a date has more in it than NumPy's number for it.
    is_decisive = kind not in ("m", "M", "T") and not _is_raw(dtype)
    return Signature(_dtype_name(dtype), shape, dtype if is_decisive else None, False, is_ndarray)


def _is_array(leaf: object) -> bool:
    # A class such as `np.float32` has both attributes, but only as descriptors.
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)


def _is_arrow(leaf: object) -> bool:
    return values.is_instance(leaf, "pyarrow", "Array", "ChunkedArray")


def _is_raw(dtype: Any) -> bool:
    return getattr(dtype, "char", None) == "V"


def _is_plain(leaf: object) -> bool:
    if isinstance(leaf, set | frozenset | tuple):
        return all(map(_is_plain, leaf))
    if isinstance(leaf, _PLAIN):
        return isinstance(leaf, _NAMES) or all(
            map(_is_plain, getattr(leaf, "__dict__", {}).values())
        )
    if isinstance(leaf, functools.partial):
        return all(map(_is_plain, (leaf.func, *leaf.args, *leaf.keywords.values())))
    return (
        isinstance(leaf, _NAMES)
        or inspect.isroutine(leaf)
        or type(leaf) is object
        or type(leaf).__name__.lower().endswith("dtype")
        or values.is_instance(leaf, "torch", "device")
    )


def _dtype_name(dtype: Any) -> str:
    """A name that NumPy, TensorFlow, Keras, JAX and PyTorch agree on."""
    if getattr(dtype, "kind", None) in ("S", "U", "T"):
        # The width of a NumPy string is a property of the values.
        return "string"
    if isinstance(dtype, type) and (np := sys.modules.get("numpy")):
        is_scalar = issubclass(dtype, np.generic) or isinstance(
            getattr(dtype, "dtype", 0), np.dtype
        )
        dtype = np.dtype(dtype) if is_scalar else dtype
    # All of NumPy's record dtypes of one size share a `name`.
    name = str(dtype if _is_raw(dtype) else getattr(dtype, "name", dtype))
    if name == "float" and values.is_instance(dtype, "pyarrow", "DataType"):
        return "float32"
    return DTYPE_NAMES.get(name) or name.removeprefix("torch.")


def _sizes(shape: Any) -> list[int | None] | None:
    if shape is None or getattr(shape, "rank", 0) is None:
        return None
    if len(shape) > 64:
        raise ValueError(f"shape: expected at most 64 sizes, found {len(shape)}.")
    sizes = (size for _, size in zip(range(64), shape, strict=False))
    known = [int(size) if isinstance(size, number_classes.Integral) else -1 for size in sizes]
    return [size if size >= 0 else None for size in known]


def numbers(leaf: Any, with_repeats: bool, with_exact: bool) -> Iterator[values.Piece | bool]:
    """What `validate` reads. For a Python number that is not finite, whether it is NaN."""
    if _is_array(leaf) or _is_arrow(leaf) or values.is_lazy_slice(leaf):
        for name, data in values.pieces(leaf, in_order=with_repeats or with_exact):
            if name != "exact":
                yield name, data
            elif with_exact:
                np, is_text = sys.modules["numpy"], data.dtype.kind in "OSUT"
                yield name, np.frombuffer(ascii(data.tolist()).encode(), "u1") if is_text else data
    elif isinstance(leaf, float | complex) and not cmath.isfinite(leaf):
        yield cmath.isnan(leaf)


def error_text(error: Exception) -> str:
    try:
        words = str(error)
    except Exception:  # It is a candidate's, like the error itself.
        words = ""
    return f"{type(error).__name__}: {words}".removesuffix(": ")[:_MAX_ERROR_TEXT]
