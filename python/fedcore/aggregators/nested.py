"""The tensors inside a client's value."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.types import StructType, Type, nests, tensors
from fedcore.types.nests import Where


def flatten(value: Nest, kind: Type) -> list[Tensor]:
    """The tensors of `value`. It knows every container that types do."""
    return [tensor for tensor, _, _ in nests.flatten(value, kind, Where("value"))]


def pack(kind: Type, flat: Iterable[object]) -> Nest:
    return nests.pack(kind, iter(flat))


def map_tensors(fn: Callable[[Tensor], Tensor], value: Nest, kind: Type) -> Nest:
    return pack(kind, map(fn, flatten(value, kind)))


def sorted_order(kind: Type) -> list[int]:
    """The positions of the tensors in TFF's order, which takes a mapping's fields sorted by key."""

    def paths(kind: Type) -> list[tuple[str | int, ...]]:
        if not isinstance(kind, StructType):
            return [()]
        is_mapping = issubclass(kind.python_container or object, Mapping)
        fields = nests.keyed(kind) if is_mapping else enumerate(kind)
        return [(key, *rest) for key, child in fields for rest in paths(child)]

    found = paths(kind)
    return sorted(range(len(found)), key=found.__getitem__)


def widened(tensor: Tensor) -> Tensor:
    """A floating-point tensor, in at least 32 bits."""
    return tensor if xp.dtype(tensor).itemsize >= 4 else xp.astype(tensor, np.float32)


def greatest(tensor: Tensor) -> Tensor:
    """The greatest element, or NaN. Of none, it is the least that there could be."""
    return _ends(xp.dtype(tensor))[0] if 0 in xp.shape(tensor) else xp.max(tensor)


def least(tensor: Tensor) -> Tensor:
    return _ends(xp.dtype(tensor))[1] if 0 in xp.shape(tensor) else xp.min(tensor)


def _ends(dtype: tensors.DType) -> list[Tensor]:
    is_float = tensors.is_floating(dtype)
    ends = (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [xp.asarray(end, dtype) for end in ends]
