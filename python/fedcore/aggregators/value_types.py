"""The types of values, weights and estimators that factories accept."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from fedcore.templates import EstimationProcess
from fedcore.tracing.operands import at_clients, at_server
from fedcore.types import StructType, TensorType, Type, core, nests, tensors, to_type
from fedcore.types.nests import Where

FLOAT32 = TensorType(np.float32)
# It chooses between formulas that round differently, so a change of it changes results.
_SMALL_BYTES = 16 << 10


def tensors_of(
    spec: object, accepts: Callable[[tensors.DType], bool], description: str, argument: str
) -> Type:
    """The type that `spec` stands for, which must hold only tensors of accepted dtypes."""
    kind = to_type(spec)
    for path, leaf in nests.leaves(kind):
        if not isinstance(leaf, TensorType) or not accepts(leaf.dtype):
            raise Where(argument, path).mismatch(f"an unplaced {description} tensor", leaf)
    return kind


def of_known_shape(spec: object, argument: str = "value_type") -> Type:
    """The type that `spec` stands for, which must hold only tensors of known shape."""
    kind = to_type(spec)
    for path, leaf in nests.leaves(kind):
        if not isinstance(leaf, TensorType) or not tensors.is_shape_fully_defined(leaf.shape):
            raise Where(argument, path).mismatch("an unplaced tensor of known shape", leaf)
    return kind


def reals_of_known_shape(value_type: object) -> Type:
    return of_known_shape(
        tensors_of(value_type, is_real, "integer or floating-point", "value_type")
    )


def only_dtype(kind: Type) -> tensors.DType:
    dtypes = {leaf.dtype for leaf in nests.leaf_types(kind)}
    if len(dtypes) != 1:
        raise Where("value_type").mismatch("one or more tensors, all of one dtype", kind)
    return dtypes.pop()


def size(kind: Type) -> int:
    """The number of elements in a type of known shapes."""
    return sum(math.prod(leaf.shape) for leaf in nests.leaf_types(kind))


def with_leaves(kind: Type, leaves: Iterable[Type]) -> Type:
    """A type with the structure and the containers of `kind`, and other leaves."""
    remaining = iter(leaves)
    if not isinstance(kind, StructType):
        return next(remaining)
    children = [with_leaves(child, remaining) for child in kind]
    return core.struct_type(nests.names_of(kind), children, nests.form_of(kind))


def floats(value_type: object) -> Type:
    return tensors_of(value_type, tensors.is_floating, "floating-point", "value_type")


def is_real(dtype: tensors.DType) -> bool:
    return tensors.is_integer(dtype) or tensors.is_floating(dtype)


def weight(weight_type: object) -> TensorType:
    kind = to_type(weight_type)
    if not isinstance(kind, TensorType) or not is_real(kind.dtype):
        raise Where("weight_type").mismatch("an unplaced integer or floating-point tensor", kind)
    return kind


def estimator(process: EstimationProcess, argument: str) -> None:
    """Checks that `process` learns one number at the server from a float32 at each client."""
    step, report = process.next.type_signature, process.report.type_signature
    if not (
        isinstance(step.parameter, StructType)
        and len(step.parameter) == 2
        and step.parameter[1].is_assignable_from(at_clients(FLOAT32))
        and process.state_type.is_assignable_from(step.result)
    ):
        expected = "a process whose next takes a state and {float32}@CLIENTS, and gives a state"
        raise Where(argument).mismatch(expected, step)
    if not at_server(FLOAT32).is_assignable_from(report.result):
        raise Where(argument).mismatch("a process that reports float32@SERVER", report)


def is_small(*kinds: TensorType) -> bool:
    """Whether such tensors, as float64, are worth taking for many clients at once.

    That needs code without branches, which matters more there than a pass saved.
    """
    sizes = [tensors.num_elements_in_shape(kind.shape) for kind in kinds]
    return None not in sizes and sum(filter(None, sizes)) * 8 <= _SMALL_BYTES
