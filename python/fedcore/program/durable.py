"""Writes that survive a kill, a power cut and a full disk."""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _sync_folder(path.parent)


@contextlib.contextmanager
def replacing(path: Path, owner: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk, or not at all.

    What a killed writer left behind under the same `owner` is removed.
    """
    # Hashed, because TensorBoard reads any file with "tfevents" in its name.
    stem = f".fedcore-{hashlib.sha256(os.fsencode(owner)).hexdigest()[:8]}"
    for leftover in path.parent.glob(f"{stem}-*.tmp"):
        leftover.unlink(missing_ok=True)
    temporary = path.with_name(f"{stem}-{secrets.token_hex(8)}.tmp")
    try:
        with _naming(path), open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def write_from(path: Path, offset: int, data: bytes) -> None:
    """Makes `data` the end of the file from `offset` on. A failed write leaves none of it."""
    with _naming(path), open(path, "r+b", buffering=0) as file:
        file.truncate(offset)
        file.seek(offset)
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(offset)
            raise


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a failed write, such as a full disk's, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


def _sync_folder(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
