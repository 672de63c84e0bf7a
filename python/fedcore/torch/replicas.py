"""Copies of a user's module, for threads to work on. They share its frozen weights."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedcore import checks
from fedcore.torch import closures, internals, namespace, weights
from fedcore.torch.batches import BatchForm
from fedcore.torch.metrics import Metrics
from fedcore.torch.python_state import Watch
from fedcore.types import Type

# Each replica has its own copy of a buffer up to this size, whether or not it is known to move.
_SMALL_BUFFER_BYTES = 1 << 16


class Forward(NamedTuple):
    loss: Tensor
    outputs: Any
    labels: Any


class _Parts(NamedTuple):
    """All that may refer to a module, or to its flat weights."""

    module: torch.nn.Module
    loss: Callable[..., Any]
    functions: dict[str, Callable[..., Any]]
    weights: list[Tensor]

    def copied(self) -> tuple["_Parts", list[Any]]:
        """A copy whose weights are empty, and all the other objects that were made for it."""
        empty = {id(x): _like(x, x.new_empty(0)) for x in self.weights}
        memo: dict[int, Any] = dict(empty)
        for part in self.module.modules():
            # `weight_norm` leaves such a tensor, which `deepcopy` refuses.
            for value in vars(part).values():
                if isinstance(value, torch.Tensor) and not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
        made: list[Any] = copy.deepcopy(list(self), memo)
        objects = [item for key, item in memo.items() if key != id(memo) and key not in empty]
        closures.rebind(objects, memo)
        # TorchScript copies its weights for itself.
        pairs = zip(*map(internals.stores_of, (self.module, made[0])), strict=True)
        for (_, old, key), (_, new, _) in pairs:
            new[key] = empty.get(id(old[key]), new[key])
        return _Parts(*made), objects


class Blueprint:
    """A module without its weights' values, with its loss and metrics.

    Weights are flat: the trainable ones and then the others, each sorted by name.
    """

    def __init__(
        self, module: torch.nn.Module, loss: Callable[..., Any], metrics: Metrics, element: Type
    ) -> None:
        trainable, others = weights.weights_of(module)
        named = {**trainable, **others}
        self.names, self.trainable_count = [*sorted(trainable), *sorted(others)], len(trainable)
        # The places of the trainable weights, in the order of `module.parameters()`.
        self.parameter_order = list(map(self.names.index, trainable))
        self.device, self.form = weights.device_of(named), BatchForm(element, module)
        self.library, self.metrics = namespace.on_device(self.device), metrics
        flat = [named[name] for name in self.names]
        self.layouts = [torch.empty_like(tensor, device="meta") for tensor in flat]
        self.hooks = list(map(internals.gradient_hooks, flat))
        self._small_buffers = {
            place
            for place, tensor in enumerate(flat)
            if not isinstance(tensor, torch.nn.Parameter) and tensor.nbytes <= _SMALL_BUFFER_BYTES
        }
        # The places of the non-trainable weights that training moves.
        self.moving: Sequence[int] = ()
        self.writes_inputs = False
        try:
            self.parts = _Parts(module, loss, metrics.functions, flat).copied()[0]
        except (TypeError, RuntimeError) as error:
            expected = "a module and a loss that copy.deepcopy can copy"
            raise checks.mismatch("module", expected, f"the error {str(error)!r}") from error
        # Those that it was given may hold the user's module.
        metrics.functions = self.parts.functions
        self._idle: dict[bool, list[Replica]] = {False: [], True: []}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": {False: [], True: []}}

    @property
    def trainable_layouts(self) -> list[Tensor]:
        return self.layouts[: self.trainable_count]

    def stand_ins(self) -> list[Tensor]:
        """New trainable parameters of zeros, on the host."""
        pairs = zip(self.parts.weights, self.trainable_layouts, strict=False)
        return [_like(own, torch.zeros_like(layout, device="cpu")) for own, layout in pairs]

    def private_places(self) -> set[int]:
        return {*range(self.trainable_count), *self.moving, *self._small_buffers}

    @contextlib.contextmanager
    def replica(self, training: bool) -> Iterator["Replica"]:
        """One that no other thread has, and whose Python state is the first."""
        try:
            replica = self._idle[training].pop()
        except IndexError:
            replica = Replica(self, training, self.private_places())
        yield replica
        if replica.watch.undo():
            self._idle[training].append(replica)


def _like(weight: Tensor, value: Tensor) -> Tensor:
    """`value` as a weight of the same class, with the attributes that its user gave it."""
    if isinstance(weight, torch.nn.Parameter):
        value = torch.nn.Parameter(value, weight.requires_grad)
    value.__dict__.update(vars(weight))
    return value


class Replica:
    """It has its own memory for the weights at the `private` places."""

    def __init__(self, blueprint: Blueprint, training: bool, private: Collection[int]) -> None:
        self._blueprint = blueprint
        (self.module, self._loss, functions, self.weights), objects = blueprint.parts.copied()
        self.metrics = blueprint.metrics.for_replica(functions, blueprint.device)
        self.trainable = self.weights[: blueprint.trainable_count]
        self._private = sorted(private)
        self._shared = [place for place in range(len(self.weights)) if place not in private]
        self._loaded: Sequence[Tensor] | None = None
        for place in self._private:
            own = torch.empty_like(blueprint.layouts[place], device=blueprint.device)
            self.weights[place].data = own
        for tensor, hooks in zip(self.weights, blueprint.hooks, strict=True):
            for hook in hooks:
                tensor.register_hook(hook)
        places = {id(tensor): place for place, tensor in enumerate(self.weights)}
        self._stores = [
            (store, key, places[id(store[key])])
            for _, store, key in internals.stores_of(self.module)
            if id(store[key]) in places
        ]
        self._fixed_stores = [x for x in self._stores if x[2] >= blueprint.trainable_count]
        _set_mode(self.module, training)
        for part in filter(internals.is_batch_norm, self.module.modules()):
            part.forward = functools.partial(_normalized, part, part.forward)
        self.watch = Watch(objects)

    def load(self, flat: Sequence[Tensor]) -> None:
        """Makes these its weights."""
        with torch.no_grad():
            if self._private:
                own = [self.weights[place] for place in self._private]
                internals.copy_all(own, [flat[place] for place in self._private])
            for place in self._shared if flat is not self._loaded else ():
                self.weights[place].data = flat[place]
        self._loaded, self._writes = flat, self._shared_writes()

    def unload(self) -> dict[int, Tensor]:
        """By place, what the non-trainable weights are now. Only the moving ones may differ."""
        now, moving = self.put_back(), self._blueprint.moving
        assert self._loaded is not None
        pairs = zip(self._shared, self._writes, self._shared_writes(), strict=True)
        moved = [place for place, before, after in pairs if before != after]
        if self.module.training:
            moved += (
                place
                for place, tensor in now.items()
                if place not in moving
                and (tensor is not self.weights[place] or place in self._private)
                and not are_equal(tensor, self._loaded[place])
            )
        if moved:
            raise checks.invalid(
                f"module, {self._blueprint.names[moved[0]]}",
                "a weight that training moves on any data, or never",
                "that it moved only on some",
                "To average it, write to it in every step. To keep it at the client, make it a "
                "buffer with persistent=False.",
            )
        return now

    def put_back(self) -> dict[int, Tensor]:
        """Undoes any `self.buffer = ...`. Gives what each non-trainable weight was before that."""
        now = {}
        for store, key, place in self._fixed_stores:
            if store[key] is not self.weights[place] or place not in now:
                now[place], store[key] = store[key], self.weights[place]
        return now

    def _shared_writes(self) -> list[int]:
        return [internals.writes_to(self.weights[place]) for place in self._shared]

    @contextlib.contextmanager
    def holding(self, flat: list[Tensor]) -> Iterator[None]:
        """The module has these very tensors. Any that it replaces are then replaced in `flat`."""
        given = list(flat)
        for store, key, place in self._stores:
            store[key] = given[place]
        try:
            yield
        finally:
            for store, key, place in self._stores:
                if store[key] is not given[place]:
                    flat[place] = store[key]
                store[key] = self.weights[place]

    def forward(self, leaves: Sequence[Tensor]) -> Forward:
        args, kwargs, labels = self._blueprint.form.call(leaves)
        outputs = self.module(*args, **kwargs)
        loss = self._loss(outputs, labels)
        if not isinstance(loss, torch.Tensor):
            raise checks.mismatch("loss", "a function that gives a tensor", checks.brief(loss))
        return Forward(loss.mean() if loss.ndim else loss, outputs, labels)


def _set_mode(module: torch.nn.Module, training: bool) -> None:
    """Parts that are in eval mode inside a module in training mode were put so on purpose."""
    left = [part for part in module.modules() if module.training and not part.training]
    module.train(training)
    for part in left:
        part.training = False


def _normalized(layer: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A client's last batch may have one value for each channel, which PyTorch cannot train on.

    That is normalized by the running statistics, and does not move them.
    """
    shape: Sequence[int] = getattr(args[0], "shape", ()) if args else ()
    if not (layer.training and len(shape) > 1 and args[0].numel() == shape[1]):
        return forward(*args, **kwargs)
    layer.training = False
    try:
        return forward(*args, **kwargs)
    finally:
        layer.training = True


def are_equal(first: Tensor, second: Tensor) -> bool:
    """NaN equals itself."""
    return first.is_meta or (
        torch.equal(first, second)
        or (first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True))
    )
