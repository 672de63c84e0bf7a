"""`ClientData` that reads each client from a database when it is asked for."""

import collections
import os
from typing import Any

import tensorflow as tf

from fedcore import checks
from fedcore.simulation.datasets import client_data
from fedcore.simulation.datasets.client_data import ClientData, Dataset, DatasetFn
from fedcore.simulation.datasets.sql import examples
from fedcore.simulation.datasets.sql.database import Split
from fedcore.simulation.datasets.storage import cells
from fedcore.tensorflow import specs
from fedcore.tensorflow.data import lazy
from fedcore.types.arrays import Array
from fedcore.types.nests import Where


class SqlClientData(ClientData):
    """Clients in an SQLite file, whose examples are serialised `tf.train.Example`s.

    Args:
        database_filepath: A local file, as `save_to_sql_client_data` writes. It is only read.
        split_name: The split to take the clients and examples from. None takes all.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If it lacks a table, a column or the split.
    """

    def __init__(
        self, database_filepath: str | os.PathLike[str], split_name: str | None = None
    ) -> None:
        checks.instance(split_name, str | None, "split_name")
        self._rows = Split(checks.local_path(database_filepath, "database_filepath"), split_name)
        self._rows.check()
        self._ids = self._rows.client_ids()
        if not self._ids and (names := self._rows.split_names()):
            expected = f"one of {checks.brief(names)}, which {self._rows.path} has"
            raise checks.invalid("split_name", expected, repr(split_name))
        self._known = frozenset(self._ids)
        self._saved_dtypes = self._rows.saved_dtypes()

    @property
    def client_ids(self) -> list[Any]:
        return self._ids

    @property
    def element_type_structure(self) -> Any:
        return tf.TensorSpec([], tf.string)

    @property
    def serializable_dataset_fn(self) -> DatasetFn:
        @tf.autograph.experimental.do_not_convert
        def dataset_of(client_id: Any) -> Dataset:
            if tf.is_symbolic_tensor(client_id):
                # Python runs the query, since `SqlDataset` can take an id only as part of its text.
                serialized = tf.numpy_function(self._read, [client_id], tf.string)
                serialized.set_shape([None])
            else:
                serialized = specs.to_tensor(self._read(client_id))
            return lazy.deferred(tf.data.Dataset.from_tensor_slices(self._decode(serialized)))

        return dataset_of

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        return self.serializable_dataset_fn(client_id)

    def _read(self, client_id: Any) -> Array:
        key = cells.plain_id(client_id)
        if not isinstance(key, str) or key not in self._known:
            raise client_data.unknown_client(key)
        return self._rows.examples_of(key)

    def _decode(self, serialized: Any) -> Any:
        return serialized

    def _id_dtype(self) -> Any:
        return tf.string


class _ParsedSqlClientData(SqlClientData):
    """Parses all of a client's examples at once, so that its dataset is rows in memory."""

    def __init__(
        self, path: str | os.PathLike[str], split_name: str | None, fields: examples.Fields
    ) -> None:
        super().__init__(path, split_name)
        self._fields = fields

    @property
    def element_type_structure(self) -> Any:
        return self._fields

    def _decode(self, serialized: Any) -> Any:
        return examples.parse(serialized, self._fields, self._saved_dtypes)


def load_and_parse_sql_client_data(
    database_filepath: str | os.PathLike[str],
    element_spec: examples.Fields,
    split_name: str | None = None,
) -> ClientData:
    """Opens a file that `save_to_sql_client_data` wrote.

    Args:
        database_filepath: A local SQLite file.
        element_spec: A `tf.TensorSpec` of a known shape for each field that is wanted.
        split_name: The split to take the clients and examples from. None takes all.

    Returns:
        Clients whose examples are `OrderedDict`s, in the order of `element_spec`.
    """
    where = Where("element_spec")
    examples.check_fields(element_spec, where)
    for name, spec in element_spec.items():
        if not spec.shape.is_fully_defined():
            raise checks.invalid(where.field(name), "a shape that is fully known", spec.shape)
    fields = collections.OrderedDict(
        (name, tf.TensorSpec(spec.shape, spec.dtype)) for name, spec in element_spec.items()
    )
    return _ParsedSqlClientData(database_filepath, split_name, fields)
