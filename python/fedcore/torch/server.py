"""One of `torch.optim`'s as the server's optimizer, whose state is a nest of arrays."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore import checks, structure
from fedcore.learning.optimizers import base
from fedcore.torch import namespace
from fedcore.torch.optimizers import Factory
from fedcore.types.arrays import Array

_HOST = namespace.on_device(torch.device("cpu"))


class ServerOptimizer(base.Optimizer[Any, Any, Any]):
    """It is made anew for each step, and given the slots and the groups' settings of the last."""

    def __init__(
        self,
        factory: Factory,
        argument: str,
        names: Sequence[str],
        stand_ins: Callable[[], list[Tensor]],
    ) -> None:
        if factory.needs_closure:
            expected = "an optimizer that needs only a gradient"
            raise checks.invalid(argument, expected, f"{factory.name}, which needs a closure")
        self._factory, self._names, self._stand_ins = factory, names, stand_ins
        # An optimizer makes its slots in its first step.
        made = factory.make(parameters := stand_ins())
        before = list(map(_settings_of, made.param_groups))
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        made.step()
        slots, groups = self._slots(made, parameters), list(map(_settings_of, made.param_groups))
        for path, leaf in structure.flatten_with_path(slots):
            if not isinstance(leaf, torch.Tensor | int | float | None):
                expected = "an optimizer whose state is tensors and numbers"
                raise checks.invalid(argument, expected, f"{checks.brief(leaf)} at {path}")
        self._kinds = structure.map_structure(_kind_of, (groups, slots))
        self._blank = structure.map_structure(lambda x: np.zeros_like(_to_array(x)), slots)
        pairs = zip(groups, before, strict=True)
        self._first_groups = self._as_arrays([{**after, **first} for after, first in pairs])

    def initialize(self, specs: Any) -> Any:
        return collections.OrderedDict(
            self._factory.hparams, step=np.int64(0), groups=self._first_groups, slots=self._blank
        )

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, parameters = base.as_mapping(state), self._stand_ins()
        named = dict(zip(self._names, parameters, strict=True))
        for name, parameter in named.items():
            parameter.data, parameter.grad = (_to_tensor(x[name]) for x in (weights, gradients))
        rate = state.get(base.LEARNING_RATE_KEY)
        made = self._factory.make(parameters, None if rate is None else float(rate))
        if state["step"]:
            stored = state["groups"], state["slots"]
            groups, slots = structure.map_structure(_restored, self._kinds, stored)
            for group, settings in zip(made.param_groups, groups, strict=True):
                group.update(settings)
            made.state.update({named[name]: own for name, own in slots.items()})
        made.step()
        state.update(
            step=state["step"] + 1,
            groups=self._as_arrays(made.param_groups),
            slots=structure.map_structure(_to_array, self._slots(made, parameters)),
        )
        return state, structure.pack_sequence_as(weights, list(map(_HOST.to_host, parameters)))

    def get_hparams(self, state: Any) -> Any:
        return collections.OrderedDict((name, state[name]) for name in self._factory.hparams)

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return base.with_hparams(state, self._factory.hparams, hparams)

    def _slots(self, made: Any, parameters: Sequence[Tensor]) -> dict[str, Mapping[str, Any]]:
        named = zip(self._names, parameters, strict=True)
        return {name: dict(made.state[x]) for name, x in named if made.state.get(x)}

    def _as_arrays(self, groups: Sequence[Mapping[str, Any]]) -> Any:
        pairs = zip(groups, self._kinds[0], strict=True)
        kept = [{name: group[name] for name in names} for group, names in pairs]
        return structure.map_structure(lambda x: np.array(x, np.float64), kept)


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Its numbers. Some optimizers count or adapt in them, and a resumed run compares them."""
    return {
        name: value
        for name, value in group.items()
        if name not in ("lr", "params")
        and all(type(x) in (int, float) for x in structure.flatten(value))
    }


def _kind_of(leaf: Any) -> type:
    return torch.Tensor if isinstance(leaf, torch.Tensor) else type(leaf)


def _to_array(leaf: Any) -> Array:
    if isinstance(leaf, torch.Tensor):
        return _HOST.to_host(leaf)
    return np.asarray(0.0 if leaf is None else leaf)


def _to_tensor(array: Array) -> Tensor:
    return _HOST.from_host(np.array(array))


def _restored(kind: Any, array: Array) -> Any:
    if kind is torch.Tensor:
        return _to_tensor(array)
    value = np.asarray(array).tolist()
    if kind is type(None):
        return None
    return value if kind is int and value % 1 else kind(value)
