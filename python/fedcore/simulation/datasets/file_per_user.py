"""`ClientData` with a file for each client."""

import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from fedcore import checks
from fedcore.simulation.datasets import client_data
from fedcore.simulation.datasets.client_data import ClientData, Dataset, DatasetFn, Seed
from fedcore.simulation.datasets.storage import cells
from fedcore.tensorflow.data import lazy


class FilePerUserClientData(ClientData):
    """Clients that each have a file. Their ids are sorted.

    Args:
        client_ids_to_files: The path of each client's file.
        dataset_fn: A function from a path, as a string or a tensor, to that file's dataset.
    """

    def __init__(
        self, client_ids_to_files: Mapping[str, str | os.PathLike[str]], dataset_fn: DatasetFn
    ) -> None:
        checks.instance(client_ids_to_files, Mapping, "client_ids_to_files")
        client_data.check_function("dataset_fn", dataset_fn)
        self._ids = sorted(client_data.listed_ids(client_ids_to_files, "client_ids_to_files"))
        self._files = {}
        for client_id in self._ids:
            path = client_ids_to_files[client_id]
            checks.instance(path, str | os.PathLike, f"client_ids_to_files, client {client_id!r}")
            self._files[cells.plain_id(client_id)] = os.fspath(path)
        self._dataset_fn = dataset_fn
        first = dataset_fn(tf.constant(self._file_of(self._ids[0])))
        self._spec = client_data.element_spec_of("dataset_fn", first)

    @classmethod
    def create_from_dir(
        cls, path: str | os.PathLike[str], create_tf_dataset_fn: DatasetFn = tf.data.TFRecordDataset
    ) -> "FilePerUserClientData":
        """A client for each file directly in the folder `path`, with the file's name as its id."""
        checks.instance(path, str | os.PathLike, "path")
        entries = {name: os.path.join(path, name) for name in tf.io.gfile.listdir(path)}
        files = {name: entry for name, entry in entries.items() if not tf.io.gfile.isdir(entry)}
        if not files:
            raise checks.invalid("path", "a folder with a file for each client", f"none in {path}")
        return cls(files, create_tf_dataset_fn)

    @property
    def client_ids(self) -> list[Any]:
        return self._ids

    @property
    def element_type_structure(self) -> Any:
        return self._spec

    @property
    def serializable_dataset_fn(self) -> DatasetFn:
        @tf.autograph.experimental.do_not_convert
        def file_of(client_id: Any) -> Any:
            if not tf.is_symbolic_tensor(client_id):
                return tf.constant(self._file_of(client_id))
            matches = tf.equal(client_id, list(self._files))
            complaint = ["client_id: expected one of `client_ids`, found", client_id]
            with tf.control_dependencies([tf.Assert(tf.reduce_any(matches), complaint)]):
                return tf.gather(list(self._files.values()), tf.argmax(matches))

        return lambda client_id: self._dataset_fn(file_of(client_id))

    def create_tf_dataset_for_client(self, client_id: Any) -> Dataset:
        return lazy.deferred(self._dataset_fn(self._file_of(client_id)))

    def create_tf_dataset_from_all_clients(self, seed: Seed = None) -> Dataset:
        order = client_data.shuffled_positions(len(self._ids), seed)
        files = [self._file_of(self._ids[position]) for position in order]
        return tf.data.Dataset.from_tensor_slices(files).flat_map(self._dataset_fn)

    def _file_of(self, client_id: Any) -> str:
        try:
            return self._files[cells.plain_id(client_id)]
        except KeyError:
            raise client_data.unknown_client(client_id) from None
