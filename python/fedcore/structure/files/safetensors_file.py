"""`.safetensors`. Its library judges the header; it can give NumPy no float8, so we read values."""

import collections
import json
import re
from collections.abc import Iterator, Mapping

from fedcore import _extras
from fedcore.structure.files.stored import Contents, StoredTensor, read_region, without_repeats
from fedcore.structure.inspection import DTYPE_NAMES

_MAX_HEADER_BYTES = 100_000_000
_MAX_LAYOUTS = 16
_TEXT = rb'"[^"\\\x00-\x1f\x80-\xff]*(?:\\["\\/bfnrt][^"\\\x00-\x1f\x80-\xff]*)*"'
# The notes that the library writes first, if they are plainly well formed.
_NOTES = re.compile(
    rb'\{"__metadata__":\{(?:%s:%s(?:,%s:%s)*)?\},(?=")' % (_TEXT, _TEXT, _TEXT, _TEXT)
)

# Each tensor's dtype and shape, and the start and end of its bytes.
Layout = dict[str, tuple[str, tuple[int, ...], int, int]]
# By the header without its notes, and the size of the rest. A run's files all have one layout, and
# parsing it takes longer than all else.
_layouts: collections.OrderedDict[tuple[bytes, bool, int], Layout] = collections.OrderedDict()


def read(path: str, size: int) -> Contents:
    with open(path, "rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError("it is cut short, or is no safetensors file")
        header = file.read(length)
    start, notes = 8 + length, _NOTES.match(header)
    key = header[notes.end() if notes else 0 :].rstrip(b" "), bool(notes), size - start
    if (layout := _layouts.get(key)) is None:
        layout = _layouts[key] = _parse(path, header)
        if len(_layouts) > _MAX_LAYOUTS:
            _layouts.popitem(last=False)
    return Contents(_Tensors(layout, path, start), layout=layout)


def _parse(path: str, header: bytes) -> Layout:
    safetensors = _extras.load("safetensors", "safetensors", "Reading a .safetensors file")
    entries = json.loads(header, object_pairs_hook=without_repeats)
    with safetensors.safe_open(path, "np") as file:
        names = file.keys()
    return {
        name: (DTYPE_NAMES[entry["dtype"]], tuple(entry["shape"]), first, end)
        for name, entry in zip(names, map(entries.get, names), strict=True)
        for first, end in [entry["data_offsets"]]
    }


class _Tensors(Mapping[str, StoredTensor]):
    def __init__(self, layout: Layout, path: str, start: int) -> None:
        self._layout, self._path, self._start = layout, path, start

    def __len__(self) -> int:
        return len(self._layout)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout)

    def __getitem__(self, name: str) -> StoredTensor:
        dtype, shape, first, end = self._layout[name]
        place = self._path, self._start + first
        if dtype.startswith("packed"):
            return StoredTensor(dtype, shape, lambda: read_region(*place, "u1", end - first))
        return StoredTensor(dtype, shape, place)
