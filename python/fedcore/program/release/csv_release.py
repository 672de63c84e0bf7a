"""Metrics in a CSV file, one row for each key."""

import bisect
import codecs
import enum
import os
import re
import warnings
import zlib
from typing import Any

from fedcore import checks
from fedcore.program import durable, references, values
from fedcore.program.release import csv_cells, earlier_runs
from fedcore.program.release.managers import ReleaseManager

# Version 1 has no such column, so its files hold nothing but the user's.
_VERSION_COLUMN = re.compile(r"fedcore_csv_version_([0-9]+)")


class CSVKeyFieldnameNotFoundError(Exception):
    """An existing file has no column for the keys."""

    def __init__(self, file_path: object, key_fieldname: str) -> None:
        super().__init__(
            f"{file_path}: expected the column {key_fieldname!r}, found none of that name. "
            "Give the `key_fieldname` that it was written with, or another `file_path`."
        )


class CSVSaveMode(enum.Enum):
    """How a row is added: at the end of the file, or by replacing the whole file atomically."""

    APPEND = "append"
    WRITE = "write"


class CSVFileReleaseManager(ReleaseManager[Any, int], earlier_runs.RunAware):
    """Writes each value as a row, with a column for each leaf, named like `train/loss`.

    A release first removes the rows of its own and later keys, so a resumed run doubles none. An
    existing file is continued, without a last row that lacks cells, as after a kill. Another run's
    rows are never lost: the file as it was is kept beside it, as `{file_path}.earlier-1`.

    A row is on the disk before its round's checkpoint is written. Two leaves that would share a
    name, or a value of more than 100 levels, raise a ValueError.

    Args:
        file_path: The file, which is made if need be, with its folder.
        save_mode: `APPEND` rewrites the file only when a new column appears.
        key_fieldname: The name of the keys' column.
    """

    def __init__(
        self,
        file_path: bytes | str | os.PathLike[str] | os.PathLike[bytes],
        save_mode: CSVSaveMode = CSVSaveMode.APPEND,
        key_fieldname: str = "key",
    ) -> None:
        self._path = checks.local_path(file_path, "file_path")
        if not isinstance(save_mode, CSVSaveMode):
            raise TypeError(f"save_mode: expected a CSVSaveMode, found {save_mode!r}.")
        if not isinstance(key_fieldname, str):
            raise TypeError(f"key_fieldname: expected a string, found {key_fieldname!r}.")
        if not key_fieldname:
            raise ValueError("key_fieldname: expected a name, found an empty string.")
        self._save_mode = save_mode
        self._key_column = csv_cells.column_name(key_fieldname)
        self._stamp: tuple[int, ...] | None = None
        self._last_key: int | None = None
        self._open()

    async def release(self, value: Any, key: int) -> None:
        """Writes the row, and returns once it is on the disk.

        Raises:
            ValueError: If two leaves, or a leaf and the key, would share a column.
        """
        key = checks.integer(key, "key")
        async with references.in_turn(self, value) as known:
            self._write(known, key)

    def _write(self, value: Any, key: int) -> None:
        row = {self._key_column: str(key)}
        for name, leaf in values.named_leaves(value).items():
            column = csv_cells.column_name(name)
            if column in row or _VERSION_COLUMN.fullmatch(column):
                raise ValueError(
                    f"value: expected a column of its own for each metric, found that "
                    f"{name!r} is taken. Rename the metric, or give another `key_fieldname`."
                )
            row[column] = csv_cells.cell(leaf)
        if self._stamp != self._current_stamp():
            self._open()
        self._keep_earlier_rows(key)
        if key in self._own_keys[:1] and key in self._keys:
            row = self._row(key) | row
        # Should a write fail, the next release reads the file afresh.
        self._stamp = None
        kept = bisect.bisect_left(self._keys, key)
        del self._keys[kept:], self._ends[kept + 1 :]
        columns = list(dict.fromkeys([*self._columns, *row]))
        record = csv_cells.record(row.get(column, "") for column in columns)
        if columns == self._columns and self._save_mode is CSVSaveMode.APPEND:
            durable.write_from(self._path, self._ends[-1], record)
        else:
            self._rewrite(columns, record)
        self._keys.append(key)
        self._ends.append(self._ends[-1] + len(record))
        self._stamp = self._current_stamp()
        self._last_key, self._is_new_run, self._own_keys = key, False, range(0)

    def _keep_earlier_rows(self, key: int) -> None:
        if not self._keys:
            return
        last = self._keys[-1]
        if self._is_new_run:
            earlier_runs.move(self._path, earlier_runs.beside(self._path))
            self._open()
        elif key <= last and last not in self._own_keys and not key == last == self._last_key:
            earlier_runs.copy(self._path, earlier_runs.beside(self._path))

    def _row(self, key: int) -> dict[str, str]:
        index = self._keys.index(key)
        with open(self._path, "rb") as file:
            file.seek(self._ends[index])
            record = file.read(self._ends[index + 1] - file.tell()).lstrip(csv_cells.END)
        return dict(zip(self._columns, map(bytes.decode, csv_cells.split(record)), strict=True))

    def _open(self) -> None:
        self._columns: list[str] = []
        self._keys: list[int] = []
        # Where the header and each row end.
        self._ends: list[int] = []
        self._stamp = None
        if self._path.exists():
            self._scan()
        if not self._ends:
            durable.make_folder(self._path.parent)
            self._columns = [self._key_column]
            header = csv_cells.record(self._columns)
            with durable.replacing(self._path, owner=self._path.name) as file:
                file.write(header)
            self._ends.append(len(header))
        elif self._path.stat().st_size > self._ends[-1]:
            self._remove_cut_row()
        else:
            self._end_last_line()
        self._stamp = self._current_stamp()

    def _end_last_line(self) -> None:
        with open(self._path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            last = file.read()
        if last != b"\n":
            rest = csv_cells.END.removeprefix(last)
            durable.write_from(self._path, self._ends[-1], rest)
            self._ends[-1] += len(rest)

    def _remove_cut_row(self) -> None:
        with open(self._path, "rb") as file:
            file.seek(self._ends[-1])
            tail = file.read()
        # After a quote that an edit left open, good rows look like one cut cell.
        if b"\n" in tail.strip():
            aside = self._path.with_name(f"{self._path.name}.cut-{zlib.crc32(tail):08x}")
            with durable.replacing(aside, owner=aside.name) as file:
                file.write(tail)
            message = f"{self._path} ends inside a quoted cell. Its last lines go to {aside.name}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        durable.write_from(self._path, self._ends[-1], b"")

    def _scan(self) -> None:
        offset, line = 0, 1
        with open(self._path, "rb") as file:
            for record, is_whole in csv_cells.records(file):
                offset += len(record)
                try:
                    if line == 1:
                        self._read_header(record.removeprefix(codecs.BOM_UTF8), is_whole, offset)
                    elif record.strip():
                        self._read_row(record, is_whole, offset)
                except ValueError as error:
                    raise ValueError(
                        f"Cannot continue the metrics file {self._path}, line {line}: {error}."
                    ) from error
                line += record.count(b"\n")

    def _read_header(self, record: bytes, is_whole: bool, end: int) -> None:
        own = csv_cells.record([self._key_column]).removesuffix(csv_cells.END)
        if not is_whole and own.startswith(record):
            return  # A header that was cut short, with nothing after it to lose.
        self._columns = [name.decode() for name in csv_cells.split(record)]
        for version in filter(None, map(_VERSION_COLUMN.fullmatch, self._columns)):
            raise ValueError(f"a newer fedcore wrote it, in format version {version[1]}, not 1")
        if self._key_column not in self._columns:
            raise CSVKeyFieldnameNotFoundError(self._path, self._key_column)
        if csv_cells.is_cut(record) or len(set(self._columns)) < len(self._columns):
            raise ValueError("expected a whole line of distinct column names")
        self._ends.append(end)

    def _read_row(self, record: bytes, is_whole: bool, end: int) -> None:
        cells = csv_cells.split(record)
        if len(cells) > len(self._columns) or (is_whole and len(cells) < len(self._columns)):
            raise ValueError(f"expected {len(self._columns)} cells, found {len(cells)}")
        if not is_whole and (len(cells) < len(self._columns) or csv_cells.is_cut(record)):
            return
        # A kill can also cut the last cell. That round has no checkpoint, and replaces its row.
        column = self._columns.index(self._key_column)
        text = cells[column].decode()
        is_integer = re.fullmatch(r"-?[0-9]+", text)
        if not is_integer or (self._keys and int(text) <= self._keys[-1]):
            if not is_whole and column == len(cells) - 1:
                return  # The start of a key.
            if not is_integer:
                raise ValueError(f"expected an integer key, found {text!r}")
            raise ValueError(f"expected a key above {self._keys[-1]}, found {text}")
        self._keys.append(int(text))
        self._ends.append(end)

    def _rewrite(self, columns: list[str], last: bytes) -> None:
        padding = b"," * (len(columns) - len(self._columns)) + csv_cells.END
        with (
            durable.replacing(self._path, owner=self._path.name) as new,
            open(self._path, "rb") as old,
        ):
            ends = [new.write(csv_cells.record(columns))]
            old.seek(self._ends[0])
            for end in self._ends[1:]:
                row = old.read(end - old.tell()).strip(csv_cells.END)
                ends.append(ends[-1] + new.write(row + padding))
            new.write(last)
        self._columns, self._ends = columns, ends

    def _current_stamp(self) -> tuple[int, ...]:
        """Changes when anything else writes, replaces or removes the file."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns
