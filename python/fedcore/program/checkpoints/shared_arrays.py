"""The frozen arrays of a run's checkpoints, each written once, and named by its SHA-256."""

import contextlib
import hashlib
import io
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from fedcore.program import durable
from fedcore.runtime.values import frozen
from fedcore.types.arrays import Array

_DIGEST = re.compile("[0-9a-f]{64}")


def write(folder: Path, leaf: Array, stored: Array) -> str:
    """Writes `stored`, the encoding of a frozen `leaf`, unless it is there. Gives its name."""

    def content() -> memoryview:
        file = io.BytesIO()
        np.save(file, stored, allow_pickle=False)
        return file.getbuffer()

    name = frozen.once(leaf, __name__, lambda: hashlib.sha256(content()).hexdigest())
    # Once for each array and folder, so that a resumed run mends a file that was damaged.
    is_new = frozen.once(leaf, (__name__, folder), lambda: [True])
    if not (folder / name).exists() or (is_new and (folder / name).read_bytes() != content()):
        durable.make_folder(folder)
        with durable.replacing(folder / name, owner="") as file:
            file.write(content())
    is_new.clear()
    return name


def path_of(checkpoint: Path, folder: str, name: str) -> Path:
    """For what a manifest says, which never leads away from the checkpoint."""
    if Path(folder).name != folder or folder in ("", "..") or not _DIGEST.fullmatch(name):
        raise ValueError(f"it names the frozen array {name!r} in {folder!r}")
    return checkpoint.parent / folder / name


def read(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(f"its frozen weights, {path}, are missing. Copy that folder along with it")
    if hashlib.sha256(data := path.read_bytes()).hexdigest() != path.name:
        raise ValueError(f"its frozen weights, {path}, have changed")
    return data


def remove_unused(folder: Path, used: Collection[str]) -> None:
    for path in folder.iterdir():
        if _DIGEST.fullmatch(path.name) and path.name not in used:
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It is not empty.
        folder.rmdir()
