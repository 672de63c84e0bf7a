"""What each of a chunk's clients carries from step to step, as rows of tensors for them all."""

import copy
from typing import Any

import torch
from torch import Tensor

from fedcore import structure
from fedcore.torch.vectorising import has_axis


class Rows:
    """A nest for each client. `members` are some of them, or None for everyone.

    Tensors with an axis have a row for each client, or one for all. The other leaves, and the
    structure, are the same for all who have taken as many `steps`.
    """

    def __init__(self, first: Any, count: int) -> None:
        self._count = count
        self._tensors: dict[Any, Tensor] = {}
        self._forms: dict[int, Any] = {}
        # The paths of the tensors that have all rows, and share no memory.
        self._writable: set[Any] = set()
        self.put(None, first)

    def get(self, members: Tensor | None, steps: int = 0) -> Any:
        """A tensor with a row for each of them may be written to."""

        def leaf(path: Any, noted: Any) -> Any:
            if noted is ...:
                return taken(self._tensors[path], members)
            return noted.clone() if isinstance(noted, torch.Tensor) else copy.copy(noted)

        form = self._forms[steps]
        flat = [leaf(*pair) for pair in structure.flatten_with_path(form)]
        return structure.pack_sequence_as(form, flat)

    def put(self, members: Tensor | None, nest: Any, steps: int = 0) -> None:
        if members is None:
            self._forms.clear()
            self._writable.clear()
        self._forms[steps] = structure.map_structure(lambda x: ... if has_axis(x) else x, nest)
        for path, leaf in structure.flatten_with_path(nest):
            if not has_axis(leaf):
                continue
            if members is None:
                self._tensors[path] = leaf
                continue
            if path not in self._writable:
                old = self._tensors.get(path, leaf[:1])
                self._tensors[path] = old.expand(self._count, *old.shape[1:]).clone()
                self._writable.add(path)
            self._tensors[path].index_copy_(0, members, leaf.expand(len(members), *leaf.shape[1:]))


def taken(tensor: Tensor | None, members: Tensor | None) -> Tensor:
    """Their rows, or the one that they share."""
    if tensor is None or members is None or (len(tensor) == 1 and len(members) > 1):
        return tensor
    return tensor.clone() if len(tensor) == 1 else tensor.index_select(0, members)
