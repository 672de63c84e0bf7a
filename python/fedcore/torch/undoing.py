"""Undoes what a run on made-up values writes to a user's tensors, such as a module's weights."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fedcore.torch import internals
from fedcore.torch.replicas import are_equal

# A larger tensor that is no parameter is taken for data, which is only read.
_MOST_BYTES = 1 << 26


@contextlib.contextmanager
def writes_undone() -> Iterator[None]:
    """The older tensors that this thread uses in the block get their values and gradients back."""
    saving = _Saving()
    try:
        with saving:
            yield
    finally:
        # Of two views of one memory, the one that was seen first has the older values.
        for tensor, memory, values, gradient in reversed(saving.saved.values()):
            if not are_equal(memory, values):
                with torch.inference_mode(), contextlib.suppress(RuntimeError):  # A broadcast view.
                    memory.copy_(values)
            if tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory
            tensor.grad = gradient


class _Saving(torch.overrides.TorchFunctionMode):
    """Copies a tensor when a function first gets it, unless another function made its memory."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[int, tuple[Tensor, Tensor, Tensor, Tensor | None]] = {}
        # By storage. A module that is built in the block, and kept, must keep its first values.
        self._is_new: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        # By id. A result that is a view was saved with its base.
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _plain_tensors([args, list((kwargs or {}).values())]):
            is_new = self._is_new.setdefault(tensor.untyped_storage(), False)
            is_data = type(tensor) is torch.Tensor and tensor.nbytes > _MOST_BYTES
            is_known = id(tensor) in self.saved or id(tensor) in self._results
            if not (is_new or is_data or is_known) and tensor.is_leaf:
                with internals.outside_transforms(), torch.inference_mode(False):
                    gradient = None if tensor.grad is None else tensor.grad.clone()
                    self.saved[id(tensor)] = tensor, tensor.data, tensor.data.clone(), gradient
        result = func(*args, **(kwargs or {}))
        for tensor in _plain_tensors(result):
            self._is_new.setdefault(tensor.untyped_storage(), True)
            self._results[id(tensor)] = tensor
        return result


def _plain_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _plain_tensors(item)
    elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        is_odd = value.is_meta or value.is_nested or value.is_quantized
        if not (is_odd or internals.is_transformed(value)):
            yield value
