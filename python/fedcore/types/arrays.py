"""Turns users' values into typed NumPy arrays, refusing any conversion that would lose data."""

import reprlib
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.types import containers, core, tensors
from fedcore.types.core import TensorType, Type
from fedcore.types.nests import Where

Array: TypeAlias = np.ndarray[Any, Any]

# The dtype kinds that each Python scalar may become; "V" is bfloat16.
_PYTHON_KINDS = {bool: "b", int: "iufcV", float: "fcV", complex: "c"}


def is_array_like(value: object) -> bool:
    """Whether `value` carries its own dtype: an array, a tensor, a variable, a pandas column."""
    return hasattr(type(value), "__array__")


def takes_floats(kind: TensorType) -> bool:
    return kind.dtype.kind in _PYTHON_KINDS[float]


def rows(value: Any) -> Iterable[Any]:
    """The items of `value`. Those of a float64 array stay arrays, so that none is rounded."""
    if isinstance(value, np.ndarray) and value.dtype == np.float64 and value.ndim == 1:
        return (value[index, ...] for index in range(len(value)))
    return value


def to_array(value: Any, kind: TensorType, where: Where) -> Array:
    """`value` as an array of type `kind`; the same array if it already is one."""
    if isinstance(value, np.float64) and kind.dtype != np.float64 and takes_floats(kind):
        value = float(value)  # It is one, and arithmetic with NumPy makes them unasked.
    array = _unwrap(value, kind, where) if is_array_like(value) else _objects(value, kind, where)
    if kind.dtype == tensors.STRING:
        array = _to_strings(array, kind, where)
    elif array.dtype == object:
        array = _from_objects(array, kind, where)
    elif array.dtype != kind.dtype:
        if not _widens(array.dtype, kind.dtype):
            advice = f"To convert it, use .astype(np.{kind.dtype.name})."
            raise where.mismatch(
                kind, _describe(array), advice if array.dtype.kind in "biuf" else ""
            )
        _refuse_rounded_integers(array, kind, where)
        array = array.astype(kind.dtype)
    if not tensors.shape_accepts(kind.shape, array.shape):
        raise where.mismatch(kind, TensorType(kind.dtype, array.shape))
    return array


def _unwrap(value: Any, kind: object, where: Where) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise where.mismatch(kind, "an array with masked entries", "Fill them first.")
    if tensors.is_tensorflow(value, "Tensor") and not hasattr(value, "numpy"):
        raise where.mismatch(
            kind,
            "a symbolic tensor",
            "To call a computation from TensorFlow code, wrap that code in tensorflow.computation.",
        )
    return unwrap(value)


def unwrap(value: Any) -> Array:
    """Any library's array or eager tensor as NumPy's, uncopied where it can be."""
    if tensors.is_tensorflow(value, "Tensor") and value.dtype.name == "string":
        # NumPy's own string dtype would drop the trailing zero bytes of a scalar.
        return np.asarray(value.numpy(), dtype=object)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.is_nested or value.is_meta or value.layout != torch.strided:
            raise TypeError("expected a dense tensor, found a sparse, nested or meta one.")
        if value.dtype is not torch.bfloat16:
            return np.asarray(value.numpy(force=True))
        return np.asarray(value.detach().view(torch.int16).numpy(force=True)).view(_bfloat16())
    return np.asarray(value)


def _bfloat16() -> tensors.DType:
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def _objects(value: Any, kind: object, where: Where) -> Array:
    try:
        return np.array(value, dtype=object)
    except ValueError:
        raise where.mismatch(kind, "rows of unequal lengths") from None


def _widens(source: tensors.DType, target: tensors.DType) -> bool:
    return (source.kind == "b") == (target.kind == "b") and np.can_cast(source, target, "safe")


def _refuse_rounded_integers(array: Array, kind: TensorType, where: Where) -> None:
    """NumPy calls the cast of 64-bit integers to float64 safe, which holds only up to 2**53."""
    if tensors.is_integer(array.dtype) and array.itemsize == 8:
        for number in array[(array > 2**53) | (array < -(2**53))].tolist():
            if float(number) != number:
                advice = f"To round it, use .astype(np.{kind.dtype.name})."
                raise where.mismatch(kind, f"{number}, which it cannot hold exactly", advice)


def _describe(array: Array) -> object:
    try:
        return TensorType(array.dtype, array.shape)
    except TypeError:
        return f"an array of {array.dtype}"


