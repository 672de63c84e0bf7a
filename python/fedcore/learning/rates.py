"""The clients' learning rate as a function of the round."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fedcore import checks
from fedcore.arrays import Tensor, xp
from fedcore.learning.frameworks import Framework
from fedcore.learning.optimizers.base import Scalar
from fedcore.runtime.formulas import formula
from fedcore.tracing.computation import Computation
from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.values import Value
from fedcore.types import TensorType, tensors

# A user's code on the round's number, which starts at 0. It is a tensor only in TensorFlow.
# A user may annotate the round's number as an int, or as any library's tensor.
RateFn: TypeAlias = Callable[[Any], Scalar]


def by_round(framework: Framework, schedule: RateFn, argument: str) -> Computation:
    """A user's schedule as a computation from a round's number to a floating-point scalar."""
    checks.function(schedule, argument)
    # Python code may give another sort of number in a later round.
    first_dtype: list[Any] = []

    def learning_rate(round_number: Tensor) -> Tensor:
        rate = framework.user_schedule(schedule)(round_number)
        if not xp.is_tensor(rate):
            raise checks.mismatch(f"{argument}, result", "a number", checks.brief(rate))
        # A shape of (None,) stands for an unknown rank too.
        if xp.shape(rate) not in ((), (None,)) or not tensors.is_numeric(xp.dtype(rate)):
            found = TensorType(xp.dtype(rate), xp.shape(rate))
            raise checks.mismatch(f"{argument}, result", "a number", found)
        if not first_dtype:
            first_dtype.append(dtype_for(rate))
        return xp.astype(rate, first_dtype[0])

    return framework.server_computation(learning_rate, np.int32)


def dtype_for(rate: Scalar) -> DTypeLike:
    dtype = xp.dtype(xp.asarray(rate))
    return dtype if tensors.is_floating(dtype) else np.float32


def next_round_number(round_number: Value) -> Value:
    return federated_map(formula(lambda number: number + 1, np.int32), round_number)
