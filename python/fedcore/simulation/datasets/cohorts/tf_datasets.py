"""Clients' examples as `tf.data` datasets. Array-backed data loads this only when one is wanted."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime.sequences.loading import Seeding
from fedcore.runtime.sequences.recipes import Recipe
from fedcore.simulation.datasets.cohorts.batching import Batching
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.simulation.datasets.storage.tables import Table
from fedcore.tensorflow import specs
from fedcore.tensorflow.data import building, lazy
from fedcore.tensorflow.data.forms import tf_form
from fedcore.tensorflow.graph import packing
from fedcore.types.arrays import Array

_BLOCK_BYTES = 1 << 20


class TableDatasets:
    """Datasets of the groups of a table's rows."""

    def __init__(self, groups: Groups, table: Table, recipe_of: Callable[..., Recipe]) -> None:
        self._groups, self._table, self._recipe_of = groups, table, recipe_of
        self.element_spec = tf_form(table.example_form).spec()

    def of_client(self, position: int, place: int = 0, key: int | None = None) -> Any:
        """Outside a graph, the rows are gathered when they are first read."""
        if not tf.executing_eagerly():
            return self._slices(self._parts(self._groups.rows(np.array([position]))))
        return lazy.LazyDataset(self._recipe_of(position, place, key))

    def _parts(self, rows: Array) -> list[Array]:
        """The rows as packed elements. For a leaf of one shape, that is the rows themselves."""
        pairs = zip(self._table.tensors, self._table.form.components, strict=True)
        return [part for leaf, kind in pairs for part in leaf.at(rows).parts(kind)]

    def of_many_rows(self, rows: Array) -> Any:
        """They are gathered a block at a time."""
        step = max(_BLOCK_BYTES // max(self._table.row_bytes, 1), 1)

        @tf.autograph.experimental.do_not_convert
        def block(start: Any) -> Any:
            return self._read_later(lambda first: rows[first : first + step], start)

        examples = tf.data.Dataset.range(0, len(rows), step).flat_map(block)
        return examples.apply(tf.data.experimental.assert_cardinality(len(rows)))

    def traceable(self, position_of: Callable[[Any], int]) -> Callable[[Any], Any]:
        """A function from a client's id, which may be a graph's tensor, to its dataset."""

        def rows_of(client_id: Any) -> Array:
            return self._groups.rows(np.array([position_of(client_id)]))

        @tf.autograph.experimental.do_not_convert
        def dataset_of(client_id: Any) -> Any:
            if tf.is_symbolic_tensor(client_id):
                return self._read_later(rows_of, client_id)
            return self.of_client(position_of(client_id))

        return dataset_of

    def _read_later(self, rows_of: Callable[[Any], Array], argument: Any) -> Any:
        """In a graph: the dataset of some rows. Python reads them, so the graph holds no data."""
        held = packing.sequence_part_specs(self._table.form.flat_kind)
        parts = tf.numpy_function(
            lambda value: self._parts(rows_of(value)), [argument], [spec.dtype for spec in held]
        )
        for part, spec in zip(parts, held, strict=True):
            part.set_shape(spec.shape)
        return self._slices(parts)

    def _slices(self, parts: Sequence[Any]) -> Any:
        flat = list(map(specs.held, parts))
        for link in self._table.loading(Seeding.NONE):
            rows = specs.to_variant(tf.data.Dataset.from_tensor_slices(flat[0]))
            variant = building.after(rows, self._table.form, link)
            return tf.data.experimental.from_variant(variant, self.element_spec)
        if not self._table.is_uneven:
            return tf.data.Dataset.from_tensor_slices(
                tf.nest.pack_sequence_as(self.element_spec, flat)
            )
        # The last part has a row for each element, whichever way its leaf is packed.
        bundle = packing.bundle(flat, tf.constant(0, tf.int64), tf.shape(flat[-1], tf.int64)[0])
        variant = packing.Elements(bundle, self._table.form.flat_kind).as_dataset()
        return tf.data.experimental.from_variant(variant, self.element_spec)


def for_round(dataset: Any, plan: Batching, key: int, place: int) -> Any:
    if plan.shuffle:
        recipe = lazy.recipe_of(dataset)
        may_be_endless = recipe is None or (recipe.chain.steps and recipe.length == np.inf)
        if may_be_endless and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("shuffle: expected a dataset that ends, found an endless one.")
    return lazy.then(dataset, plan.links(lazy.form_of(dataset), key, place, are_rows=False))
