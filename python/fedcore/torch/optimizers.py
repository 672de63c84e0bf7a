"""The clients' optimizers, for one client and for several in lockstep."""

import abc
import collections
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fedcore import checks, structure
from fedcore.torch import internals, vectorising

# Sets each parameter's `grad`, and gives the loss.
Closure: TypeAlias = Callable[[], Tensor]
# From a state, and flat weights and gradients, to the state and the weights.
Step: TypeAlias = Callable[[Any, Sequence[Tensor], Sequence[Tensor | None], int], tuple[Any, Any]]

# Each of these treats every number of a parameter alone, so many clients' can be one parameter.
_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in (
        *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
        *("Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD"),
    )
)


class Stepper(abc.ABC):
    """An optimizer with a round's hyperparameters. `parameters` are a replica's flat ones."""

    @property
    def repeats_steps(self) -> bool:
        """Whether it may call a closure several times, as L-BFGS does."""
        return False

    @abc.abstractmethod
    def alone(self, parameters: Sequence[Tensor]) -> Callable[[Closure], object]:
        """A function that takes one client's next step, in place."""

    @abc.abstractmethod
    def together(self, parameters: Sequence[Tensor]) -> tuple[Any, Step]:
        """The first state, and a step of so many clients.

        Tensors have a first axis of those clients, or of 1 for all, and a step may write to those
        of the first sort. A state's other leaves must follow from the number of steps.
        """


@dataclasses.dataclass(frozen=True)
class Descent(Stepper):
    """Plain SGD, without a temporary tensor."""

    rate: float

    def alone(self, parameters: Sequence[Tensor]) -> Callable[[Closure], object]:
        def step(closure: Closure) -> None:
            closure()
            with torch.no_grad():
                for parameter in parameters:
                    if parameter.grad is not None:
                        parameter.add_(parameter.grad, alpha=-self.rate)

        return step

    def together(self, parameters: Sequence[Tensor]) -> tuple[Any, Step]:
        def descend(weight: Tensor, gradient: Tensor | None, count: int) -> Tensor:
            if gradient is None:
                return weight
            if len(weight) == count:
                return weight.add_(gradient, alpha=-self.rate)
            return torch.add(weight, gradient, alpha=-self.rate)

        return (), lambda state, flat, gradients, count: (
            state,
            [descend(*pair, count) for pair in zip(flat, gradients, strict=True)],
        )


@dataclasses.dataclass(frozen=True)
class Pure(Stepper):
    """One of `learning.optimizers`, or a user's like them, with its first state."""

    optimizer: Any
    first: Any

    def alone(self, parameters: Sequence[Tensor]) -> Callable[[Closure], object]:
        # A user's optimizer may work in place.
        state = structure.map_structure(_cloned, self.first)

        def step(closure: Closure) -> None:
            nonlocal state
            closure()
            gradients = tuple(None if x.grad is None else x.grad.to_dense() for x in parameters)
            with torch.no_grad():
                # A state may keep the weights that it is given.
                given = tuple(x.detach().clone() for x in parameters)
                state, stepped = self.optimizer.next(state, given, gradients)
                internals.copy_all(list(parameters), list(stepped))

        return step

    def together(self, parameters: Sequence[Tensor]) -> tuple[Any, Step]:
        def step(state: Any, flat: Sequence[Any], gradients: Sequence[Any], count: int) -> Any:
            arguments = state, tuple(flat), tuple(gradients)
            return vectorising.over_clients(self.optimizer.next, arguments, count)

        return structure.map_structure(_with_axis, self.first), step


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _with_axis(leaf: Any) -> Any:
    return leaf[None] if isinstance(leaf, torch.Tensor) else leaf


class Factory:
    """A user's function from a list of parameters to a `torch.optim` optimizer."""

    def __init__(
        self,
        function: Callable[..., Any],
        argument: str,
        order: Sequence[int],
        originals: Sequence[Tensor],
        stand_ins: Sequence[Tensor],
    ) -> None:
        """`originals` are the flat weights of the user's module, which the function may name."""
        self._function, self._argument, self._order = function, argument, order
        made = function([stand_ins[place] for place in order])
        if not isinstance(made, torch.optim.Optimizer):
            expected = "a function from parameters to a torch.optim optimizer"
            raise checks.mismatch(argument, expected, f"one that gives {checks.brief(made)}")
        named = {id(x) for group in made.param_groups for x in group["params"]}
        self._originals = [(x, place) for place, x in enumerate(originals) if id(x) in named]
        if self.make(stand_ins) is made:
            advice = "Make it inside the function."
            raise checks.invalid(argument, "a new optimizer from each call", "the same", advice)
        closure = inspect.signature(made.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.name = type(made).__name__
        self.is_elementwise = (
            type(made) in _ELEMENTWISE
            and "step" not in vars(made)
            and not internals.has_step_hooks(made)
        )
        rates = (group.get("lr") for group in made.param_groups)
        self._rate = next((float(rate) for rate in rates if rate), 0.0)
        self.hparams: dict[str, Any] = collections.OrderedDict()
        if made.param_groups[0].get("lr") is not None:
            self.hparams["learning_rate"] = self._rate

    def make(self, parameters: Sequence[Tensor], rate: float | None = None) -> Any:
        """The groups' rates keep their proportions."""
        made = self._function([parameters[place] for place in self._order])
        places = {id(x): place for x, place in self._originals}
        places.update((id(x), place) for place, x in enumerate(parameters))
        for group in made.param_groups:
            if not places.keys() >= set(map(id, group["params"])):
                expected = "an optimizer of the parameters that it is given"
                raise checks.invalid(self._argument, expected, "one of other tensors")
            pairs = [(x, places[id(x)]) for x in group["params"]]
            pairs = [(x, parameters[place]) for x, place in pairs if place < len(parameters)]
            group["params"] = [own for _, own in pairs]
            made.state.update({own: made.state.pop(x) for x, own in pairs if x in made.state})
            # A state holds the rate in single precision.
            if rate is not None and np.float32(rate) != np.float32(self._rate):
                group["lr"] = group["lr"] * (rate / self._rate) if self._rate else rate
        return made


@dataclasses.dataclass(frozen=True)
class Native(Stepper):
    """One of `torch.optim`'s, which is made anew for each client."""

    factory: Factory
    rate: float | None

    @property
    def repeats_steps(self) -> bool:
        return self.factory.needs_closure

    def alone(self, parameters: Sequence[Tensor]) -> Callable[[Closure], object]:
        made = self.factory.make(parameters, self.rate)
        if self.factory.needs_closure:
            return made.step
        return lambda closure: (closure(), made.step())

    def together(self, parameters: Sequence[Tensor]) -> tuple[Any, Step]:
        made = self.factory.make(parameters, self.rate)
        places = {id(x): place for place, x in enumerate(parameters)}
        groups = [[places[id(x)] for x in group["params"]] for group in made.param_groups]
        first = [_slots_with_axis(made.state.get(x, {})) for x in parameters]

        def step(state: Any, flat: Sequence[Any], gradients: Sequence[Any], count: int) -> Any:
            state, flat, gradients = vectorising.for_each((state, flat, gradients), count)
            for weight, gradient in zip(flat, gradients, strict=True):
                weight.grad = gradient
            for group, own in zip(made.param_groups, groups, strict=True):
                group["params"] = [flat[place] for place in own]
            made.state = collections.defaultdict(dict, zip(flat, state, strict=True))
            made.step()
            return [made.state[weight] for weight in flat], [x.detach() for x in flat]

        return first, step


def _slots_with_axis(slots: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x if name == "step" else _with_axis(x) for name, x in slots.items()}
