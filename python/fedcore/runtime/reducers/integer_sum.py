"""Sums of integers, which are exact. Only the whole total has to fit the dtype."""

from collections.abc import Sequence

import numpy as np

from fedcore import kernels
from fedcore.ir.secure import overflow_message
from fedcore.runtime.language import Buffer
from fedcore.runtime.reducers.elementwise import Elementwise
from fedcore.runtime.values.columns import Column, TensorColumn
from fedcore.runtime.warning import warn_at_caller
from fedcore.types import TensorType
from fedcore.types.arrays import Array

MAX_CARRIED_CLIENTS = 1 << 24
"""Up to so many, the rounding of a float64 sum stays far below one wrap of a 64-bit integer."""


def carried_types(kind: TensorType) -> list[TensorType]:
    """Sums that together give the exact one. Past 64 bits, a rough sum counts the wraps."""
    dtypes = [np.int64] if kind.dtype.itemsize < 8 else [kind.dtype, np.float64]
    return [TensorType(dtype, kind.shape) for dtype in dtypes]


class IntegerSum(Elementwise):
    """A partial sum that does not fit is held in int64, or else as Python's integers."""

    name = "sum"
    ufunc = np.add

    def __init__(self, kind: TensorType, field: str) -> None:
        super().__init__(kind)
        self.carried_types = carried_types(kind)
        self._field = field

    def neutral(self) -> int:
        return 0

    def digest(self, parameters: Sequence[Buffer], members: Sequence[Column], first: int) -> Array:
        assert isinstance(members[0], TensorColumn)
        return _exact_sum(members[0].items)

    def digest_carried(self, carried: Sequence[Array]) -> Array:
        if len(carried) == 1:
            return carried[0]
        wrapped, rough = carried
        wraps = np.rint((rough - wrapped) / 2.0**64).astype(np.int64)
        return _joined(wraps, 64, wrapped) if wraps.any() else wrapped

    def merge(self, parameters: Sequence[Buffer], earlier: Array, later: Array) -> Array:
        dtype = np.promote_types(earlier.dtype, later.dtype)
        both = [part.astype(dtype, copy=False) for part in (earlier, later)]
        return np.asarray(both[0] + both[1], dtype) if dtype.hasobject else _exact_sum(both)

    def finish(self, state: Array) -> list[Buffer]:
        dtype = self.result_type.dtype
        limits = np.iinfo(dtype)
        if state.dtype != dtype:
            for total in (int(state.max(initial=0)), int(state.min(initial=0))):
                if not limits.min <= total <= limits.max:
                    what = f"{self._field}, {total:,},"
                    raise OverflowError(overflow_message("federated_sum", what, dtype))
        return super().finish(state)


class Tally(IntegerSum):
    """Warns of the number of clients that raised a flag, with `message.format(count)`."""

    name = "count for a warning"

    def __init__(self, kind: TensorType, message: str) -> None:
        super().__init__(kind, "flags")
        self._message = message

    def finish(self, state: Array) -> list[Buffer]:
        if state:
            warn_at_caller(self._message.format(int(state)))
        return super().finish(state)


def _exact_sum(clients: Array | list[Array]) -> Array:
    try:
        return kernels.checked_sum(clients)
    except OverflowError:
        stacked = np.asarray(clients)
    if not stacked.strides[0]:
        # All clients share one value, which may stand for more than memory holds.
        return np.asarray(stacked[0, ...].astype(object) * len(stacked), object)
    if stacked.itemsize < 8:
        return np.asarray(stacked.sum(0, dtype=np.int64))
    upper, lower = np.divmod(stacked, stacked.dtype.type(2**32))
    return _joined(upper.sum(0), 32, lower.sum(0))


def _joined(upper: Array, shift: int, lower: Array) -> Array:
    return np.asarray((upper.astype(object) << shift) + lower.astype(object), object)
