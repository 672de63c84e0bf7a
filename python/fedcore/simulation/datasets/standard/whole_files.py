"""Large files that appear in the cache whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_OPEN_FILES = "/proc/self/fd"


@contextlib.contextmanager
def writing(path: Path, keeps_first: bool = False) -> Iterator[BinaryIO]:
    """A file that becomes `path` at the end. Several processes may write the same one at once.

    Where the system allows, it has no name until then, so even a killed writer leaves nothing.
    With `keeps_first`, a later writer leaves the file that others may be reading as it is.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    finished = path.with_name(f".fedcore-{secrets.token_hex(8)}.tmp")
    nameless = _open_nameless(path.parent)
    try:
        with nameless or open(finished, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                _name(nameless, finished)
        if keeps_first:
            # Unlike a renaming, a link never takes another file's place. Some disks have none.
            with contextlib.suppress(OSError):
                os.link(finished, path)
        if not keeps_first or not path.exists():
            os.replace(finished, path)
    finally:
        finished.unlink(missing_ok=True)


def _name(file: BinaryIO, path: Path) -> None:
    folder = os.open(_OPEN_FILES, os.O_RDONLY)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=folder)
    finally:
        os.close(folder)


def _open_nameless(folder: Path) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None
