"""A client's `tf.data.Dataset` between processes: as packed arrays if it has them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.backends.ray.parcels import Call
from fedcore.runtime import columns
from fedcore.runtime.columns import DatasetRecord
from fedcore.tensorflow import packing, specs
from fedcore.types import SequenceType


def portable(record: DatasetRecord, kind: SequenceType) -> tuple[Any, tuple[float, float]]:
    """What unpickles as `record`, and its numbers of elements and bytes; NaN where unknown."""
    bundle = record.bundle(kind)
    if bundle is None:
        length = int(specs.to_dataset(record.variant, kind).cardinality())
        return record, (length if length >= 0 else np.nan, np.nan)
    held = [tf.TensorSpec([], tf.int64)] * 2 + packing.sequence_part_specs(kind)
    start, stop, *parts = tf.raw_ops.OptionalGetValue(
        optional=bundle,
        output_types=[spec.dtype for spec in held],
        output_shapes=[spec.shape for spec in held],
    )
    size = sum(specs.to_array(part).nbytes for part in parts)
    return Call(_PackedRecord, (kind, start, stop, parts)), (int(stop) - int(start), size)


class _PackedRecord(DatasetRecord):
    """A dataset that arrived as arrays. A real one is made only for a function that needs it."""

    def __init__(self, kind: SequenceType, start: Any, stop: Any, parts: Sequence[Any]) -> None:
        self._bundle = packing.bundle(parts, start, stop)
        offsets = (specs.to_array(offset)[None] for offset in (start, stop))
        arrays = list(map(specs.to_array, parts))
        self._column = _OneClient(kind, packing.PackedSequences(arrays, *offsets))

    def bundle(self, kind: SequenceType) -> Any:
        return self._bundle

    @functools.cached_property
    def variant(self) -> Any:
        return self._column.tensor(0)


@dataclasses.dataclass(frozen=True)
class _OneClient(columns.PackedColumn):
    kind: SequenceType
    packed: packing.PackedSequences

    def __len__(self) -> int:
        return 1

    def chunk(self, start: int, stop: int) -> "_OneClient":
        return self

    def sizes(self) -> int:
        return 0

    def pack(self) -> packing.PackedSequences:
        return self.packed
