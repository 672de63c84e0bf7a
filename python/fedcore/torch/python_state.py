"""Notices and undoes changes to some Python objects, such as a counter on a module."""

import collections
import gc
import operator
import pickle
import random
from collections.abc import Iterable
from typing import Any

import torch

from fedcore.torch import internals

_CONTAINERS = (dict, list, set, frozenset, tuple, collections.deque)
# Larger tensors are trusted to count the writes to them.
_MOST_COMPARED = 4096


class Watch:
    """`objects` must include whatever mutable objects they hold."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._holders: list[Any] = []
        self._tensors, self._opaque = [], []
        for item in objects:
            if isinstance(item, torch.Tensor):
                self._tensors.append(item)
            elif isinstance(item, _CONTAINERS) or callable(item) or _is_written_in_python(item):
                self._holders += [item, vars(item)] if hasattr(item, "__dict__") else [item]
            else:
                self._opaque.append(item)
        self._held, self._marks = gc.get_referents(*self._holders), self._current_marks()
        plain = (x for x in self._holders if type(x) in (dict, collections.OrderedDict, list))
        self._first = [(x, x.copy(), gc.get_referents(x)) for x in plain]
        small = (x for x in self._tensors if x.layout == torch.strided and not x.is_meta)
        self._copies = [(x, x.detach().clone()) for x in small if x.numel() <= _MOST_COMPARED]

    def has_changed(self) -> bool:
        return (
            not _are_same(gc.get_referents(*self._holders), self._held)
            or self._current_marks() != self._marks
            or not all(torch.equal(*pair) for pair in self._copies)
        )

    def undo(self) -> bool:
        """Puts attributes, lists and dicts back. Says whether all is then as it was."""
        if not self.has_changed():
            return True
        for holder, first, held in self._first:
            if (holder or first) and not _are_same(gc.get_referents(holder), held):
                holder.clear()
                holder.extend(first) if isinstance(holder, list) else holder.update(first)
        return not self.has_changed()

    def _current_marks(self) -> list[object]:
        return [*map(internals.writes_to, self._tensors), *map(_contents, self._opaque)]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_written_in_python(item: object) -> bool:
    has_fields = hasattr(item, "__dict__") or hasattr(type(item), "__slots__")
    return has_fields and not isinstance(item, random.Random)


def _contents(item: object) -> object:
    if isinstance(item, torch.Generator):
        return item.get_state().numpy().tobytes()
    try:
        return pickle.dumps(item)
    except Exception:
        # What cannot be seen into always counts as changed.
        return object()