def _refusal(item: object, expected: object, where: Where) -> TypeError:
    if isinstance(item, list | tuple | np.ndarray):
        return where.mismatch(expected, "rows of unequal lengths")
    found = "None" if item is None else f"the {type(item).__name__} {reprlib.repr(item)}"
    if isinstance(item, (*_PYTHON_KINDS, str, bytes, np.generic)):
        return where.mismatch(expected, found)
    # TFF has no rule for what is neither a number nor a string, and says so.
    return checks.TypeAndRuntimeError(checks.message(where, expected, found))


def _python_class(item_class: type) -> Any:
    return next((base for base in _PYTHON_KINDS if issubclass(item_class, base)), None)


def _from_objects(objects: Array, kind: TensorType, where: Where) -> Array:
    items = objects.ravel().tolist()
    classes = dict.fromkeys(map(type, items))
    for item_class in classes:
        if issubclass(item_class, np.float64):
            fits = takes_floats(kind)
        elif issubclass(item_class, np.generic):
            fits = _widens(np.dtype(item_class), kind.dtype)
            if fits and takes_floats(kind) and issubclass(item_class, np.integer):
                own = np.array([item for item in items if type(item) is item_class])
                _refuse_rounded_integers(own, kind, where)
        elif hasattr(item_class, "__array__"):
            items = [_scalar(item, kind, where) for item in items]
            break
        else:
            fits = kind.dtype.kind in _PYTHON_KINDS.get(_python_class(item_class), "")
        if not fits:
            offender = next(item for item in items if type(item) is item_class)
            raise _refusal(offender, kind, where)
    try:
        if tensors.is_integer(kind.dtype) and items:
            limits = np.iinfo(kind.dtype)
            if min(items) < limits.min or max(items) > limits.max:
                raise OverflowError
        with np.errstate(over="raise"):
            array = np.array(items, kind.dtype)
        # The cast to bfloat16 reports no overflow.
        if kind.dtype.kind == "V" and (np.isinf(array) > np.isinf(np.array(items, float))).any():
            raise OverflowError
        return array.reshape(objects.shape)
    except (OverflowError, FloatingPointError):
        extreme = min(items) if kind.dtype.kind == "u" and min(items) < 0 else max(items, key=abs)
        raise where.mismatch(kind, f"{reprlib.repr(extreme)}, which is out of its range") from None


def _scalar(item: Any, kind: TensorType, where: Where) -> Any:
    if np.ndim(item):
        raise where.mismatch(kind, "rows of unequal lengths")
    return to_array(item, TensorType(kind.dtype), where)[()]


def _to_strings(array: Array, kind: TensorType, where: Where) -> Array:
    if array.size and array.dtype.kind not in "OSUT":
        raise where.mismatch(kind, _describe(array))
    items = array.ravel().tolist()
    for index, item in enumerate(items):
        if isinstance(item, str):
            items[index] = item.encode()
        elif not isinstance(item, bytes):
            if not is_array_like(item) or np.ndim(item):
                raise _refusal(item, kind, where)
            items[index] = _scalar(item, kind, where)
    return np.array(items, dtype=object).reshape(array.shape)


def infer_type(value: Any, where: Where, float64_as_float: bool = False) -> Type:
    """The type of a value that came without one. Python numbers are 32-bit where they fit."""
    core.check_depth(len(where.path))
    if isinstance(signature := getattr(value, "type_signature", None), Type):
        return signature
    if tensors.is_tensorflow(value, "data.Dataset"):
        return core.SequenceType(value.element_spec)
    if (found := containers.fields(value)) is not None:
        names, items = found
        children = [
            infer_type(item, where.field(index if name is None else name), float64_as_float)
            for index, (name, item) in enumerate(zip(names, items, strict=True))
        ]
        return core.struct_type(names, children, containers.container_of(value))
    if tensors.is_tensorflow(value, "Tensor") or tensors.is_tensorflow(value, "Variable"):
        return TensorType(value.dtype, value.shape)
    if is_array_like(value) and not (float64_as_float and isinstance(value, np.float64)):
        array = unwrap(value)
        return TensorType(array.dtype, array.shape)
    if isinstance(value, str | bytes):
        return TensorType(np.str_)
    python_class = _python_class(type(value))
    if python_class is int:
        for dtype in (np.int32, np.int64, np.uint64):
            if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                return TensorType(dtype)
        raise where.mismatch("an integer of at most 64 bits", reprlib.repr(value))
    if python_class is None:
        raise _refusal(value, "a tensor, a dataset or a container of these", where)
    return TensorType({bool: np.bool_, float: np.float32, complex: np.complex128}[python_class])
