"""Pickles what the runtime holds, with large arrays kept apart so that Ray need not copy them."""

import dataclasses
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray import cloudpickle

from fedcore.backends.ray.travel import CannotTravelError, Recipe, is_tensorflow_loaded
from fedcore.runtime.sequences.forms import Form
from fedcore.types.arrays import Array

_MIN_SEPARATE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Parcel:
    pickled: bytes
    buffers: list[Array]
    # Whether its arrays are read where Ray holds them, which pins them there and forbids writing.
    in_place: bool
    # Those of the Python functions that its graphs call.
    tokens: list[bytes]
    # Whether a copy may remember its uses, as a seeded random op does. Then it matters which
    # worker runs a client.
    has_state: bool

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(buffer.nbytes for buffer in self.buffers)


@dataclasses.dataclass(frozen=True)
class Call:
    """Unpickles as `function(*arguments)`."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Recipe:
        return self.function, self.arguments


class _Pickler(cloudpickle.CloudPickler):
    keys: Mapping[int, int]
    tokens: list[bytes]
    is_seeded = False

    def persistent_id(self, item: Any) -> int | None:
        return self.keys.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Form):
            # A worker needs the tensors alone, and may not know the containers.
            return Form.of_tensors, (item.components,)
        if is_tensorflow_loaded():
            from fedcore.backends.ray import functions

            if found := functions.recipe_of(item):
                self.tokens += found[1]
                self.is_seeded |= found[2]
                return found[0]
        return super().reducer_override(item)  # type: ignore[no-untyped-call]


def wrap(value: Any, keys: Mapping[int, int] | None = None, *, in_place: bool = False) -> Parcel:
    """`keys` maps the ids of objects that the receiver already has to its keys for them."""
    buffers = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _MIN_SEPARATE_BYTES:
            return True
        buffers.append(np.frombuffer(raw, np.uint8))
        return False

    file = io.BytesIO()
    pickler = _Pickler(file, 5, stays_inside)  # type: ignore[no-untyped-call]
    pickler.keys, pickler.tokens = keys or {}, []
    try:
        pickler.dump(value)  # type: ignore[no-untyped-call]
    except (CannotTravelError, MemoryError):
        raise
    except Exception as error:
        # Users' objects refuse in their own ways.
        raise CannotTravelError(f"it holds something that cannot be pickled ({error})") from error
    has_state = pickler.is_seeded or bool(pickler.tokens)
    return Parcel(file.getvalue(), buffers, in_place, pickler.tokens, has_state)


class _Unpickler(pickle.Unpickler):
    known: Mapping[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.known[key]


def unwrap(parcel: Parcel, known: Mapping[int, Any] | None = None) -> Any:
    buffers = parcel.buffers if parcel.in_place else [item.copy() for item in parcel.buffers]
    unpickler = _Unpickler(io.BytesIO(parcel.pickled), buffers=buffers)
    unpickler.known = known or {}
    try:
        return unpickler.load()
    except (ImportError, AttributeError, ValueError) as error:
        raise CannotTravelError(f"another process cannot load it ({error})") from error
