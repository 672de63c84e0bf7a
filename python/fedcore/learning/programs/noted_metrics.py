"""An evaluation's metrics as JSON data, so that a resume need not run a round to have them."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcore.arrays.typing import Metrics
from fedcore.program import values


def noted(metrics: Metrics) -> values.JsonData:
    items = values.children(metrics, ())
    if items is not None:
        is_named = isinstance(metrics, Mapping) or any(isinstance(key, str) for key, _ in items)
        if is_named:
            return {"fields": [[str(key), noted(child)] for key, child in items]}
        return {"items": [noted(child) for _, child in items]}
    if metrics is None:
        return None
    array = np.asarray(metrics, object if isinstance(metrics, bytes | str) else None)
    if array.dtype.kind in "OSU":
        texts = (x if isinstance(x, bytes) else str(x).encode() for x in array.flat)
        return {"shape": array.shape, "strings": [text.hex() for text in texts]}
    return {"shape": array.shape, "dtype": array.dtype.name, "bytes": array.tobytes().hex()}


def restored(data: Any) -> Metrics:
    """The metrics, in `OrderedDict`s and tuples."""
    if data is None:
        return None
    if "fields" in data:
        return collections.OrderedDict((key, restored(child)) for key, child in data["fields"])
    if "items" in data:
        return tuple(map(restored, data["items"]))
    if "strings" in data:
        array = np.array(list(map(bytes.fromhex, data["strings"])), object)
    else:
        array = np.frombuffer(bytearray.fromhex(data["bytes"]), data["dtype"])
    return array.reshape(data["shape"])[()]
