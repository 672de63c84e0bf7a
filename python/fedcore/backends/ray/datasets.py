"""A client's `tf.data.Dataset` between processes: as its rows and steps, if it can."""

import contextlib

import numpy as np

from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.tensorflow import specs
from fedcore.tensorflow.data import records
from fedcore.tensorflow.data.records import Record
from fedcore.types import SequenceType


def portable(record: Record, kind: SequenceType) -> tuple[Record, tuple[float, float]]:
    """What to pickle for `record`, and its numbers of elements and bytes; NaN where unknown."""
    if not isinstance(record, Recipe):
        with contextlib.suppress(CannotPackError):
            record = records.followed(record)
    if isinstance(record, Recipe):
        size, held = Recipes.of([record]).sequences.size()
        length = float(np.max(size.length))
        return record, (length if length < np.inf else np.nan, held.item())
    length = int(specs.to_dataset(record.variant, kind).cardinality())
    return record, (length if length >= 0 else np.nan, np.nan)
