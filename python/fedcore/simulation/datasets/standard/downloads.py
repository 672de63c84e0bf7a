"""Finds TFF's published files in its cache folders, and downloads those that are not there.

pooch stores a whole download before it unpacks it, and a kill leaves that file behind. Stack
Overflow's is gigabytes, so these are unpacked as they arrive, into a file that has no name yet.
"""

import contextlib
import hashlib
import lzma
import os
import shutil
import urllib.error
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import requests
import tqdm
import urllib3

from fedcore import checks
from fedcore.simulation.datasets.standard import whole_files

ADDRESS = "https://storage.googleapis.com/tff-datasets-public"
# For a connection, and for each piece of the answer.
_TIMEOUT_SECONDS = 60
_PIECE_BYTES = 1 << 20

CacheDir: TypeAlias = str | os.PathLike[str] | None


class DownloadError(urllib.error.URLError):
    """A file could not be fetched. It is the kind of OSError that TFF raises."""

    def __str__(self) -> str:
        return str(self.reason)


def database(name: str, cache_dir: CacheDir) -> Path:
    """The path of a database, which is published with `.lzma` after its name."""
    path = _folder(cache_dir, "~/.tff") / name
    if path.exists():
        return path
    packed = path.with_name(f"{name}.lzma")
    if not packed.exists():
        with _fetching(packed, f" or unpacked at {path}") as stream:
            _unpack(stream, path)
        return path
    try:
        with open(packed, "rb") as file, _progress(file, packed.stat().st_size, name) as stream:
            _unpack(stream, path)
    except (lzma.LZMAError, EOFError) as error:
        found = f"a damaged one ({error})"
        raise checks.invalid(packed, "an LZMA file", found, "Delete or replace it.") from None
    return path


def archive_folder(cache_dir: CacheDir) -> Path:
    """TFF leaves archives to Keras, whose cache is another folder."""
    return _folder(cache_dir, "~/.keras") / "datasets"


def fetch_archive(path: Path, sha256: str) -> None:
    with _fetching(path) as stream, whole_files.writing(path, keeps_first=True) as file:
        digest = hashlib.sha256()
        while piece := stream.read(_PIECE_BYTES):
            digest.update(piece)
            file.write(piece)
        if digest.hexdigest() != sha256:
            raise DownloadError(checks.message("SHA-256", sha256, digest.hexdigest()))


def _folder(cache_dir: CacheDir, default: str) -> Path:
    checks.instance(cache_dir, str | os.PathLike | None, "cache_dir")
    folder = os.path.expanduser(default if cache_dir is None else cache_dir)
    return checks.local_path(folder, "cache_dir")


def _unpack(stream: Any, path: Path) -> None:
    with lzma.open(stream) as unpacked, whole_files.writing(path, keeps_first=True) as file:
        shutil.copyfileobj(unpacked, file, _PIECE_BYTES)


def _progress(stream: Any, size: int | None, name: str) -> contextlib.AbstractContextManager[Any]:
    return tqdm.tqdm.wrapattr(stream, "read", total=size, desc=name, dynamic_ncols=True)


@contextlib.contextmanager
def _fetching(path: Path, other_place: str = "") -> Iterator[Any]:
    """The stream of the published file that belongs at `path`."""
    address = f"{ADDRESS}/{path.name}"
    advice = f"Fetch {address} in another way, and put it at {path}{other_place}"
    failures = requests.RequestException, urllib3.exceptions.HTTPError, DownloadError
    as_stored = {"Accept-Encoding": "identity"}
    try:
        with requests.get(
            address, headers=as_stored, stream=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            response.raise_for_status()
            with _progress(response.raw, response.raw.length_remaining, path.name) as stream:
                yield stream
    except (*failures, lzma.LZMAError, EOFError) as error:
        raise DownloadError(f"{path.name} could not be downloaded: {error}\n{advice}") from error
