"""A sum for each key: of floats in double precision, and of integers exactly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcore import _core, checks
from fedcore.ir.secure import overflow_message
from fedcore.runtime.language import Buffer
from fedcore.runtime.reducers.base import Reducer
from fedcore.runtime.values.columns import Column
from fedcore.types import TensorType, tensors
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape
from fedcore.types.nests import Where

_NAME = "federated_sum_by_key"
_CLIENTS_FOR_A_KEY = 16


class SumByKey(Reducer[Array]):
    """Its members are the values and the keys.

    A chunk gets a table of its own, on its worker's thread, only if that is small beside it.
    """

    name = "sum by key"
    wants_split = True

    def __init__(self, result: TensorType, field: str) -> None:
        self._dtype, self._shape, self._field = result.dtype, known_shape(result), field
        self._is_integer = tensors.is_integer(result.dtype)
        # The low and the high halves of 64-bit integers are added in two tables.
        self._tables = 1 + (self._is_integer and result.dtype.itemsize == 8)
        self._width = math.prod(self._shape[1:]) * (1 + (result.dtype.kind == "c"))

    def start(self, parameters: Sequence[Buffer]) -> Array:
        return np.zeros(
            (self._tables, self._shape[0] * self._width),
            np.int64 if self._is_integer else np.float64,
        )

    def digest(self, parameters: Sequence[Buffer], members: Sequence[Column], first: int) -> Any:
        values, keys = (np.require(x.stacked(), requirements=["C", "A"]).ravel() for x in members)
        rows = keys, self._parts(values)
        is_small = self._shape[0] * _CLIENTS_FOR_A_KEY <= len(keys)
        return self._add(self.start(parameters), *rows, first) if is_small else rows

    def _parts(self, values: Array) -> list[Array]:
        """What goes into each table, in a dtype that the kernel takes."""
        if self._dtype.kind == "c":
            values = values.view(values.real.dtype)
        elif self._tables == 2:
            is_small = values.min(initial=0) > -(2**32) and values.max(initial=0) < 2**32
            halves = [values] if is_small else [values & 0xFFFF_FFFF, values >> 32]
            return [half.view(np.int64) for half in halves]
        elif values.dtype not in (np.float32, np.float64, np.int32):
            values = values.astype(np.int64 if self._is_integer else np.float32)
        return [values]

    def absorb(
        self,
        parameters: Sequence[Buffer],
        state: Array,
        digest: Array | tuple[Array, list[Array]],
        clients: range,
        plain: bool,
    ) -> Array:
        if isinstance(digest, tuple):
            return self._add(state, *digest, clients.start)
        return self.merge(parameters, state, digest)

    def _add(self, state: Array, keys: Array, parts: list[Array], first: int) -> Array:
        places = keys if keys.dtype == np.int32 else keys.astype(np.int64, copy=False)
        for values, table in zip(parts, state, strict=False):
            if (bad := _core.add_by_key(places, values, self._width, table)) is not None:
                where = Where(f"{_NAME}, argument keys").at_client(first + bad)
                raise checks.invalid(where, f"a key from 0 to {self._shape[0] - 1:,}", keys[bad])
        return state

    def merge(self, parameters: Sequence[Buffer], earlier: Array, later: Array) -> Array:
        with np.errstate(all="ignore"):
            return earlier + later

    def finish(self, state: Array) -> list[Buffer]:
        if self._dtype.kind == "c":
            state = state.view(np.complex128)
        elif self._is_integer:
            state = self._exact(state)
        with np.errstate(all="ignore"):
            return [state.astype(self._dtype, copy=False).reshape(self._shape)]

    def _exact(self, state: Array) -> Array:
        limits, checked, shift = np.iinfo(self._dtype), state[0], 32 * (self._tables - 1)
        if shift:
            checked = state[1] + (state[0] >> shift)
            state = (checked << shift) | (state[0] & 0xFFFF_FFFF)
        is_out = (checked < limits.min >> shift) | (checked > limits.max >> shift)
        for place in np.flatnonzero(is_out)[:1]:
            what = f"{self._field} for the key {place // self._width}"
            raise OverflowError(overflow_message(_NAME, what, self._dtype))
        return state
