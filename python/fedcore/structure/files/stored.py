"""What a reader gives."""

import dataclasses
import json
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fedcore.structure import values

UNSAFE = "torch.load with weights_only=True refuses it, so it is never loaded"
MAX_JSON_BYTES = 256 << 20
# No stream that deflate writes expands by more.
MAX_EXPANSION = 1040


@dataclasses.dataclass
class Contents:
    """Of one file, or of a set of shards."""

    # A mapping, which may hold further containers. `None` if the file is not safe to load.
    tensors: Mapping[Any, Any] | None
    # What the file says about its model, as JSON would hold it.
    config: dict[str, Any] | None = None
    # What in it is never read, and why.
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    # Each verifies some checksums, or raises.
    checks: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    # Only where `tensors` is flat. Two with one and the same object here differ only in values.
    layout: object = None


class StoredTensor:
    """A tensor in a file: the name of its `dtype`, and its `shape`. `np.asarray` reads it."""

    __slots__ = ("_source", "dtype", "shape")

    def __init__(
        self,
        dtype: Any,
        shape: tuple[int, ...],
        source: tuple[str, int] | Callable[[], Iterable[Any]],
    ) -> None:
        """`source` is the path and offset of plain values, or gives them as arrays, in C order."""
        self.dtype, self.shape, self._source = dtype, shape, source

    def __repr__(self) -> str:
        return f"<stored {self.dtype} tensor with shape {list(self.shape)}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy as np

        parts = [part.reshape(-1) for part in self._arrays()] or [np.empty(0, self._numpy_dtype())]
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return np.asarray(whole.reshape(self.shape), dtype)

    def _numpy_dtype(self) -> Any:
        import numpy as np

        if str(self.dtype).startswith(("bfloat", "float8")):
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self.dtype))
        return np.dtype({"string": object}.get(self.dtype, self.dtype))

    def _arrays(self) -> Iterable[Any]:
        if callable(self._source):
            return self._source()
        return read_region(*self._source, self._numpy_dtype(), math.prod(self.shape))

    def _fedcore_pieces(self) -> Iterator[values.Piece]:
        if callable(self._source) or self.dtype not in values.WIDTHS:
            yield from values.joined(self._arrays())
            return
        (path, offset), width = self._source, values.WIDTHS[self.dtype]
        size, step = math.prod(self.shape) * width, values.PIECE_ELEMENTS * width
        for start in range(0, size, step):
            yield self.dtype, (path, offset + start, min(step, size - start))


def read_region(path: str, offset: int, dtype: Any, count: int) -> Iterator[Any]:
    with open(path, "rb") as file:
        file.seek(offset)
        yield from read_stream(file, dtype, count)


def read_stream(file: Any, dtype: Any, count: int) -> Iterator[Any]:
    import numpy as np

    dtype = np.dtype(dtype)
    step = max(min(values.PIECE_ELEMENTS, (64 << 20) // max(dtype.itemsize, 1)), 1)
    for start in range(0, count if dtype.itemsize else 0, step):
        length = min(step, count - start)
        yield np.frombuffer(file.read(length * dtype.itemsize), dtype, length)


def size_of(path: str) -> int:
    # Opening a pipe would wait for ever.
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise ValueError("it is no regular file")
    return status.st_size


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would keep the last of two entries with one name."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it lists {name!r} twice")
        found[name] = value
    return found


def read_json(path: str, **options: Any) -> Any:
    if size_of(path) > MAX_JSON_BYTES:
        raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
    with open(path, "rb") as file:
        # As text, NaN equals itself.
        return json.loads(file.read(), parse_constant=str, **options)
