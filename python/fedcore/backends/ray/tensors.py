"""Eager tensors between processes, including those that stand for datasets and tables."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from fedcore.backends.ray.travel import CannotTravelError, Recipe
from fedcore.tensorflow import specs
from fedcore.tensorflow.data import dataset_graphs

# A variant knows its own elements, and these datasets are only wrappers that nothing iterates.
_ANY_ELEMENT = tf.TensorSpec(None, tf.int32)


def tensor_recipe(tensor: Any) -> Recipe:
    if tensor.dtype == tf.resource:
        raise CannotTravelError("it uses a resource that was made outside the computation")
    return specs.to_tensor, (specs.to_array(tensor),)


def dataset_recipe(variant: Any) -> tuple[Recipe, bool]:
    """Also whether the dataset draws from a seeded stream."""
    try:
        graph = dataset_graphs.to_graph(tf.data.experimental.from_variant(variant, _ANY_ELEMENT))
    except ValueError as error:
        raise CannotTravelError(f"a dataset cannot be sent: {str(error).rstrip('.')}") from None
    # TensorFlow writes down their present contents, which a worker would go on using.
    parsed = tf.compat.v1.GraphDef.FromString(graph)
    if any(node.op == "VarHandleOp" or "Mutable" in node.op for node in parsed.node):
        raise CannotTravelError("a dataset reads a variable or a mutable table")
    return (_dataset_variant, (graph,)), dataset_graphs.has_seeded_randomness(parsed)


def _dataset_variant(graph: bytes) -> Any:
    return specs.to_variant(dataset_graphs.from_graph(graph, _ANY_ELEMENT))


class StaticTable:
    """Unpickles as the handle of a table with the same entries.

    `dtypes` are the pairs of key and value dtypes that the table might have.
    """

    def __init__(self, handle: Any, dtypes: Iterable[tuple[Any, Any]]) -> None:
        found = next((pair for pair in dtypes if _is_static_table(handle, *pair)), None)
        if found is None:
            raise CannotTravelError(
                "it uses a variable or a mutable table that was made outside the computation"
            )
        self._dtypes = found
        try:
            self._entries = tuple(
                tf.raw_ops.LookupTableExportV2(
                    table_handle=handle, Tkeys=found[0], Tvalues=found[1]
                )
            )
        except tf.errors.AbortedError:
            # It is not filled yet; the function that uses it does that.
            self._entries = ()

    def __reduce__(self) -> Recipe:
        return _table, (*self._dtypes, self._entries)


def _is_static_table(handle: Any, keys: Any, values: Any) -> bool:
    # Inserting nothing is harmless, and unlike exporting it checks the dtypes.
    try:
        tf.raw_ops.LookupTableInsertV2(
            table_handle=handle, keys=tf.zeros([0], keys), values=tf.zeros([0], values)
        )
    except tf.errors.OpError as error:
        return isinstance(error, tf.errors.UnimplementedError)
    return False


def _table(keys: Any, values: Any, entries: tuple[Any, ...]) -> Any:
    handle = tf.raw_ops.AnonymousHashTable(key_dtype=keys, value_dtype=values)
    if entries:
        tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=entries[0], values=entries[1])
    return handle
