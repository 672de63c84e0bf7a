"""Reductions that a compiled pass carries on the device, so that clients' values never leave it."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from fedcore.runtime.plan.steps import Reduce
from fedcore.runtime.reducers.elementwise import Elementwise, Sum
from fedcore.runtime.reducers.secure_sum import SecureSum
from fedcore.runtime.values.columns import host_array


class OutOfRangeError(Exception):
    """Some client's input to a secure sum is not allowed. The kernel can say whose."""


class Total(Protocol):
    def start(self) -> Any:
        """A pytree of arrays."""

    def add(self, carried: Any, members: Sequence[Any], is_wanted: Any) -> Any:
        """Inside a trace: after the wanted ones of some clients, which are on the first axis."""

    def digest(self, carried: Any, parameters: Sequence[Any]) -> Any:
        """What the reducer's own `digest` would give for all the clients that were added."""


def carried_total(reduction: Reduce) -> Total | None:
    reducer = reduction.reducer
    if isinstance(reducer, Elementwise):
        return _ElementwiseTotal(reducer)
    kinds = [slot.type for slot in reduction.members]
    # Up to 2**31 such values add up exactly in 64 bits.
    is_narrow = all(kind.dtype.itemsize <= 4 for kind in kinds if hasattr(kind, "dtype"))
    if isinstance(reducer, SecureSum) and is_narrow:
        return _SecureTotal(reducer, kinds)
    return None


def _only(is_wanted: Any, values: Any, otherwise: Any) -> Any:
    wanted = is_wanted.reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(wanted, values, jnp.asarray(otherwise, values.dtype))


class _ElementwiseTotal:
    def __init__(self, reducer: Elementwise) -> None:
        self._reducer = reducer

    def start(self) -> Any:
        # A total goes on from chunk to chunk, so floats of any size need double precision.
        is_float_sum = isinstance(self._reducer, Sum)
        return [self._reducer.start(())] if is_float_sum else self._reducer.first_carried()

    def add(self, carried: Any, members: Sequence[Any], is_wanted: Any) -> Any:
        values = _only(is_wanted, members[0], self._reducer.neutral())
        return [self._combined(old, values.astype(old.dtype)) for old in carried]

    def _combined(self, old: Any, values: Any) -> Any:
        name = self._reducer.ufunc.__name__
        if name == "add":
            return old + values.sum(0, dtype=old.dtype)
        return getattr(jnp, name)(old, values.min(0) if name == "minimum" else values.max(0))

    def digest(self, carried: Any, parameters: Sequence[Any]) -> Any:
        return self._reducer.digest_carried(list(map(host_array, carried)))


class _SecureTotal:
    """For each tensor: its exact sum, and its largest value when read as unsigned."""

    def __init__(self, reducer: SecureSum, kinds: Sequence[Any]) -> None:
        self._reducer = reducer
        self._kinds = kinds

    def start(self) -> Any:
        return [
            (np.zeros(k.shape, np.int64), np.zeros(k.shape, f"u{k.dtype.itemsize}"))
            for k in self._kinds
        ]

    def add(self, carried: Any, members: Sequence[Any], is_wanted: Any) -> Any:
        wanted = (_only(is_wanted, values, 0) for values in members)
        return [
            (
                total + x.sum(0, dtype=total.dtype),
                jnp.maximum(largest, x.astype(largest.dtype).max(0)),
            )
            for (total, largest), x in zip(carried, wanted, strict=True)
        ]

    def digest(self, carried: Any, parameters: Sequence[Any]) -> Any:
        totals: list[Any] = []
        for (total, largest), kind, given in zip(carried, self._kinds, parameters, strict=True):
            exact, bound, limit = (
                host_array(total),
                int(host_array(given)),
                np.iinfo(kind.dtype).max,
            )
            if self._reducer.is_modular:
                totals.append(np.asarray(exact % bound, kind.dtype))
            elif int(host_array(largest).max(initial=0)) > min(bound, limit):
                raise OutOfRangeError
            else:
                totals.append(None if (exact > limit).any() else exact.astype(kind.dtype))
        return totals
