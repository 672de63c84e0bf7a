"""Large arrays that never change, such as a model's frozen weights, and so are held once.

Nothing can write to one. So a call hands it on uncopied, and what is worked out from it is kept.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from fedcore.types.arrays import Array

_Note = TypeVar("_Note")

# Smaller arrays are copied as quickly as they are looked up.
_MIN_BYTES = 4096
_ALIGNMENT = 64


class _Memory(np.ndarray[Any, Any]):
    """The base of one frozen array. NumPy makes that array, and not this, the base of its views."""

    notes: dict[Hashable, Any]


def is_frozen(value: object) -> bool:
    return type(value) is np.ndarray and type(value.base) is _Memory


def freeze(array: Array) -> Array:
    """A frozen copy, unless the array is frozen, small or text."""
    if is_frozen(array) or array.nbytes < _MIN_BYTES or array.dtype.hasobject:
        return array
    whole: Any = array.base
    if is_frozen(whole) and whole.__array_interface__ == array.__array_interface__:
        return whole
    memory = _Memory(array.nbytes + _ALIGNMENT, np.uint8)
    frozen: Array = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    frozen[...] = array
    memory.notes, memory.flags.writeable, frozen.flags.writeable = {}, False, False
    return frozen


def once(array: Array, key: Hashable, work_out: Callable[[], _Note]) -> _Note:
    """`work_out()`, which a frozen array keeps. It must not refer to the array."""
    if not isinstance(memory := array.base, _Memory):
        return work_out()
    if key not in memory.notes:
        memory.notes[key] = work_out()
    return memory.notes[key]
