"""A split's examples as arrays in one file, which is built once and then memory-mapped.

The file holds each array in turn, little-endian and padded to 64 bytes: the `owners`, and then the
fields. A JSON footer follows, and the footer's length in 8 bytes. docs/formats.md has the rest.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import mmap
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import tensorflow as tf
import tqdm

from fedcore import checks
from fedcore.simulation.datasets.sql import examples
from fedcore.simulation.datasets.sql.database import Split
from fedcore.simulation.datasets.standard import whole_files
from fedcore.tensorflow import specs
from fedcore.types.arrays import Array

_VERSION = 1
_ALIGNMENT = 64
_LENGTH_BYTES = 8
# The start of an SQLite file counts the changes to it.
_HASHED_BYTES = 1 << 16
_OWNER = np.dtype("<i4")


@dataclasses.dataclass(frozen=True)
class Rows:
    """A split's examples, in the order of the database."""

    client_ids: list[str]
    # Each row's position in `client_ids`; -1 if its client is not listed.
    owners: Array
    fields: list[Array]


def in_memory(split: Split, fields: examples.Fields) -> Rows:
    ids = split.client_ids()
    parsed = _parse(split, np.concatenate([np.empty(0, object), *split.examples()]), fields)
    return Rows(ids, _owners(split, ids), parsed)


def mapped(split: Split, fields: examples.Fields) -> Rows:
    """From the copy beside the database, which is built if it is missing, damaged or stale."""
    path = split.path.with_name(f"{split.path.stem}.{split.name}.fedcore")
    origin = _origin(split, fields)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(path, "rb") as file:
        return _map(file, origin)
    try:
        with whole_files.writing(path) as file:
            _write(file, split, fields, origin)
    except OSError as error:
        warnings.warn(
            f"{path} cannot be written ({error.strerror}), so a temporary copy is built for each "
            f"run. To keep one, link to {split.path.name} from a `cache_dir` that you can write.",
            stacklevel=2,
        )
        with tempfile.TemporaryFile() as temporary:
            _write(temporary, split, fields, origin)
            temporary.flush()
            return _map(temporary, origin)
    with open(path, "rb") as file:
        return _map(file, origin)


def _origin(split: Split, fields: examples.Fields) -> dict[str, Any]:
    """All that a copy depends on."""
    status = split.path.stat()
    with open(split.path, "rb") as file:
        start = hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()
    return {
        "version": _VERSION,
        "source": [status.st_size, status.st_mtime_ns, start],
        "split": split.name,
        "fields": [[name, spec.dtype.name, spec.shape.as_list()] for name, spec in fields.items()],
    }


def _layout(origin: dict[str, Any], count: int) -> Iterator[tuple[int, np.dtype[Any], list[int]]]:
    """The offset, dtype and shape of each array."""
    offset = 0
    for _, name, row_shape in [("owners", _OWNER, []), *origin["fields"]]:
        dtype, shape = np.dtype(name).newbyteorder("<"), [count, *row_shape]
        yield offset, dtype, shape
        offset += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _map(file: IO[bytes], origin: dict[str, Any]) -> Rows:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    length = int.from_bytes(memory[-_LENGTH_BYTES:], "little")
    if length > len(memory):
        raise ValueError("The copy has been cut short.")
    footer = json.loads(memory[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
    if footer["origin"] != origin:
        raise ValueError("The copy is of another database, or from another release.")
    owners, *fields = (
        np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
        for offset, dtype, shape in _layout(origin, footer["rows"])
    )
    return Rows(footer["client_ids"], owners, fields)


def _write(file: IO[bytes], split: Split, fields: examples.Fields, origin: dict[str, Any]) -> None:
    ids = split.client_ids()
    owners = _owners(split, ids)
    file.write(owners.tobytes())
    _, *places = _layout(origin, len(owners))
    done, label = 0, f"{split.path.name}, {split.name}"
    with tqdm.tqdm(total=len(owners), desc=label, unit="example", delay=2) as bar:
        for block in split.examples():
            for rows, (offset, dtype, _) in zip(_parse(split, block, fields), places, strict=True):
                file.seek(offset + done * rows[:1].nbytes)
                file.write(np.ascontiguousarray(rows, dtype).data)
            done += len(block)
            bar.update(len(block))
    if _origin(split, fields) != origin:
        raise RuntimeError(f"{split.path} changed while it was being read. Load it again.")
    footer = json.dumps({"origin": origin, "rows": len(owners), "client_ids": ids}).encode()
    file.write(footer + len(footer).to_bytes(_LENGTH_BYTES, "little"))


def _owners(split: Split, ids: list[str]) -> Array:
    positions = {client_id: position for position, client_id in enumerate(ids)}
    return np.fromiter((positions.get(x, -1) for block in split.owners() for x in block), _OWNER)


def _parse(split: Split, serialized: Array, fields: examples.Fields) -> list[Array]:
    try:
        parsed = examples.parse(specs.to_tensor(serialized), fields, {})
    except tf.errors.InvalidArgumentError as error:
        subject, expected = f"{split.path}, split {split.name}", f"examples of {dict(fields)}"
        raise checks.invalid(subject, expected, "others", error.message) from None
    return [specs.to_array(rows) for rows in parsed.values()]
