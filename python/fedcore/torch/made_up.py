"""Values of a type, for running a user's code before there is any data."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fedcore.types import TensorType, tensors
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

_Result = TypeVar("_Result")
Maker = Callable[[TensorType], Array]


def check_numeric(kind: object, where: Where) -> None:
    if not isinstance(kind, TensorType) or kind.dtype == tensors.STRING:
        advice = "PyTorch has no strings, so turn them into numbers first."
        is_text = isinstance(kind, TensorType)
        raise where.mismatch("numeric or boolean tensors", kind, advice if is_text else "")


def maker(size: int, fill: int | None = None) -> Maker:
    """Unknown sizes are `size`. Without a `fill`, values are from 0 to 1, the same in each run."""
    generator = np.random.default_rng(size)

    def make(kind: TensorType) -> Array:
        shape = [size if x is None else x for x in ([None] if kind.shape is None else kind.shape)]
        values = generator.random(shape, np.float32) if fill is None else np.full(shape, fill)
        return np.array(values if tensors.is_floating(kind.dtype) else values.round(), kind.dtype)

    return make


def first_that_works(run: Callable[[Maker], _Result], *makers: Maker) -> _Result:
    """`run` with the first of `makers` for which it raises nothing, or else with the last."""
    for make in makers[:-1]:
        try:
            return run(make)
        except Exception:
            continue
    return run(makers[-1])
