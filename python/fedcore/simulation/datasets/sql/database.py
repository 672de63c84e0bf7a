"""The tables of a client database, and every query that reads them."""

import contextlib
import dataclasses
import errno
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.types.arrays import Array

TABLES = {
    "examples": {"split_name": "TEXT", "client_id": "TEXT", "serialized_example_proto": "BLOB"},
    "client_metadata": {"client_id": "TEXT", "split_name": "TEXT", "num_examples": "INTEGER"},
}
# A file without this table has TFF's layout. docs/formats.md has both.
_NOTES = "fedcore_format"
_VERSION = 1
_BLOCK_ROWS = 1024


def create_tables(connection: sqlite3.Connection) -> None:
    for table, columns in {**TABLES, _NOTES: {"version": "INTEGER", "dtypes": "TEXT"}}.items():
        declared = ", ".join(f"{name} {kind} NOT NULL" for name, kind in columns.items())
        connection.execute(f"CREATE TABLE {table} ({declared})")


def note_dtypes(connection: sqlite3.Connection, dtypes: dict[str, str]) -> None:
    connection.execute(f"INSERT INTO {_NOTES} VALUES (?, ?)", (_VERSION, json.dumps(dtypes)))


@dataclasses.dataclass(frozen=True)
class Split:
    """The rows of a database that have one `split_name`; all of them if `name` is None."""

    path: Path
    name: str | None

    def check(self) -> None:
        for table, wanted in TABLES.items():
            described = self._all("SELECT name FROM pragma_table_info(:table)", table=table)
            found = [name for (name,) in described]
            if not set(found).issuperset(wanted):
                expected = f"a table `{table}` with the columns {list(wanted)}"
                raise checks.invalid(self.path, expected, found or "no such table")

    def saved_dtypes(self) -> dict[str, str]:
        """The dtype that each field was saved from, if the file says."""
        if not self._all("SELECT name FROM pragma_table_info(:table)", table=_NOTES):
            return {}
        versions = [version for (version,) in self._all(f"SELECT version FROM {_NOTES}")]
        if versions != [_VERSION]:
            found = ", ".join(map(str, versions)) or "none"
            raise checks.invalid(self.path, f"version {_VERSION}", found, "Upgrade fedcore.")
        return json.loads(self._all(f"SELECT dtypes FROM {_NOTES}")[0][0])

    def split_names(self) -> list[str]:
        return sorted(x for (x,) in self._all("SELECT DISTINCT split_name FROM client_metadata"))

    def client_ids(self) -> list[str]:
        found = self._all(f"SELECT DISTINCT client_id FROM client_metadata WHERE {self._chosen}")
        return sorted(client_id for (client_id,) in found)

    def examples_of(self, client_id: str) -> Array:
        """One client's serialised examples."""
        found = self._all(
            "SELECT serialized_example_proto FROM examples "
            f"WHERE client_id = :client AND {self._chosen}",
            client=client_id,
        )
        return _column(found)

    def owners(self) -> Iterator[Array]:
        """The client of each example, a block at a time, in the order of the file."""
        return self._scan("client_id")

    def examples(self) -> Iterator[Array]:
        """The serialised examples, in the same way."""
        return self._scan("serialized_example_proto")

    @property
    def _chosen(self) -> str:
        return "1" if self.name is None else "split_name = :split"

    def _scan(self, column: str) -> Iterator[Array]:
        # An index would give the two scans different orders.
        query = f"SELECT {column} FROM examples NOT INDEXED WHERE {self._chosen}"
        with self._running(query) as cursor:
            while rows := cursor.fetchmany(_BLOCK_ROWS):
                yield _column(rows)

    def _all(self, query: str, **values: str) -> list[Any]:
        with self._running(query, **values) as cursor:
            return cursor.fetchall()

    @contextlib.contextmanager
    def _running(self, query: str, **values: str) -> Iterator[sqlite3.Cursor]:
        """Each query has its own connection, so that any thread or process may read."""
        if not self.path.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such database", str(self.path))
        try:
            connection = sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)
            with contextlib.closing(connection):
                yield connection.execute(query, {"split": self.name, **values})
        except sqlite3.DatabaseError as error:
            found = f"one that cannot be read ({error})"
            raise type(error)(checks.message(self.path, "an SQLite database", found)) from None


def _column(rows: list[Any]) -> Array:
    return np.fromiter((value for (value,) in rows), object, len(rows))
