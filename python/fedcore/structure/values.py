"""The values of any library's leaf, in pieces of a bounded size for the Rust kernels."""

import functools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

# How the kernels are to read it, and a flat array or a file's path, offset and length.
Piece: TypeAlias = tuple[str, Any]

PIECE_ELEMENTS = 1 << 22
# The floats that the kernels read, and their sizes in bytes. All else is widened, or is "exact".
WIDTHS = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}

_MAX_REPEATED = 1 << 32


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance`, for classes of a library that may not have been imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, n) for n in names))


def is_lazy_slice(leaf: object) -> bool:
    return hasattr(type(leaf), "get_dtype") and hasattr(type(leaf), "get_shape")


def distinct(array: Any) -> Any:
    """A view without the repeats of a broadcast, which may be more than could ever be read."""
    strides = array.strides if hasattr(array, "strides") else array.stride()
    return array[(*(slice(None if stride else 1) for stride in strides), ...)]


def pieces(leaf: Any, in_order: bool = True) -> Iterator[Piece]:
    """Dense arrays of one shape are cut at the same places, however they are stored.

    Without `in_order`, the values may come in any order, and repeats only once.
    """
    if (own := getattr(type(leaf), "_fedcore_pieces", None)) is not None:
        yield from own(leaf)
    elif is_lazy_slice(leaf):
        import numpy as np

        rows = (x if is_instance(x, "torch", "Tensor") else np.asarray(x) for x in _rows(leaf))
        yield from joined(rows)
    elif is_instance(leaf, "torch", "Tensor"):
        yield from _torch_pieces(sys.modules["torch"], leaf.detach(), in_order)
    elif (parts := _sparse_parts(leaf)) is not None:
        for part in parts:
            yield from pieces(part, in_order)
    elif str(getattr(leaf, "dtype", "")).startswith("key<"):
        yield from pieces(sys.modules["jax"].random.key_data(leaf))
    elif hasattr(leaf, "__array__"):
        import numpy as np

        array, declared = np.asarray(leaf), getattr(leaf, "dtype", getattr(leaf, "type", None))
        if array.dtype.kind == "f" and str(declared).lower().startswith(("int", "uint")):
            # A column of integers with nulls, which came out as NaN.
            array = np.array(leaf.to_list() if hasattr(leaf, "dtype") else leaf.to_pylist(), object)
        elif is_instance(declared, "pandas", "StringDtype"):
            array = leaf.to_numpy(object, na_value=None)
        yield from _numpy_pieces(np, array, in_order)
    else:
        raise TypeError("it is a spec, which has no values to read")


def joined(arrays: Iterable[Any]) -> Iterator[Piece]:
    """The pieces of one array that comes in parts of any sizes."""
    held = None
    for run in (run for array in arrays for run in _flat_runs(array, in_order=True)):
        held = run if held is None or not len(held) else _concatenated([held, run])
        if len(held) >= PIECE_ELEMENTS:
            yield from pieces(held[:PIECE_ELEMENTS])
            held = held[PIECE_ELEMENTS:]
    if held is not None:
        yield from pieces(held)


def _concatenated(parts: list[Any]) -> Any:
    return sys.modules["numpy" if hasattr(parts[0], "flags") else "torch"].concatenate(parts)


def _rows(leaf: Any) -> Iterator[Any]:
    shape = leaf.get_shape()
    if leaf.get_dtype() == "BF16":
        # NumPy has no such dtype until this is imported.
        import ml_dtypes  # noqa: F401
    if not shape:
        yield leaf[...]
    elif math.prod(shape):
        rows = max(PIECE_ELEMENTS // math.prod(shape[1:]), 1)
        for start in range(0, shape[0], rows):
            yield leaf[start : min(start + rows, shape[0])]


def _sparse_parts(leaf: Any) -> list[Any] | None:
    """Of TensorFlow's ragged and sparse tensors, and SciPy's sparse arrays."""
    if hasattr(type(leaf), "flat_values"):
        return [leaf.flat_values, *leaf.nested_row_splits]
    if hasattr(type(leaf), "dense_shape"):
        return [leaf.values, leaf.indices]
    if hasattr(type(leaf), "tocoo"):
        entries = leaf.tocsr().sorted_indices().tocoo()
        return [entries.data, entries.row, entries.col]
    return None


def _flat_runs(array: Any, in_order: bool) -> Iterator[Any]:
    """Of NumPy's or PyTorch's. Only one run at a time is ever copied."""
    size, once = math.prod(array.shape), distinct(array)
    if not in_order:
        array, size = once, math.prod(once.shape)
    elif size > max(_MAX_REPEATED, math.prod(once.shape)):
        raise ValueError(f"it repeats its values to make {size:,}, which are too many to read")
    is_numpy = hasattr(array, "flags")
    if is_numpy and not in_order and array.flags.f_contiguous:
        array = array.T
    is_flat = array.flags.c_contiguous if is_numpy else array.is_contiguous()
    for start in range(0, size, PIECE_ELEMENTS):
        stop = min(start + PIECE_ELEMENTS, size)
        yield array.reshape(-1)[start:stop] if is_flat else _gathered(array, start, stop)


def _gathered(array: Any, start: int, stop: int) -> Any:
    """`array.reshape(-1)[start:stop]`, without a copy of the rest."""
    row = math.prod(array.shape[1:])
    first, last = start // row, (stop - 1) // row
    if row <= PIECE_ELEMENTS:
        return array[first : last + 1].reshape(-1)[start - first * row : stop - first * row]
    parts = [
        _gathered(array[n], max(start - n * row, 0), min(stop - n * row, row))
        for n in range(first, last + 1)
    ]
    return _concatenated(parts)


def _torch_pieces(torch: Any, tensor: Any, in_order: bool) -> Iterator[Piece]:
    if tensor.is_meta:
        raise TypeError("it is on the meta device, and has no values to read")
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        yield from pieces(entries.values(), in_order)
        yield from pieces(entries.indices(), in_order)
        return
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    for run in _flat_runs(tensor, in_order):
        run = run.cpu().resolve_neg().contiguous()
        if run.dtype == torch.bfloat16:
            yield "bfloat16", run.view(torch.int16).numpy()
        elif run.is_floating_point() and run.element_size() == 1:
            # Pairs of float4, which has no NaN, cannot be widened.
            is_packed = str(run.dtype).endswith("_x2")
            yield from pieces((run.view(torch.uint8) if is_packed else run.float()).numpy())
        else:
            yield from pieces(run.numpy())


def _numpy_pieces(np: Any, array: Any, in_order: bool) -> Iterator[Piece]:
    dtype, name = array.dtype, array.dtype.name
    if dtype.names:
        for field in dtype.names:
            yield from _numpy_pieces(np, array[field], in_order)
        return
    if dtype.type is np.void:
        raise TypeError("it holds bytes of unknown type, which is how NumPy saves bfloat16")
    if "complex" in name:
        wide = array if dtype.kind == "c" else array.astype(np.complex64)
        yield from _numpy_pieces(np, wide[..., None].view(wide.real.dtype), in_order)
        return
    for run in _flat_runs(array, in_order):
        run = np.ascontiguousarray(run, dtype if dtype.isnative else dtype.newbyteorder("="))
        if name in WIDTHS:
            yield name, run.view(np.int16) if name == "bfloat16" else run
        elif name == "object":
            yield from _object_pieces(np, run.tolist())
        elif "float" not in name:
            yield "exact", run
        elif dtype.itemsize == 1:
            yield "float32", _widened(dtype).take(run.view(np.uint8))
        else:
            largest = np.finfo(np.float64).max
            yield "float64", np.where(np.isinf(run), run, run.clip(-largest, largest)).astype("f8")


@functools.cache
def _widened(dtype: Any) -> Any:
    """Every value of a float of one byte. Looking them up is quicker than a cast."""
    np = sys.modules["numpy"]
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def _object_pieces(np: Any, items: list[Any]) -> Iterator[Piece]:
    """Also of the lists and records in a column of Arrow's or Polars'."""
    floats: list[float] = []
    outline: list[object] = []
    # The list grows while it is walked.
    for item in items:
        if isinstance(item, float | complex):
            floats += [item.real, item.imag] if isinstance(item, complex) else [item]
            outline.append(float)
        elif isinstance(item, np.ndarray | np.inexact):
            yield from _numpy_pieces(np, np.asarray(item), True)
            outline.append(item.shape)
        elif isinstance(item, dict | list | tuple):
            items.extend(item.values() if isinstance(item, dict) else item)
            outline.append(tuple(item) if isinstance(item, dict) else len(item))
        else:
            outline.append(item)
    if floats:
        yield "float64", np.array(floats)
    yield "exact", np.fromiter(outline, object, len(outline))
