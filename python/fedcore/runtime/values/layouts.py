"""Many tensors, or a dataset's elements, as a few arrays that a graph can index.

Tensors of one type are packed by how much of their shape the type fixes:

    all of it            [stacked]
    all but the length   [rows, starts, stops]    item i is rows[starts[i]:stops[i]]
    less                 the same for the flattened items, and again for their shapes
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcore import _core, structure
from fedcore.types import SequenceType, StructType, TensorType, Type, contains, nests, tensors
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

_ALIGNMENT = 64
_MIN_ALIGNED_BYTES = 16 << 10


def is_fixed(kind: TensorType) -> bool:
    return tensors.is_shape_fully_defined(kind.shape)


def fixed_size(kind: TensorType) -> int:
    """The bytes of a tensor of fixed shape, counting a string as a reference."""
    count = tensors.num_elements_in_shape(kind.shape) or 0
    return count * tensors.storage_dtype(kind.dtype).itemsize


def is_rows(kind: TensorType) -> bool:
    return bool(kind.shape) and not is_fixed(kind) and None not in (kind.shape or ())[1:]


def pack(items: Sequence[Array] | Array, kind: TensorType) -> list[Array]:
    dtype = tensors.storage_dtype(kind.dtype)
    shape: Any = kind.shape
    if is_fixed(kind):
        if dtype == object and not isinstance(items, np.ndarray):  # noqa: E721
            return [np.stack(items) if items else np.empty((0, *shape), dtype)]
        return [np.asarray(items, dtype).reshape(len(items), *shape)]
    if is_rows(kind):
        return _concatenate(list(items), np.empty((0, *shape[1:]), dtype))
    flat = _concatenate([item.ravel() for item in items], np.empty(0, dtype))
    shapes = [np.array(item.shape, np.int64) for item in items]
    return [*flat, *_concatenate(shapes, np.empty(0, np.int64))]


def _concatenate(items: list[Array], empty: Array) -> list[Array]:
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    stops = np.cumsum(lengths)
    return row_parts(np.concatenate([empty, *items]), stops - lengths, stops)


def row_parts(rows: Array, starts: Array, stops: Array) -> list[Array]:
    return [rows, starts[:, None], stops[:, None]]


def can_pack(kind: SequenceType) -> bool:
    return bool(component_types(kind)) and not contains(kind, is_composite)


@dataclasses.dataclass(frozen=True)
class PackedSequences:
    """Several clients' sequences: client i has the elements `starts[i]` to `stops[i]`."""

    # The packed tensors of all elements, for one component after another in a dataset's order.
    parts: Sequence[Array]
    starts: Array
    stops: Array


def pack_sequences(
    clients: Sequence[Sequence[Sequence[Array]]], kind: SequenceType
) -> PackedSequences:
    """Packs sequences whose elements are lists of arrays in a dataset's order."""
    parts = []
    for index, component in enumerate(component_types(kind)):
        parts += pack([element[index] for client in clients for element in client], component)
    lengths = np.fromiter(map(len, clients), np.int64, len(clients))
    stops = np.cumsum(lengths)
    return PackedSequences(parts, stops - lengths, stops)


@functools.lru_cache(maxsize=1024)
def component_order(kind: SequenceType) -> tuple[int, ...]:
    """For each tensor of an element in a dataset's order, its place among the type's leaves.

    The two orders differ because tf.data sorts the keys of mappings.
    """

    def numbered(inner: Any, counter: Any) -> Any:
        if isinstance(inner, TensorType):
            return next(counter)
        children = [numbered(child, counter) for child in inner]
        if is_composite(inner):
            return children
        return nests.result_builder(inner)(children)

    count = len(nests.leaf_types(kind.element))
    return tuple(structure.flatten(numbered(kind.element, iter(range(count)))))


def is_composite(kind: Type) -> bool:
    return (container := getattr(kind, "python_container", None)) is not None and any(
        container is tensors.tensorflow_class(name) for name in ("RaggedTensor", "SparseTensor")
    )


def component_types(kind: SequenceType) -> list[TensorType]:
    """The tensors of an element, in a dataset's order."""
    leaves = nests.leaf_types(kind.element)
    return [leaves[index] for index in component_order(kind)]


def same_layout(a: SequenceType, b: SequenceType) -> bool:
    """Whether a dataset of one type can be read as a dataset of the other, leaf for leaf."""
    return component_order(a) == component_order(b)


def leaf_order(given: SequenceType, kind: SequenceType, where: Where) -> list[int]:
    """For each leaf of an element of `kind`, the position of the leaf of `given` that fills it."""
    leaves = nests.leaf_types(given.element)
    positions = nests.skeleton(given.element, iter(range(len(leaves))))
    if isinstance(kind.element, StructType) != isinstance(given.element, StructType):
        raise where.mismatch(kind, given)
    order = []
    for position, leaf, place in nests.flatten(positions, kind.element, where):
        if not isinstance(position, int):
            raise where.mismatch(kind, given)
        if not leaf.is_assignable_from(leaves[position]):
            raise place.mismatch(leaf, leaves[position], f"The dataset is a {given}.")
        order.append(position)
    return order


def component_sources(
    given: SequenceType, kind: SequenceType, where: Where
) -> tuple[int, ...] | None:
    """As `leaf_order`, with the tensors of both in a dataset's order; None if no tensor moves."""
    order, own = leaf_order(given, kind, where), component_order(given)
    wanted = tuple(order[index] for index in component_order(kind))
    return None if wanted == own else tuple(map(own.index, wanted))


def aligned(make: Callable[..., Array], shape: tuple[int, ...], dtype: tensors.DType) -> Array:
    """`np.empty` or `np.zeros`, where TensorFlow and JAX can read it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_ALIGNED_BYTES:
        return make(shape, dtype)
    memory = make(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def take_rows(table: Array, rows: Array) -> Array:
    """`table[rows]`, without the GIL where it can be."""
    if (found := _core.RowTables.of([table])) is None:
        return table[rows]
    taken = aligned(np.empty, (len(rows), *table.shape[1:]), table.dtype)
    if taken.size:
        found.take_runs(taken.nbytes // len(rows), None, rows, None, as_bytes(taken))
    return taken


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
