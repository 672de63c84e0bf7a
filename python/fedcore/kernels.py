"""The arithmetic of the secure sums, on plain NumPy arrays and without TensorFlow.

These are ordinary sums with the secure sums' checks. They give no privacy.

`values` is one integer array whose first axis is the clients, or a list or tuple with one array
for each client, all of one dtype and shape. It is read in place, whatever its strides, with the
GIL released, so no other thread may write to it during the call. The result is a new array with
the clients' shape and the input's dtype, in native byte order.
"""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcore import _core, checks
from fedcore._lazy import explain_missing_names

__all__ = ["InputRangeError", "bitwidth_sum", "bounded_sum", "modular_sum"]
explain_missing_names(__name__)

MAX_BITWIDTH = 62


class InputRangeError(ValueError):
    """A client's value lies outside `[0, bound]`.

    Attributes:
        client: The position of the first client that has such a value.
        index: The index of its first such value, in C order; `()` for a scalar.
        value: That value.
        bound: The largest value allowed.
    """

    def __init__(self, client: int, index: tuple[int, ...], value: int, bound: int) -> None:
        super().__init__(client, index, value, bound)
        self.client = client
        self.index = index
        self.value = value
        self.bound = bound

    def __str__(self) -> str:
        place = f" at index {list(self.index)}" if self.index else ""
        return (
            f"values, client {self.client}: expected values in [0, {self.bound}], "
            f"found {self.value}{place}."
        )


def bounded_sum(values: ArrayLike | Sequence[ArrayLike], max_input: SupportsIndex) -> NDArray[Any]:
    """Sums over the clients, each of whose values must be in `[0, max_input]`.

    Raises:
        InputRangeError: For the first value out of range, even if a total also overflows.
        OverflowError: If a total does not fit the dtype.
        ValueError: If `max_input` is negative.
    """
    bound = checks.integer(max_input, "max_input")
    if bound < 0:
        raise ValueError(f"max_input: expected at least 0, found {bound}.")
    try:
        return _core.bounded_sum(values, min(bound, 2**64 - 1), _as_array)
    except _core.OutOfRange as offender:
        client, index, value = offender.args
        raise InputRangeError(client, index, value, bound) from None


def bitwidth_sum(values: ArrayLike | Sequence[ArrayLike], bitwidth: SupportsIndex) -> NDArray[Any]:
    """Returns `bounded_sum(values, 2**bitwidth - 1)`, for a `bitwidth` from 0 to 62."""
    bits = checks.integer(bitwidth, "bitwidth")
    if not 0 <= bits <= MAX_BITWIDTH:
        raise ValueError(f"bitwidth: expected an integer from 0 to {MAX_BITWIDTH}, found {bits}.")
    return bounded_sum(values, 2**bits - 1)


def modular_sum(values: ArrayLike | Sequence[ArrayLike], modulus: SupportsIndex) -> NDArray[Any]:
    """Returns the exact sum over the clients, reduced into `[0, modulus)`.

    The values may be negative or larger than `modulus`.

    Raises:
        ValueError: If `modulus` is below 1, or more than one above the dtype's maximum.
    """
    return _core.modular_sum(values, checks.integer(modulus, "modulus"), _as_array)


def checked_sum(values: ArrayLike | Sequence[ArrayLike]) -> NDArray[Any]:
    """The sum of any values, for the runtime. Raises an OverflowError if it does not fit."""
    return _core.checked_sum(values, _as_array)


def _as_array(value: object, client: int | None) -> NDArray[Any]:
    """Converts what is not a plain `ndarray`: a memory map, a scalar, a tensor, a list."""
    name = "`values`" if client is None else f"client {client} of `values`"
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name}: expected a plain array, found a masked array, whose mask a sum would "
            "ignore. Use `.filled(0)` to leave the masked values out."
        )
    array = np.asarray(value)
    if array.dtype.kind not in "iu":
        raise TypeError(
            f"{name}: expected an integer dtype, found {type(value).__name__} "
            f"with dtype {array.dtype}."
        )
    return array
