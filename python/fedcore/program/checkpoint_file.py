"""A checkpoint's container: an `.npz` file with a manifest. See docs/long-runs.md."""

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

FORMAT = "fedcore-checkpoint"
VERSION = 1

_MANIFEST = "manifest.json"


class DamagedError(ValueError):
    """A checkpoint is not what was written. This alone lets an older one take its place."""


def write(file: BinaryIO, content: dict[str, Any], arrays: Sequence[NDArray[Any]]) -> None:
    manifest = {"format": FORMAT, "format_version": VERSION, "arrays": len(arrays), **content}
    with zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so equal states give equal files.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: Path) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """The manifest and the arrays, with every checksum verified."""
    # Read apart from the parsing: a file that cannot be opened just now is not a damaged one.
    data = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            version = manifest["format_version"]
            if version == VERSION:
                # `read` verifies a member's CRC-32 before NumPy trusts the header in it.
                members = (archive.read(f"{number}.npy") for number in range(manifest["arrays"]))
                return manifest, [np.load(io.BytesIO(m), allow_pickle=False) for m in members]
    except MemoryError:
        raise
    except Exception as error:  # zipfile raises a dozen classes, by which byte is wrong.
        raise DamagedError(f"The checkpoint {path} is damaged or cut short ({error}).") from error
    raise ValueError(
        f"Expected the checkpoint {path} to have format version {VERSION}, found format version "
        f"{version}: a newer fedcore wrote it. Upgrade fedcore to read it."
    )
