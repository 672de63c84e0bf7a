"""Checks of the arguments that users give to factories."""

from collections.abc import Callable
from typing import Any

from fedcore.types import TensorType, nests, tensors, to_type
from fedcore.types.nests import Where


def instance(value: Any, argument: str, *classes: type) -> None:
    if not isinstance(value, classes):
        expected = " or ".join(kind.__name__ for kind in classes)
        raise Where(argument).mismatch(f"an instance of {expected}", repr(value))


def tensors_of(
    spec: Any, accepts: Callable[[tensors.DType], bool], description: str, argument: str
) -> Any:
    """The type that `spec` stands for, which must hold only tensors of accepted dtypes."""
    kind = to_type(spec)
    for path, leaf in nests.leaves(kind):
        if not isinstance(leaf, TensorType) or not accepts(leaf.dtype):
            raise Where(argument, path).mismatch(f"an unplaced {description} tensor", leaf)
    return kind


def floats(value_type: Any) -> Any:
    return tensors_of(value_type, tensors.is_floating, "floating-point", "value_type")


def is_real(dtype: tensors.DType) -> bool:
    return tensors.is_integer(dtype) or tensors.is_floating(dtype)


def weight(weight_type: Any) -> TensorType:
    kind = to_type(weight_type)
    if not isinstance(kind, TensorType) or not is_real(kind.dtype):
        raise Where("weight_type").mismatch("an unplaced integer or floating-point tensor", kind)
    return kind
