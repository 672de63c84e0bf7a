"""One leaf of a program's state as a JSON entry and plain arrays, and back."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedcore.program import values
from fedcore.types import TensorType, tensors

Entry: TypeAlias = dict[str, Any]
Arrays: TypeAlias = list[NDArray[Any]]

# Python's numbers have no width, so each fits the dtypes whose names start like this.
_FAMILIES = {
    "bool": ("bool",),
    "int": ("int", "uint"),
    "float": ("float", "bfloat"),
    "complex": ("complex",),
}


def describe(leaf: Any) -> Entry:
    """A leaf's form, dtype and shape. Raises TypeError if it is nothing that can be stored."""
    if leaf is None:
        return {"form": "none"}
    if values.is_serializable(leaf):
        return {"form": "object", "class": type(leaf).__name__}
    if type(leaf) in (bool, int, float, complex, str, bytes):
        dtype = "string" if isinstance(leaf, str | bytes) else type(leaf).__name__
        return {"form": "python", "dtype": dtype, "shape": []}
    if tensors.is_tensorflow(leaf, "Tensor") or tensors.is_tensorflow(leaf, "Variable"):
        return _shaped("tensor", np.dtype(leaf.dtype.as_numpy_dtype), leaf.shape)
    if isinstance(leaf, np.generic):
        return _shaped("scalar", leaf.dtype, ())
    if hasattr(leaf, "numpy"):  # Such as a Keras variable.
        leaf = np.asarray(leaf.numpy())
    if isinstance(leaf, np.ndarray) and not isinstance(leaf, np.ma.MaskedArray):
        return _shaped("array", leaf.dtype, leaf.shape)
    raise TypeError(
        "an array, a tensor, a number, a string, None or an object with `to_bytes` and "
        f"`from_bytes`, found {type(leaf).__name__}"
    )


def expect(leaf: Any) -> Entry:
    """As `describe`, for a leaf of `structure`, where a type may leave sizes open."""
    if isinstance(leaf, TensorType):
        return _shaped("array", leaf.dtype, leaf.shape)
    return describe(leaf)


def difference(expected: Entry, found: Entry) -> str | None:
    """In what a stored leaf differs from the one expected, if it does."""
    if "dtype" not in expected or "dtype" not in found:
        return None if expected["form"] == found["form"] else "leaf"
    if not (_dtype_fits(expected, found) or _dtype_fits(found, expected)):
        return "dtype"
    sizes, shape = expected["shape"], found["shape"]
    if sizes is None:
        return None
    fits = len(sizes) == len(shape) and all(
        size in (None, given) for size, given in zip(sizes, shape, strict=True)
    )
    return None if fits else "shape"


def summary(entry: Entry) -> str:
    if "dtype" not in entry:
        return entry.get("class", "None")
    return f"{entry['dtype']}{entry['shape'] or ''}".replace("None", "?")


def encode(leaf: Any, arrays: Arrays) -> Entry:
    """The entry for `leaf`. Its data is added to `arrays`."""
    entry = describe(leaf)
    if leaf is None:
        return entry
    if type(leaf) is int:
        return {**entry, "hex": f"{leaf:x}"}
    if entry["form"] == "object":
        encoding, parts = "bytes", [np.frombuffer(leaf.to_bytes(), np.uint8)]
    else:
        encoding, parts = _encode_array(leaf.numpy() if hasattr(leaf, "numpy") else leaf)
    numbers = list(range(len(arrays), len(arrays) + len(parts)))
    arrays.extend(parts)
    return {**entry, "encoding": encoding, "arrays": numbers}


def decode(entry: Entry, arrays: Arrays, like: Any) -> Any:
    """Reverses `encode`. An object's class is that of `like`, never one that the file names."""
    form = entry["form"]
    if form == "none":
        return None
    if "hex" in entry:
        return int(entry["hex"], 16)
    parts = [arrays[number] for number in entry["arrays"]]
    if form == "object":
        return type(like).from_bytes(parts[0].tobytes())
    array = _decode_array(entry, parts)
    if form == "tensor":
        tf = importlib.import_module("tensorflow")
        return tf.constant(array, tf.string if entry["dtype"] == "string" else None)
    if form == "array":
        return array
    item = array.item() if form == "python" else array[()]
    if form == "scalar" and entry["dtype"] == "string":
        return np.str_(item) if isinstance(item, str) else np.bytes_(item)
    return item


def _shaped(form: str, dtype: np.dtype[Any], shape: Sequence[int | None] | None) -> Entry:
    name = "string" if dtype.kind in "OSUT" else str(dtype) if dtype.names else dtype.name
    return {"form": form, "dtype": name, "shape": None if shape is None else list(shape)}


def _dtype_fits(a: Entry, b: Entry) -> bool:
    family = _FAMILIES.get(a["dtype"], ()) if a["form"] == "python" else ()
    return a["dtype"] == b["dtype"] or b["dtype"].startswith(family)


def _encode_array(value: Any) -> tuple[str, Arrays]:
    # NumPy's fixed-width strings would drop trailing NULs.
    if isinstance(value, str | bytes):
        return "strings", _encode_strings([value])
    array = np.asarray(value)
    if array.dtype.kind in "OT":
        encoding = "strings" if array.dtype.kind == "O" else "StringDType"
        return encoding, _encode_strings(array.ravel().tolist())
    if array.dtype.hasobject:
        raise TypeError(f"an array that holds no Python objects, found one of {array.dtype}")
    if array.dtype.type.__module__ == "ml_dtypes":  # .npy has no name for bfloat16 and its kin.
        return "bits", [array.view(f"u{array.itemsize}")]
    return "npy", [array]


def _encode_strings(items: list[Any]) -> Arrays:
    for item in items:
        if not isinstance(item, str | bytes):
            raise TypeError(f"an object array to hold strings, found {type(item).__name__} in it")
    is_text = [isinstance(item, str) for item in items]
    data = [s.encode("utf-8", "surrogatepass") if isinstance(s, str) else s for s in items]
    lengths = np.array([len(item) for item in data], np.int64)
    return [np.frombuffer(b"".join(data), np.uint8), lengths, np.array(is_text, np.bool_)]


def _decode_array(entry: Entry, parts: Arrays) -> NDArray[Any]:
    if entry["encoding"] == "npy":
        return parts[0]
    if entry["encoding"] == "bits":
        return parts[0].view(getattr(importlib.import_module("ml_dtypes"), entry["dtype"]))
    data = parts[0].tobytes()
    bounds = itertools.pairwise([0, *itertools.accumulate(parts[1].tolist())])
    items = [
        data[start:end].decode("utf-8", "surrogatepass") if is_text else data[start:end]
        for (start, end), is_text in zip(bounds, parts[2].tolist(), strict=True)
    ]
    return np.array(items, "O" if entry["encoding"] == "strings" else "T").reshape(entry["shape"])
