"""PyTorch, on one device, under the names that formulas use."""

import functools
from typing import Any

import array_api_compat.torch
import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from fedcore.arrays.namespace import Namespace
from fedcore.runtime.values import frozen
from fedcore.types import tensors
from fedcore.types.arrays import Array


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> tensors.DType:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


@functools.cache
def _torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


class _Torch(Namespace):
    def __init__(self, device: torch.device) -> None:
        super().__init__(array_api_compat.torch)
        self.device, self._is_host = device, device.type == "cpu"

    def __reduce__(self) -> tuple[Any, ...]:
        return on_device, (self.device,)

    def native(self, dtype: Any) -> torch.dtype:
        return _torch_dtype(dtype)

    def dtype(self, x: Tensor) -> tensors.DType:
        return numpy_dtype(x.dtype) if isinstance(x, torch.Tensor) else super().dtype(x)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def from_host(self, array: Array) -> Tensor:
        if self._is_host:
            return _on_host(array)
        return frozen.once(array, self.device, lambda: _on_host(array).to(self.device))

    def to_host(self, x: Tensor) -> Array:
        if x.dtype is torch.bfloat16:
            return x.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
        return x.numpy(force=True)

    def sum(self, x: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
        native = x.dtype if dtype is None else self.native(dtype)
        return x.to(native) if axis == () else torch.sum(x, axis, keepdims, dtype=native)

    def astype(self, x: Tensor, dtype: Any) -> Tensor:
        own: Tensor = self.asarray(x)
        return own.to(self.native(dtype))


def _on_host(array: Array) -> Tensor:
    if min(array.strides, default=0) < 0:
        array = array.copy()
    # PyTorch takes no bfloat16 from NumPy, and warns of an array that is read-only.
    if array.dtype.type is ml_dtypes.bfloat16:
        return _on_host(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))


class _Writable:
    def __init__(self, array: Array) -> None:
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
        self._owner = array


@functools.cache
def on_device(device: torch.device) -> Namespace:
    return _Torch(device)


def namespace_of(value: object) -> Namespace:
    return on_device(getattr(value, "device", None) or torch.device("cpu"))
