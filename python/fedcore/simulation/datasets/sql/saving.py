"""Writes clients' datasets to a database."""

import contextlib
import errno
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from fedcore import checks
from fedcore.simulation.datasets import client_data
from fedcore.simulation.datasets.client_data import DatasetFn
from fedcore.simulation.datasets.sql import database, examples
from fedcore.simulation.datasets.storage import cells
from fedcore.types.nests import Where


def save_to_sql_client_data(
    client_ids: Iterable[str],
    dataset_fn: DatasetFn,
    database_filepath: str | os.PathLike[str],
    allow_overwrite: bool = False,
    split_names_by_client_id: Mapping[str, str] | None = None,
) -> None:
    """Writes an SQLite file for `load_and_parse_sql_client_data`, whole or not at all.

    Args:
        client_ids: The clients to write. Their ids are stored as text.
        dataset_fn: Any Python function from an id to a dataset. All clients' examples must be
            the same flat mapping of integers, floats and strings. Each is stored exactly.
        database_filepath: A local path.
        allow_overwrite: Whether a file that is already there may be replaced.
        split_names_by_client_id: Each client's split. By default all are in `default_split`.

    Raises:
        FileExistsError: If the file is there and may not be replaced.
        ValueError: For two spellings of one id.
        TypeError: For examples that cannot be stored, or that differ in type between clients.
    """
    path = checks.local_path(database_filepath, "database_filepath")
    checks.function(dataset_fn, "dataset_fn")
    if path.exists() and not allow_overwrite:
        raise FileExistsError(errno.EEXIST, "Pass allow_overwrite=True to replace", str(path))
    splits = _splits(client_data.listed_ids(client_ids), split_names_by_client_id)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fedcore-", dir=path.parent) as folder:
        written = Path(folder, path.name)
        with contextlib.closing(sqlite3.connect(written)) as connection, connection:
            _write(connection, splits, dataset_fn)
        os.replace(written, path)


def _splits(ids: list[Any], names: Mapping[str, str] | None) -> dict[Any, str]:
    client_data.check_distinct(map(_as_text, ids), "client_ids")
    if names is None:
        return dict.fromkeys(ids, "default_split")
    checks.instance(names, Mapping, "split_names_by_client_id")
    for client_id in ids:
        if not isinstance(names.get(client_id), str):
            subject = f"split_names_by_client_id, client {client_id!r}"
            raise checks.invalid(subject, "a split's name", checks.brief(names.get(client_id)))
    return {client_id: names[client_id] for client_id in ids}


def _as_text(client_id: Any) -> str:
    return str(cells.plain_id(client_id))


def _write(connection: sqlite3.Connection, splits: dict[Any, str], dataset_fn: DatasetFn) -> None:
    database.create_tables(connection)
    fields = None
    for client_id, split in splits.items():
        where, name = Where(f"dataset_fn, client {client_id!r}"), _as_text(client_id)
        dataset = dataset_fn(client_id)
        spec = client_data.element_spec_of(where.subject, dataset)
        examples.check_fields(spec, where)
        if fields is None:
            fields = dict(spec)
            database.note_dtypes(connection, {x: fields[x].dtype.name for x in fields})
        if dict(spec) != fields:
            raise where.mismatch(f"the first client's examples, {fields}", dict(spec))
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise checks.invalid(where, "a dataset that ends", "an endless one")
        rows = ((split, name, examples.serialize(x, spec)) for x in dataset.as_numpy_iterator())
        count = connection.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows).rowcount
        connection.execute("INSERT INTO client_metadata VALUES (?, ?, ?)", (name, split, count))
    # Without it, reading one client goes through the whole file.
    connection.execute("CREATE INDEX examples_by_client ON examples (client_id)")
