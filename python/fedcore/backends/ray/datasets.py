"""A client's dataset between processes: as its rows and steps, if it can."""

import contextlib
from typing import Any

import numpy as np

from fedcore import _providers
from fedcore.runtime.sequences.column import Record
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.types import SequenceType


def portable(record: Record, kind: SequenceType) -> tuple[Record, tuple[float, float]]:
    """What to pickle for `record`, and its numbers of elements and bytes; NaN where unknown."""
    if not isinstance(record, Recipe):
        with contextlib.suppress(CannotPackError):
            (record,) = _providers.datasets().followed([record], True)
    if isinstance(record, Recipe):
        size, held = Recipes.of([record]).sequences.size()
        length = float(np.max(size.length))
        return record, (length if length < np.inf else np.nan, held.item())
    dataset: Any = _providers.datasets().to_dataset(record.variant, kind)
    length = int(dataset.cardinality())
    return record, (length if length >= 0 else np.nan, np.nan)
