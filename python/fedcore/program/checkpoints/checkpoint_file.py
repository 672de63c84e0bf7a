"""A checkpoint's container: an `.npz` file with a manifest. See docs/formats.md."""

import io
import json
import math
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedcore import checks
from fedcore.program.checkpoints import shared_arrays

FORMAT = "fedcore-checkpoint"
# Only a checkpoint with frozen arrays needs version 2.
VERSIONS = (1, 2)

MANIFEST = "manifest.json"
# NumPy allows 10,000 characters, and here counts each byte of UTF-8 as one.
_MAX_HEADER_BYTES = 40_000

_T = TypeVar("_T")


class DamagedError(ValueError):
    """A checkpoint is not what was written. This alone lets an older one take its place."""


def write(file: BinaryIO, content: dict[str, Any], arrays: Sequence[NDArray[Any]]) -> None:
    """The arrays that `content` lists as `frozen` are left out."""
    elsewhere = frozen_names(content)
    version = VERSIONS[bool(elsewhere)]
    manifest = {"format": FORMAT, "format_version": version, "arrays": len(arrays), **content}
    with zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so equal states give equal files.
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest))
        for number, array in enumerate(arrays):
            if str(number) in elsewhere:
                continue
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def frozen_names(manifest: dict[str, Any]) -> dict[str, str]:
    """From the numbers of arrays, as text, to the names of the files that hold them."""
    return manifest["frozen"]["arrays"] if "frozen" in manifest else {}


def frozen_file(path: Path, manifest: dict[str, Any], number: int) -> Path | None:
    """Where an array of the checkpoint at `path` is, unless it is inside."""
    if (name := frozen_names(manifest).get(str(number))) is None:
        return None
    return shared_arrays.path_of(path, manifest["frozen"]["folder"], name)


def manifest_of(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST))


def read(path: Path, parse: Callable[[dict[str, Any], list[NDArray[Any]]], _T]) -> _T:
    """Returns `parse(manifest, arrays)`. Whatever that raises counts as damage too."""
    # Read apart from the parsing: a file that cannot be opened just now is not a damaged one.
    data = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_sizes(archive.infolist(), len(data))
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            version = checks.integer(manifest["format_version"], "format_version", minimum=1)
            if version in VERSIONS:
                # A member's checksum is verified before NumPy trusts the header in it.
                files = (frozen_file(path, manifest, n) for n in range(manifest["arrays"]))
                members = (
                    shared_arrays.read(file) if file else archive.read(f"{number}.npy")
                    for number, file in enumerate(files)
                )
                return parse(manifest, list(map(_array, members)))
    except MemoryError:
        raise
    except Exception as error:  # zipfile raises a dozen classes, by which byte is wrong.
        raise DamagedError(f"The checkpoint {path} is damaged or cut short ({error!r}).") from error
    raise ValueError(
        f"The checkpoint {path}: expected format version 1 or 2, found format version "
        f"{version}: a newer fedcore wrote it. Upgrade fedcore to read it."
    )


def _check_sizes(members: list[zipfile.ZipInfo], size: int) -> None:
    """Members that are compressed, or that overlap, could fill any memory from a small file."""
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it is compressed")
    if sum(member.compress_size for member in members) > size:
        raise ValueError("its members are larger than the file")


def _array(member: bytes) -> NDArray[Any]:
    file, npy = io.BytesIO(member), np.lib.format
    # Version 3 differs from 2 only in the encoding of field names, which take no part here.
    is_first = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, _, dtype = read_header(file, max_header_size=_MAX_HEADER_BYTES)
    # NumPy allocates what the header claims before it reads.
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(member) - file.tell():
        raise ValueError(f"an array of {dtype} with shape {shape} has {len(member)} bytes")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
