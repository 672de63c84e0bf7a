"""A module's weights by name: its parameters, and the buffers in its `state_dict`."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore import checks
from fedcore.runtime.values import frozen
from fedcore.torch import internals, namespace
from fedcore.types import TensorType, arrays, containers, nests
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def weights_of(module: torch.nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The trainable ones and the rest, in the module's order. A tied weight has its first name."""
    unnamed = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    unnamed.update(map(id, parameters := list(module.parameters())))
    trained = {id(tensor) for tensor in parameters if tensor.requires_grad}
    trainable, others = (collections.OrderedDict[str, Tensor]() for _ in range(2))
    for name, store, key in internals.stores_of(module):
        if id(tensor := store[key]) not in unnamed:
            continue
        unnamed.remove(id(tensor))
        if torch.nn.parameter.is_lazy(tensor):
            advice = "Call the module on a batch first."
            raise checks.invalid(f"module, {name}", "a weight with a shape", "a lazy one", advice)
        # Any other, such as a sparse or quantized one, stays a constant of the module.
        if type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_quantized:
            (trainable if id(tensor) in trained else others)[name] = tensor
        elif id(tensor) in trained:
            found = f"a {type(tensor).__name__} with the layout {tensor.layout}"
            raise checks.invalid(f"module, {name}", "a plain, dense parameter", found)
    return trainable, others


def device_of(weights: Mapping[str, Tensor]) -> torch.device:
    names = {tensor.device: name for name, tensor in weights.items()}
    if len(names) > 1:
        found = " and ".join(f"{name} on {device}" for device, name in names.items())
        raise checks.invalid("module", "weights on one device", found)
    return next(iter(names), torch.device("cpu"))


def type_of(tensor: Tensor) -> TensorType:
    return TensorType(namespace.numpy_dtype(tensor.dtype), tensor.shape)


def snapshot(tensor: Tensor) -> Array:
    """A copy, which is frozen if it is large, so that states share it."""
    array = frozen.freeze(namespace.namespace_of(tensor).to_host(tensor))
    return array if frozen.is_frozen(array) else np.array(array, order="C")


def assign_weights(weights: Any, module: torch.nn.Module) -> None:
    """All or none. They go by name alone, so it does not matter which the module has frozen."""
    where, given = Where("assign_weights_to"), dict[Any, Any]()
    for part in weights:
        names, values = containers.fields(part) or ((None,), (part,))
        if None in names:
            raise where.mismatch("weights with names, as from_torch gives", checks.brief(part))
        given.update(zip(names, values, strict=True))
    own = {name: tensor for part in weights_of(module) for name, tensor in part.items()}
    if odd := sorted(own.keys() ^ given.keys(), key=str):
        found = "no " if odd[0] in own else "also "
        raise checks.invalid(where, "the module's weights", found + checks.brief(odd[0]))
    converted = [_like(tensor, given[name], where.field(name)) for name, tensor in own.items()]
    with torch.no_grad():
        for tensor, value in zip(own.values(), converted, strict=True):
            tensor.copy_(value)


def _like(tensor: Tensor, value: Any, where: Where) -> Tensor:
    if not isinstance(value, torch.Tensor):
        array = arrays.to_array(value, type_of(tensor), where)
        value = namespace.on_device(torch.device("cpu")).from_host(array)
    nests.check_assignable(type_of(tensor), type_of(value), where)
    return value
