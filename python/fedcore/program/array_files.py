"""Files of arrays as nests for `structure.validate`, read no further than their headers."""

import contextlib
import io
import json
import math
import os
import stat
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedcore import _extras
from fedcore.program.checkpoints import checkpoint_file, checkpoint_leaves, checkpoint_tree
from fedcore.program.checkpoints.checkpoint_leaves import StoredLeaf

SUFFIXES = (".safetensors", ".npz", ".npy")

_PIECE_BYTES = 16 << 20
_MAX_MANIFEST_BYTES = 100 << 20
# No stream that deflate writes expands by more.
_MAX_EXPANSION = 1040


def find(paths: Sequence[str]) -> list[str]:
    """These files, and those with a known suffix in and below these folders. Each comes once."""
    found: list[str] = []
    for path in paths:
        inside = list(_files_below(path)) if stat.S_ISDIR(os.stat(path).st_mode) else [path]
        if not inside or (inside == [path] and not _suffix(path)):
            raise ValueError(
                f"{path}: expected files that end in {', '.join(SUFFIXES)}, found none."
            )
        found += inside
    return list(dict.fromkeys(found))


def _files_below(root: str) -> Iterator[str]:
    errors: list[OSError] = []
    seen = set()
    for folder, folders, files in os.walk(root, onerror=errors.append, followlinks=True):
        folders.sort()
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
        else:
            seen.add(real)
            yield from (os.path.join(folder, name) for name in sorted(files) if _suffix(name))
    # A folder that cannot be listed becomes a finding when it is opened.
    yield from (error.filename for error in errors)


def _suffix(path: str) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.lower().endswith(suffix)), None)


@contextlib.contextmanager
def opened(path: str) -> Iterator[Any]:
    """The file's nest. Its arrays' values can be read until the block ends."""
    # Opening a pipe would wait for ever.
    if not stat.S_ISREG((status := os.stat(path)).st_mode) or not _suffix(path):
        raise ValueError(f"it is no readable file that ends in {', '.join(SUFFIXES)}")
    if _suffix(path) == ".npy":
        yield _StoredArray(lambda: open(path, "rb"), status.st_size)  # noqa: SIM115
    elif _suffix(path) == ".npz":
        with zipfile.ZipFile(path) as archive:
            yield _read_archive(archive, status.st_size)
    else:
        safetensors = _extras.load("safetensors", "safetensors", "Reading a .safetensors file")
        with safetensors.safe_open(path, "np") as file:
            yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118


class _StoredArray(StoredLeaf):
    """An array in the `.npy` format, in a file or member of `size` bytes."""

    def __init__(self, open_: Callable[[], IO[bytes]], size: int) -> None:
        with open_() as file:
            # NumPy would read as long a header as the file claims.
            start = io.BytesIO(file.read(checkpoint_file.MAX_HEADER_BYTES + 12))
        shape, dtype = checkpoint_file.read_array_header(start)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which are never loaded")
        sizes_fit = all(0 <= length < 2**63 for length in shape)
        if not sizes_fit or math.prod(shape) * dtype.itemsize > size - start.tell():
            raise ValueError("it is shorter than its header claims")
        super().__init__(dtype, shape)
        self.stored = dtype
        self._open, self._offset = open_, start.tell()

    def _fedcore_pieces(self) -> Iterator[NDArray[Any]]:
        count, width = math.prod(self.shape), self.stored.itemsize
        step = max(_PIECE_BYTES // max(width, 1), 1)
        with self._open() as file:
            file.read(self._offset)
            for start in range(0, count if width else 0, step):
                length = min(step, count - start)
                yield np.frombuffer(file.read(length * width), self.stored, length)


def _read_archive(archive: zipfile.ZipFile, size: int) -> Any:
    members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
    if len(members) < sum(not member.is_dir() for member in archive.infolist()):
        raise ValueError("it has two members of one name")
    if sum(member.compress_size for member in members.values()) > size:
        raise ValueError("its members are larger than the file")
    for member in members.values():
        expansion = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_EXPANSION}
        if member.compress_type not in expansion:
            raise ValueError("it is compressed in a way that NumPy does not write")
        if member.file_size > member.compress_size * expansion[member.compress_type]:
            raise ValueError("a member claims a size that it cannot have")

    def array(name: str) -> _StoredArray:
        return _StoredArray(lambda: archive.open(name), members[name].file_size)

    if (manifest := members.get(checkpoint_file.MANIFEST)) is not None:
        if manifest.file_size > _MAX_MANIFEST_BYTES:
            raise ValueError(f"its manifest is larger than {_MAX_MANIFEST_BYTES >> 20} MiB")
        content = json.loads(archive.read(manifest))
        if isinstance(content, dict) and content.get("format") == checkpoint_file.FORMAT:
            if (version := content["format_version"]) != checkpoint_file.VERSION:
                raise ValueError(f"it has format version {version!r}, which needs a newer fedcore")
            return checkpoint_tree.as_nest(
                content["state"],
                lambda entry, _: _leaf(entry, [array(f"{n}.npy") for n in entry.get("arrays", ())]),
                in_lists=True,
            )
    # As for `np.load`, any other member is bytes.
    return {
        name.removesuffix(".npy"): array(name) if name.endswith(".npy") else b"" for name in members
    }


def _leaf(entry: checkpoint_leaves.Entry, parts: list[_StoredArray]) -> Any:
    if entry["form"] in ("none", "object"):
        return StoredLeaf(f"a stored {entry['class']}") if parts else None
    if entry.get("encoding") not in ("npy", "bits"):
        return StoredLeaf(str(entry["dtype"]), entry["shape"])
    (part,) = parts
    stored = checkpoint_leaves.view_as_stored(entry, np.empty(0, part.stored)).dtype
    name = checkpoint_leaves.describe(np.empty(0, stored))["dtype"]
    is_python = entry["form"] == "python"
    if list(part.shape) != entry["shape"] or not (is_python or name == entry["dtype"]):
        raise ValueError("an array is not what its manifest says")
    part.dtype, part.stored = str(entry["dtype"]), stored
    return part
