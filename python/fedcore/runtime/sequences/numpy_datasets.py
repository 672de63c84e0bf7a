"""A client's sequence as users read it without TensorFlow."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedcore.runtime.sequences import chains
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.sequences.recipes import Recipe
from fedcore.runtime.values.columns import Column
from fedcore.types import SequenceType, nests
from fedcore.types.nests import Where


class NumpyDataset:
    """One client's elements in NumPy. It can be iterated again, or given to a computation."""

    def __init__(self, source: Any) -> None:
        # A recipe, a column of one, or a `tf.data.Dataset`.
        self._source = source

    @property
    def type_signature(self) -> SequenceType:
        source = self._source
        if isinstance(source, Recipe):
            return source.form.kind
        return SequenceType(source.kind.element if hasattr(source, "kind") else source.element_spec)

    def __iter__(self) -> Iterator[Any]:
        column = self._source
        if isinstance(column, Recipe):
            column = DatasetColumn(column.form.kind, [column])
        if not isinstance(column, Column):
            return iter(column.as_numpy_iterator())
        kind: Any = column.kind
        return (
            nests.pack_result(kind.element, (leaf[()] for leaf in leaves))
            for leaves in next(ClientBatches(column).each())
        )

    def as_numpy_iterator(self) -> Iterator[Any]:
        """The same as `iter`, by the name that tf.data has for it."""
        return iter(self)

    def __repr__(self) -> str:
        return "<a client's dataset of NumPy arrays>"


def column_of(
    members: Sequence[NumpyDataset], kind: SequenceType, place: Callable[[int], Where]
) -> Column | None:
    """None if they must be read as lists. Raises a TypeError if they are not of that kind."""
    recipes = [member._source for member in members]
    if set(map(type, recipes)) != {Recipe}:
        return None
    for client, recipe in enumerate(recipes):
        if recipe.form.conversions.get(kind) != []:
            recipes[client] = recipe.then(chains.conversion(recipe.form, kind, place(client)))
    return DatasetColumn.for_call(kind, recipes)


@functools.cache
def has_tensorflow() -> bool:
    """Whether it is installed. If so, users are given its datasets, though it was not loaded."""
    try:
        importlib.import_module("tensorflow")
    except ImportError as error:
        if error.name not in ("tensorflow", None):
            raise
        return False
    return True
