"""Checks of the arguments that users give to factories."""

import math
import numbers
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from fedcore.templates import EstimationProcess
from fedcore.tracing.operands import at_clients, at_server
from fedcore.types import StructType, TensorType, nests, tensors, to_type
from fedcore.types.nests import Where

FLOAT32 = TensorType(np.float32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)


def instance(value: Any, kind: Any, argument: str, advice: str = "") -> None:
    """`kind` is a class, or a union of classes."""
    if not isinstance(value, kind):
        expected = " or ".join(item.__name__ for item in get_args(kind) or [kind])
        raise Where(argument).mismatch(f"an instance of {expected}", repr(value), advice)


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


def number(value: Any, argument: str, accepts: Callable[[float], bool], expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise Where(argument).mismatch(expected, repr(value))
    if not accepts(float(value)):
        raise ValueError(f"{argument}: expected {expected}, found {value}.")
    return float(value)


def positive(value: Any, argument: str) -> float:
    expected = "a positive number that float32 can hold"
    return number(value, argument, lambda x: _FLOAT32_TINY <= x <= _FLOAT32_MAX, expected)


def nonnegative(value: Any, argument: str) -> float:
    expected = "a number, 0 or more, that float32 can hold"
    return number(value, argument, lambda x: 0 <= x <= _FLOAT32_MAX, expected)


def probability(value: Any, argument: str) -> float:
    return number(value, argument, lambda x: 0 <= x <= 1, "a number from 0 to 1")


def norm_limit(value: Any, argument: str) -> float:
    """A limit on a norm. Infinity is no limit."""
    expected = "a number, 0 or more, or an EstimationProcess"
    limit = number(value, argument, lambda x: x >= 0, expected)
    return limit if limit <= _FLOAT32_MAX else math.inf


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
