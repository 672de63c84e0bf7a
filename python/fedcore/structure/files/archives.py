"""ZIP archives, which NumPy, PyTorch, Keras and fedcore all write."""

import functools
import struct
import zipfile
from collections.abc import Callable

from fedcore.structure.files.stored import MAX_EXPANSION, MAX_JSON_BYTES

_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_EXPANSION}


def members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    """Refuses an archive that says two things, or claims more than a file of `size` can hold."""
    found: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        if member.filename in found:
            raise ValueError(f"it lists {member.filename!r} twice")
        if member.compress_type not in _EXPANSION:
            raise ValueError("it is compressed by another method than deflate")
        if member.file_size > member.compress_size * _EXPANSION[member.compress_type]:
            raise ValueError("a member claims a size that it cannot have")
        if not member.is_dir():
            found[member.filename] = member
    if sum(member.compress_size for member in found.values()) > size:
        raise ValueError("its members are larger than the file")
    return found


def offset(path: str, member: zipfile.ZipInfo) -> int | None:
    """Where a member's bytes start in the file, unless they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with open(path, "rb") as file:
        # The member's own header has 30 bytes, which end with the lengths of two more fields.
        file.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def text(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).file_size > MAX_JSON_BYTES:
        raise ValueError(f"its {name} is larger than {MAX_JSON_BYTES >> 20} MiB")
    return archive.read(name)


def checks(path: str) -> list[Callable[[], object]]:
    return [functools.partial(_verify, path)]


def _verify(path: str) -> None:
    with zipfile.ZipFile(path) as archive:
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"the CRC-32 of {damaged!r} is wrong")
