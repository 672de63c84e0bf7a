"""Columns as the inputs of a TensorFlow loop over the clients."""

import contextlib
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedcore.runtime.sequences import elements
from fedcore.runtime.sequences.column import DatasetColumn, Reading, passes_of
from fedcore.runtime.sequences.recipes import Recipes
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import Column, PackedColumn, TensorColumn
from fedcore.tensorflow import placement, specs
from fedcore.tensorflow.data.records import Opaque
from fedcore.tensorflow.internals.running import run_op
from fedcore.tensorflow.many_clients.across_clients import Feeding
from fedcore.tensorflow.typing import Tensor
from fedcore.types import SequenceType
from fedcore.types.core import LeafType

Feed: TypeAlias = tuple[Feeding, list[Tensor]]


def feed(column: Column) -> Feed:
    """All items, for a function that takes sequences as real datasets."""
    if isinstance(column, DatasetColumn):
        if isinstance(column.records, Recipes) and not column.counts_passes:
            # The graph makes a dataset in less time than Python does.
            with contextlib.suppress(CannotPackError):
                return packed(column, Reading(column.kind))
        buffers = map(column.item, range(len(column)))
        return Feeding.DATASETS, [_stack_variants(list(map(specs.held, buffers)))]
    if isinstance(column, PackedColumn):
        return Feeding.ARRAYS, _tensors(column.pack())
    assert isinstance(column, TensorColumn)
    items = column.items if layouts.is_fixed(column.kind) else column.arrays()
    return Feeding.TENSORS, [specs.to_tensor(part) for part in layouts.pack(items, column.kind)]


def packed(column: Column, reading: Reading) -> Feed:
    """All items, for a function that reads packed sequences. Raises `CannotPackError`."""
    if isinstance(column, PackedColumn) and not reading.links:
        return feed(column)
    passes = passes_of(column, reading)
    if not reading.passes:
        return Feeding.ARRAYS, _tensors(passes[0].packed(reading.components))
    # Each pass of a client is taken for a client of its own.
    count, firsts = len(passes), np.arange(len(column)) * len(passes)
    pieces = [(firsts + number, found) for number, found in enumerate(passes)]
    whole = elements.merged(pieces, len(column) * count).packed(reading.components)
    starts, stops = (ends.reshape(-1, count) for ends in (whole.starts, whole.stops))
    return Feeding.PASSES, _tensors(layouts.PackedSequences(whole.parts, starts, stops))


def _tensors(held: layouts.PackedSequences) -> list[Tensor]:
    return list(map(specs.lent, (held.starts, held.stops, *held.parts)))


def from_loop(kind: LeafType, items: Any) -> Column:
    """The column of an output of a `ClientLoop`."""
    if isinstance(kind, SequenceType):
        return DatasetColumn(kind, list(map(Opaque, items)))
    return TensorColumn(kind, items)


def _stack_variants(variants: list[Tensor]) -> Tensor:
    # TensorFlow keeps a kernel for every count that it sees, so counts are powers of two.
    count = 1 << (len(variants) - 1).bit_length()
    padded = variants + variants[:1] * (count - len(variants))
    attrs = ("N", count, "T", tf.variant.as_datatype_enum, "axis", 0)
    with placement.on_host():
        return run_op("Pack", 1, padded, attrs)[0]
