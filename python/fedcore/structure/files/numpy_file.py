"""`.npy` and `.npz`. Nothing is unpickled."""

import functools
import io
import json
import math
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from fedcore.structure import values
from fedcore.structure.files import archives, fedcore_file
from fedcore.structure.files.stored import Contents, StoredTensor, read_stream, size_of

# NumPy allows 10,000 characters, and here counts each byte of UTF-8 as one.
_MAX_HEADER_BYTES = 40_000


def read(path: str, size: int) -> Contents:
    if path.lower().endswith(".npy"):
        return Contents({"value": _whole_file(path)})
    with zipfile.ZipFile(path) as archive:
        members, checks = archives.members(archive, size), archives.checks(path)
        has_manifest = fedcore_file.MANIFEST in members
        manifest = json.loads(archives.text(archive, fedcore_file.MANIFEST)) if has_manifest else {}
        elsewhere = fedcore_file.frozen(path, manifest) if fedcore_file.is_ours(manifest) else {}

        def array(name: str, dtype: Any = None) -> StoredTensor:
            if name in elsewhere:
                return _whole_file(elsewhere[name], dtype)
            member, reopen = members[name], functools.partial(_reopened, path, members[name])
            with archive.open(member) as file:
                start = archives.offset(path, member)
                return _array(file, member.file_size, path, start, reopen, dtype)

        if fedcore_file.is_ours(manifest):
            checks += [functools.partial(fedcore_file.verify, each) for each in elsewhere.values()]
            notes = {"notes": "a run's records, and no part of its state"}
            skipped = notes if manifest.get("notes") else {}
            return Contents(fedcore_file.state(manifest, array), skipped=skipped, checks=checks)
        arrays = {name[:-4]: array(name) for name in members if name.endswith(".npy")}
    others = {name: "a member that is no array" for name in members if not name.endswith(".npy")}
    return Contents(arrays, skipped=others, checks=checks)


def _whole_file(path: str, dtype: Any = None) -> StoredTensor:
    size = size_of(path)
    with open(path, "rb") as file:
        return _array(file, size, path, 0, lambda: open(path, "rb"), dtype)


def _reopened(path: str, member: zipfile.ZipInfo) -> IO[bytes]:
    # A member keeps its file open.
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)


def _array(
    file: IO[bytes],
    size: int,
    path: str,
    start: int | None,
    reopen: Callable[[], IO[bytes]],
    true_dtype: Any = None,
) -> StoredTensor:
    """Of the `size` bytes in `file`, which lie at `start` in `path` unless they are compressed."""
    # NumPy would read as long a header as the file claims.
    header, npy = io.BytesIO(file.read(_MAX_HEADER_BYTES + 12)), np.lib.format
    is_first = npy.read_magic(header) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(header, max_header_size=_MAX_HEADER_BYTES)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    count, skip = math.prod(shape), header.tell()
    if not all(0 <= n < 2**63 for n in shape) or count * dtype.itemsize > size - skip:
        raise ValueError("it is shorter than its header claims")
    dtype = dtype if true_dtype is None else np.empty(0, dtype).view(true_dtype).dtype

    def arrays() -> Iterator[Any]:
        if is_fortran and start is not None:
            yield np.memmap(path, dtype, "r", start + skip, shape, "F")
            return
        with reopen() as file:
            file.read(skip)
            parts = read_stream(file, dtype, count)
            yield from [np.concatenate([*parts]).reshape(shape, order="F")] if is_fortran else parts

    if start is not None and dtype.name in values.WIDTHS and dtype.isnative and not is_fortran:
        return StoredTensor(sys.intern(dtype.name), shape, (path, start + skip))
    return StoredTensor(dtype, shape, arrays)
