"""`.gguf`. A quantized tensor has a dtype like `gguf_q8_0`, and the values that it stands for."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedcore import _extras
from fedcore.structure import values
from fedcore.structure.files.stored import Contents, StoredTensor

_PLAIN = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


def read(path: str, size: int) -> Contents:
    gguf = _extras.load("gguf", "gguf", "Reading a .gguf file")

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get(self, offset: int, dtype: Any, count: int = 1, *more: Any, **named: Any) -> Any:
            # Past the end the library reads nothing, for as long as a damaged count tells it to.
            if offset + int(count) * np.dtype(dtype).itemsize > size:
                raise ValueError("it is shorter than its header claims")
            return super()._get(offset, dtype, count, *more, **named)

    reader, tensors = Reader(path), {}
    for tensor in reader.tensors:
        code, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
        if tensor.data.dtype != np.uint8 and (code not in _PLAIN or reader.byte_order != "I"):
            stored = StoredTensor(tensor.data.dtype, shape, functools.partial(tuple, [tensor.data]))
        elif reader.byte_order != "I":
            raise ValueError(f"{tensor.name!r} is packed in another machine's byte order")
        elif code in _PLAIN:
            stored = StoredTensor(_PLAIN[code], shape, (path, tensor.data_offset))
        else:
            rows = functools.partial(_dequantized, gguf, tensor)
            stored = StoredTensor(f"gguf_{code.lower()}", shape, rows)
        tensors[tensor.name] = stored
    config = {
        name: field.contents()
        for name, field in reader.fields.items()
        if not name.startswith(("GGUF.", "split."))
    }
    return Contents(tensors, config)


def _dequantized(gguf: Any, tensor: Any) -> Iterator[Any]:
    rows = tensor.data.reshape(math.prod(tensor.data.shape[:-1]), tensor.data.shape[-1])
    step = max(values.PIECE_ELEMENTS // max(int(tensor.shape[0]), 1), 1)
    for start in range(0, len(rows), step):
        with np.errstate(all="ignore"):
            part = gguf.dequantize(rows[start : start + step], tensor.tensor_type)
        yield part
