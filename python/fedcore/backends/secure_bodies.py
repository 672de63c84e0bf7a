"""A secure sum as the functions of a `federated_aggregate` in NumPy, from leaves to leaves.

All arithmetic is in uint64, which holds every valid input, bound and total.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcore.ir import secure
from fedcore.runtime.eager import NUMPY
from fedcore.runtime.language import Body, Buffer, Function
from fedcore.runtime.values.columns import host_array
from fedcore.types import Type
from fedcore.types.arrays import Array


@dataclasses.dataclass(eq=False)
class SecureFunction(Function):
    """One of the bodies. It runs only at the server, or for one client at a time."""

    name: str
    body: Body
    parameters: tuple[Type, ...]
    language = NUMPY
    is_pure = True

    def run(self, arguments: Sequence[Buffer], client: int | None = None) -> list[Buffer]:
        try:
            with np.errstate(over="ignore"):
                return list(map(np.asarray, self.body(*map(host_array, arguments))))
        except ValueError as error:
            raise ValueError(f"client {client}, {error}") from None


class SecureBodies:
    """The state is each tensor's bound, then its total, then whether that has overflowed."""

    def __init__(self, kernel: secure.Kernel, kinds: Sequence[Any]) -> None:
        self._kernel = kernel
        self._kinds = kinds

    def _groups(self, leaves: Sequence[Array], count: int) -> list[Sequence[Array]]:
        size = len(self._kinds)
        return [leaves[group * size : (group + 1) * size] for group in range(count)]

    def accumulate(self, *leaves: Array) -> list[Array]:
        bounds, totals, overflowed, values = self._groups(leaves, 4)
        if self._kernel.is_modular:
            return self._add(bounds, totals, list(map(_residue, values, bounds)), overflowed)
        for leaf, (value, bound) in enumerate(zip(values, bounds, strict=True)):
            is_bad = (value < 0) | (value.astype(np.uint64) > bound)
            if is_bad.any():
                index = np.unravel_index(is_bad.argmax(), value.shape)
                place = f"[{', '.join(map(str, index))}]" if index else ""
                found = str(value[index])
                raise ValueError(self._kernel.out_of_range(leaf, place, found, str(bound)))
        return self._add(bounds, totals, [x.astype(np.uint64) for x in values], overflowed)

    def merge(self, *leaves: Array) -> list[Array]:
        bounds, totals, overflowed, _, others, others_overflowed = self._groups(leaves, 6)
        flags = list(map(np.logical_or, overflowed, others_overflowed))
        return self._add(bounds, totals, others, flags)

    def _add(self, bounds: Any, totals: Any, addends: Any, overflowed: Any) -> list[Array]:
        sums, flags = [], []
        for kind, bound, total, addend, flag in zip(
            self._kinds, bounds, totals, addends, overflowed, strict=True
        ):
            if self._kernel.is_modular:
                room = bound - addend
                sums.append(np.where(total >= room, total - room, total + addend))
                flags.append(flag)
            else:
                room = np.uint64(np.iinfo(kind.dtype).max) - addend
                sums.append(total + addend)
                flags.append(flag | np.any(total > room))
        return [*bounds, *sums, *flags]

    def report(self, *leaves: Array) -> list[Array]:
        _, totals, overflowed = self._groups(leaves, 3)
        for leaf, kind in enumerate(self._kinds):
            if overflowed[leaf]:
                raise OverflowError(self._kernel.overflow(leaf, kind.dtype))
        return [x.astype(kind.dtype) for x, kind in zip(totals, self._kinds, strict=True)]


def _residue(value: Array, modulus: Array) -> Array:
    # For a negative x, ~x = -x - 1 is a natural number even where -x would overflow.
    is_negative = value < 0
    natural = np.where(is_negative, ~value, value).astype(np.uint64) % modulus
    return np.where(is_negative, modulus - np.uint64(1) - natural, natural).astype(np.uint64)
