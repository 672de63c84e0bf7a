"""Which parts of a batch are a module's arguments, and which are its labels."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedcore import checks
from fedcore.learning.model import label_key
from fedcore.torch import made_up
from fedcore.types import Type, containers, nests
from fedcore.types.nests import Where


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    labels: Any


class BatchForm:
    """That of the elements of one type, for one module."""

    def __init__(self, element: Type, module: torch.nn.Module) -> None:
        for path, kind in nests.leaves(element):
            made_up.check_numeric(kind, Where("input_spec", path))
        self.element = element
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:  # TorchScript has none.
            parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        # Defaults and annotations may be anything, which a Ray worker need not get.
        self._signature = inspect.Signature(
            [
                x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else None)
                for x in parameters
            ]
        )
        self._answers: dict[tuple[int, tuple[str, ...]], bool] = {}
        count = len(nests.leaf_types(element))
        args, kwargs, _ = self.call([_Place(place) for place in range(count)])
        if not count or not self._takes(len(args), tuple(kwargs)):
            expected = f"batches of inputs and labels, where the inputs suit {self._signature}"
            raise checks.invalid("input_spec", expected, element)
        self._first_input = _first_place([*args, *kwargs.values()])

    def rows(self, shapes: Sequence[Sequence[int]]) -> int:
        """The number of examples in a batch whose leaves have these shapes."""
        return shape[0] if (shape := shapes[self._first_input]) else 1

    def call(self, leaves: Sequence[Tensor]) -> Call:
        batch = nests.pack_result(self.element, iter(leaves))
        names, items = containers.fields(batch) or ((None,), (batch,))
        key = label_key(names)
        if key is None and len(items) > 1 and not isinstance(batch, Mapping):
            *inputs, labels = items
            return Call(*self._arguments(*inputs), labels)
        if key is None:
            return Call(*self._arguments(batch), batch)
        named: dict[Any, Any] = dict(zip(names, items, strict=True))
        labels = named.pop(key)
        if len(named) == 1 and ("x" in named or not self._takes(0, tuple(named))):
            return Call(*self._arguments(*named.values()), labels)
        # A Hugging Face model then computes its own loss.
        if "labels" in self._signature.parameters:
            named["labels"] = labels
        return Call(*self._arguments(named), labels)

    def _arguments(self, *inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """A lone mapping or tuple is spread over the parameters, if that is how they are."""
        if len(inputs) == 1:
            (only,) = inputs
            if isinstance(only, Mapping) and self._takes(0, tuple(only)):
                return (), only
            if type(only) in (tuple, list) and len(only) > 1 and self._takes(len(only), ()):
                return only, {}
        return inputs, {}

    def _takes(self, count: int, names: tuple[str, ...]) -> bool:
        if (count, names) not in self._answers:
            try:
                self._signature.bind(*range(count), **dict.fromkeys(names))
            except TypeError:
                self._answers[count, names] = False
            else:
                self._answers[count, names] = True
        return self._answers[count, names]


class _Place(int):
    """Stands for the leaf at that place."""


def _first_place(value: Any) -> int:
    found = containers.fields(value)
    return int(value) if found is None else min(map(_first_place, found[1]), default=0)
