"""The examples of several clients, end to end and without their batches."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from fedcore.runtime.sequences.column import Reading, passes_of
from fedcore.runtime.sequences.tensors import check_size
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import Column
from fedcore.types import SequenceType, TensorType
from fedcore.types.arrays import Array


class Rows(NamedTuple):
    # One for each tensor of an element, in a dataset's order.
    tensors: Sequence[Array]
    # Where each client's rows end.
    ends: Array


def types_of(kind: SequenceType) -> list[TensorType]:
    """Those of one client's rows. An element of fixed shape is one row, and any other a batch."""
    return [
        TensorType(part.dtype, (None, *(part.shape or ()))) if layouts.is_fixed(part) else part
        for part in layouts.component_types(kind)
    ]


def of_clients(clients: Sequence[Sequence[Array]]) -> Rows:
    ends = np.cumsum([len(tensors[0]) for tensors in clients], dtype=np.int64)
    return Rows([np.concatenate(tensors) for tensors in zip(*clients, strict=True)], ends)


def of_column(column: Column, most: float) -> Rows:
    """The rows of each client's first `most` elements. Raises `CannotPackError`."""
    (found,) = passes_of(column, Reading(cast(SequenceType, column.kind), most=most))
    found = found.settled()
    check_size(sum(item.nbytes for item in found.tensors))
    kinds, ends = layouts.component_types(cast(SequenceType, column.kind)), found.counts.cumsum()
    parts = [x for item, kind in zip(found.tensors, kinds, strict=True) for x in item.parts(kind)]
    if all(map(layouts.is_fixed, kinds)):
        return Rows(parts, ends)
    table, _, stops = parts
    return Rows([table], np.append(0, stops[:, 0])[ends])
