"""`vmap` on nests whose tensors have a first axis of the clients, or of 1 for all of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedcore import structure
from fedcore.torch import internals, randomness


def has_axis(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0


class _Result:
    """Takes a nest out of a transform, which passes only tensors."""

    def tensors_of(self, nest: Any) -> list[Tensor]:
        self._nest, self._flat = nest, structure.flatten(nest)
        return [x for x in self._flat if isinstance(x, torch.Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        new = iter(tensors)
        flat = [next(new) if isinstance(x, torch.Tensor) else x for x in self._flat]
        return structure.pack_sequence_as(self._nest, flat)


def over_clients(function: Callable[..., Any], arguments: Sequence[Any], count: int) -> Any:
    """Leaves that are no tensors pass in and out as they are."""
    _register()
    given, result = structure.flatten(arguments), _Result()
    own = [place for place, x in enumerate(given) if has_axis(x) and len(x) == count]
    flat = [x[0] if has_axis(x) and len(x) != count else x for x in given]

    def of_one(*tensors: Tensor) -> list[Tensor]:
        for place, tensor in zip(own, tensors, strict=True):
            flat[place] = tensor
        return result.tensors_of(function(*structure.pack_sequence_as(arguments, flat)))

    return result.with_tensors(torch.func.vmap(of_one)(*(given[place] for place in own)))


def with_autograd(function: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> Any:
    """`function(tensors)`, which may differentiate with respect to them, also under `vmap`."""
    result = _Result()

    def watched(*given: Tensor) -> tuple[Tensor, list[Tensor]]:
        return given[0], result.tensors_of(function(list(given)))

    return result.with_tensors(torch.func.vjp(watched, *tensors, has_aux=True)[2])


def for_each(nest: Any, count: int) -> Any:
    """With contiguous tensors that have a row for each client."""

    def widened(leaf: Any) -> Any:
        return leaf.expand(count, *leaf.shape[1:]).contiguous() if has_axis(leaf) else leaf

    return structure.map_structure(widened, nest)


def _embedding(proceed: Any, table: Tensor, indices: Tensor, *args: Any) -> Tensor:
    """`vmap` joins the clients' tables, so a bad index would read another client's row."""
    if randomness.is_under_vmap():
        proceed(torch.empty(len(table), 1, device=table.device), indices)
    return proceed(table, indices, *args)


def _attention(proceed: Any, *args: Any, **kwargs: Any) -> Tensor:
    attend = internals.attention_by_products if randomness.is_under_vmap() else proceed
    return attend(*args, **kwargs)


@functools.cache
def _register() -> None:
    internals.intercept("embedding.default", _embedding)
    internals.intercept("scaled_dot_product_attention.default", _attention)
