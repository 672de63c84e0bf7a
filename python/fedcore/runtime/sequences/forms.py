"""The element type of a sequence, with all that is worked out from it kept for the next one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from fedcore import structure
from fedcore.types import SequenceType, TensorType

_flat: weakref.WeakValueDictionary[tuple[TensorType, ...], Form] = weakref.WeakValueDictionary()


class Form:
    """A nest of `TensorType`s. A language's subclass has a nest of its own specs."""

    is_dense = True

    def __init__(self, example: Any) -> None:
        self.example = example
        # The links that take such a sequence to a sequence type, which are mostly none.
        self.conversions: dict[SequenceType, Any] = {}

    @staticmethod
    def of_tensors(components: Iterable[TensorType]) -> Form:
        """Those in a tuple. Equal ones are one object."""
        key = tuple(components)
        return _flat.get(key) or _flat.setdefault(key, Form(key))

    def __reduce__(self) -> tuple[Any, ...]:
        return Form, (self.example,)

    @functools.cached_property
    def components(self) -> tuple[TensorType, ...]:
        """Its tensors, in a dataset's order."""
        return tuple(structure.flatten(self.example))

    @functools.cached_property
    def kind(self) -> SequenceType:
        return SequenceType(self.example)

    @functools.cached_property
    def flat_kind(self) -> SequenceType:
        """The type of a sequence of the same tensors in a tuple."""
        return SequenceType(self.components)

    @functools.cached_property
    def batched(self) -> Form:
        def batch(row: Any) -> TensorType:
            return TensorType(row.dtype, (None, *row.shape))

        return Form(structure.map_structure(batch, self.example))
