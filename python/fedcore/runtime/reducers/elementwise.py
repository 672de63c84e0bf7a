"""Sums of floats, minima and maxima."""

import abc
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcore.runtime.language import Buffer
from fedcore.runtime.reducers.base import Reducer
from fedcore.runtime.values.columns import Column
from fedcore.types import TensorType, tensors
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape


class Elementwise(Reducer[Array]):
    """A reduction of one tensor that a loop over clients can also carry as it goes."""

    # A language carries the reduction with its own function of this name.
    ufunc: np.ufunc
    ignores_order = True

    def __init__(self, kind: TensorType) -> None:
        self.result_type = kind
        self._state_dtype = kind.dtype
        # A loop casts each client's value to each of these, and reduces them side by side.
        self.carried_types: Sequence[TensorType] = [kind]

    @abc.abstractmethod
    def neutral(self) -> Any:
        """The scalar that changes no result."""

    def start(self, parameters: Sequence[Buffer]) -> Array:
        return np.full(self.result_type.shape, self.neutral(), self._state_dtype)

    def digest(self, parameters: Sequence[Buffer], members: Sequence[Column], first: int) -> Array:
        stacked = members[0].stacked()
        if len(stacked) == 1:
            return stacked[0]
        with np.errstate(all="ignore"):
            return self.ufunc.reduce(stacked, axis=0, dtype=self._state_dtype)

    def first_carried(self) -> list[Array]:
        return [np.full(kind.shape, self.neutral(), kind.dtype) for kind in self.carried_types]

    def digest_carried(self, carried: Sequence[Array]) -> Array:
        """The digest of the clients that a loop has carried these over."""
        return carried[0]

    def merge(self, parameters: Sequence[Buffer], earlier: Array, later: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.ufunc(earlier, later, out=earlier)

    def finish(self, state: Array) -> list[Buffer]:
        with np.errstate(all="ignore"):
            return [state.astype(self.result_type.dtype, copy=False)]


class Sum(Elementwise):
    """Floats are summed in double precision, so that a million clients lose no accuracy."""

    name = "sum"
    ufunc = np.add
    # Within a chunk, larger tensors are summed in single precision, which is twice as fast.
    _MAX_WIDE_ELEMENTS = 1024

    def __init__(self, kind: TensorType, keep_wide: bool = False) -> None:
        super().__init__(kind)
        self._state_dtype = np.dtype(np.complex128 if kind.dtype.kind == "c" else np.float64)
        wide = TensorType(self._state_dtype, kind.shape)
        if keep_wide:
            self.result_type = wide
        if math.prod(known_shape(kind)) <= self._MAX_WIDE_ELEMENTS:
            self.carried_types = [wide]
        elif kind.dtype.itemsize < 4:
            self.carried_types = [TensorType(np.float32, kind.shape)]

    def neutral(self) -> int:
        return 0

    def start(self, parameters: Sequence[Buffer]) -> Array:
        # Unlike `np.full`, this makes no pass over a large array.
        return np.zeros(self.result_type.shape, self._state_dtype)


class _Extreme(Elementwise):
    """As in TFF, no clients give the dtype's finite limit; any others give one of their values."""

    _limit: str

    def _finite_limit(self) -> Any:
        dtype = self.result_type.dtype
        # Whoever has a bfloat16 has imported the library that defines it.
        library = sys.modules["ml_dtypes"] if dtype.name == "bfloat16" else np
        limits = library.iinfo if tensors.is_integer(dtype) else library.finfo
        return getattr(limits(dtype), self._limit)

    def neutral(self) -> Any:
        limit = self._finite_limit()
        return limit if tensors.is_integer(self._state_dtype) else np.copysign(np.inf, float(limit))

    def start(self, parameters: Sequence[Buffer]) -> Any:
        return None

    def merge(self, parameters: Sequence[Buffer], earlier: Array, later: Array) -> Any:
        if earlier is None or later is None:
            found = later if earlier is None else earlier
            return None if found is None else np.array(found)
        return super().merge(parameters, earlier, later)

    def finish(self, state: Array) -> list[Buffer]:
        if state is None:
            state = np.full(self.result_type.shape, self._finite_limit(), self._state_dtype)
        return super().finish(state)


class Min(_Extreme):
    name = "min"
    ufunc = np.minimum
    _limit = "max"


class Max(_Extreme):
    name = "max"
    ufunc = np.maximum
    _limit = "min"
