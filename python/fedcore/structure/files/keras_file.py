"""Keras's `.keras` and `.h5`, through h5py. No link is followed out of the file."""

import contextlib
import functools
import io
import json
import math
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedcore import _extras
from fedcore.structure import values
from fedcore.structure.files import archives
from fedcore.structure.files.stored import MAX_EXPANSION, Contents, StoredTensor

_WEIGHTS = "model.weights.h5"
_Opener = Callable[[], contextlib.AbstractContextManager[Any]]


def read(path: str, size: int) -> Contents:
    h5py = _extras.load("h5py", "hdf5", "Reading a .keras or .h5 file")
    if not path.lower().endswith(".keras"):
        return _read_hdf5(h5py, lambda: h5py.File(path, "r", locking=False), path, 0)
    with zipfile.ZipFile(path) as archive:
        members = archives.members(archive, size)
        config = json.loads(archives.text(archive, "config.json"), **_AS_CONFIG)
    if _WEIGHTS not in members:
        raise ValueError(f"it has no {_WEIGHTS}")
    start = archives.offset(path, members[_WEIGHTS])

    @contextlib.contextmanager
    def opened() -> Iterator[Any]:
        with open(path, "rb") as outer, zipfile.ZipFile(outer) as archive:
            length = members[_WEIGHTS].file_size
            member = archive.open(_WEIGHTS) if start is None else _Window(outer, start, length)
            with member, h5py.File(member, "r") as file:
                yield file

    contents = _read_hdf5(h5py, opened, path, start)
    others = [name for name in members if name not in (_WEIGHTS, "config.json")]
    skipped = dict.fromkeys(others, "a member that holds no weights")
    return Contents(contents.tensors, config, contents.skipped | skipped, archives.checks(path))


_AS_CONFIG: dict[str, Any] = {
    "parse_constant": str,
    # That is an address in the process which saved the model.
    "object_hook": lambda fields: {k: v for k, v in fields.items() if k != "shared_object_id"},
}


class _Window(io.RawIOBase):
    """A part of a file. `zipfile` would read a member from its start for each seek."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._length)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._at, 0)])
        self._at += count
        return count


def _read_hdf5(h5py: Any, opened: _Opener, path: str, start: int | None) -> Contents:
    tensors: dict[str, Any] = {}
    contents = Contents(tensors)
    with opened() as file:
        links: dict[str, Any] = {}
        file.visititems_links(lambda name, link: links.update({name: link}))
        for name, link in links.items():
            if not isinstance(link, h5py.HardLink | h5py.SoftLink):
                raise ValueError(f"{name!r} links to another file, which is never followed")
        for name in ".", *links:
            for key in (attributes := (dataset := file[name]).attrs):
                # Keras's older format has an empty array of floats for an empty list of names.
                if (each := attributes.get_id(key)).dtype.kind in "fc" and each.shape != (0,):
                    where = f"{name}/{key}".removeprefix("./")
                    contents.skipped[where] = "an attribute, and no tensor"
            if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
                continue
            if dataset.is_virtual or dataset.external:
                raise ValueError(f"{name!r} has its values in another file, which is never read")
            # Keras stores bfloat16 as bare bytes, and says so beside them.
            is_bfloat16 = dataset.dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16"
            dtype = "string" if h5py.check_string_dtype(dataset.dtype) else dataset.dtype
            dtype = "bfloat16" if is_bfloat16 else dtype
            source: Any = functools.partial(_arrays, opened, name, is_bfloat16)
            if dataset.fletcher32:
                contents.checks.append(functools.partial(_read_through, source))
            is_plain = str(dtype) in values.WIDTHS and dataset.dtype.isnative and dataset.size
            if is_plain and start is not None and dataset.id.get_storage_size() == dataset.nbytes:
                offset = dataset.id.get_offset()
                dtype, source = (
                    (dtype, source) if offset is None else (str(dtype), (path, start + offset))
                )
            tensors[name] = StoredTensor(dtype, dataset.shape, source)
        if (config := file.attrs.get("model_config")) is not None:
            contents.config = json.loads(config, **_AS_CONFIG)
    return contents


def _arrays(opened: _Opener, name: str, is_bfloat16: bool) -> Iterator[Any]:
    with opened() as file:
        dataset = file[name]
        if dataset.nbytes > MAX_EXPANSION * dataset.id.get_storage_size():
            raise ValueError("its values were never written")
        rows = max(values.PIECE_ELEMENTS // max(math.prod(dataset.shape[1:]), 1), 1)
        starts = range(0, dataset.shape[0] if dataset.shape and dataset.size else 0, rows)
        for part in [slice(start, start + rows) for start in starts] if dataset.shape else [...]:
            array = np.asarray(dataset[part])
            if is_bfloat16:
                import ml_dtypes

                array = array.view(ml_dtypes.bfloat16)
            yield array


def _read_through(arrays: Callable[[], Iterator[Any]]) -> None:
    for _ in arrays():
        pass
