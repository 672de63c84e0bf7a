"""A model's own metrics: means of a function's values, and those of torchmetrics."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore import checks, structure
from fedcore.torch import internals, namespace
from fedcore.types.arrays import Array


class Metrics:
    """Totals are flat: the loss's, each function's total and count, and torchmetrics' states."""

    def __init__(self, given: Any) -> None:
        if given is not None and not hasattr(given, "items"):
            raise checks.mismatch("metrics", "a mapping from names to metrics", checks.brief(given))
        self.functions: dict[str, Callable[..., Any]] = {}
        self.stateful: dict[str, Any] = {}
        self.names = [] if given is None else [name for name, _ in given.items()]
        for name, metric in () if given is None else given.items():
            checks.instance(name, str, "metrics, a name")
            checks.function(metric, f"metrics, {name}")
            if _is_stateful(metric):
                self.stateful[name] = _summable(metric, f"metrics, {name}")
            else:
                self.functions[name] = metric
        self.learn_shapes([x for metric in self.stateful.values() for x in _state_of(metric)])

    def learn_shapes(self, states: Sequence[Tensor]) -> None:
        """An update may widen a state, or change its dtype."""
        means = [torch.zeros(())] * (1 + 2 * len(self.functions))
        self._zeros = [*means, *(torch.zeros(x.shape, dtype=_wide(x.dtype)) for x in states)]

    def for_replica(self, functions: dict[str, Any], device: torch.device) -> "Metrics":
        own = copy.copy(self)
        own.functions = functions
        own.stateful = {name: copy.deepcopy(x).to(device) for name, x in self.stateful.items()}
        return own

    def zeros(self, clients: int, device: torch.device) -> list[Tensor]:
        return [x.new_zeros((clients, *x.shape), device=device) for x in self._zeros]

    def of_functions(self, loss: Tensor, outputs: Any, labels: Any, rows: int) -> list[Tensor]:
        """A batch's part of the totals that come first. It can run under `vmap`."""
        parts = [loss.detach().float() * rows]
        for name, function in self.functions.items():
            values = function(outputs, labels)
            if not isinstance(values, torch.Tensor | np.ndarray | np.generic | int | float):
                expected = "a function that gives a value for each example"
                raise checks.mismatch(f"metrics, {name}", expected, checks.brief(values))
            values = torch.as_tensor(values, device=loss.device).float()
            # A scalar is the batch's mean.
            total, count = (values.sum(), values.numel()) if values.ndim else (values * rows, rows)
            parts += [total, torch.full((), float(count), device=loss.device)]
        return parts

    def of_stateful(self, outputs: Any, labels: Any) -> list[Tensor]:
        """A batch's part of the other totals."""
        parts = []
        for metric in self.stateful.values():
            metric.reset()
            metric.update(getattr(outputs, "logits", outputs), labels)
            parts += _state_of(metric)
        return parts

    def by_name(self, totals: Sequence[Any]) -> dict[str, list[Any]]:
        """All but the loss's."""
        rest = iter(totals[1:])
        sizes = dict.fromkeys(self.functions, 2)
        sizes.update((name, len(_state_of(metric))) for name, metric in self.stateful.items())
        found = {name: [next(rest) for _ in range(size)] for name, size in sizes.items()}
        return {name: found[name] for name in self.names}

    def finalizer(self, name: str) -> Callable[[Sequence[Array]], Any]:
        """That of one of torchmetrics', on NumPy arrays."""
        metric = self.stateful[name]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            some = _computed(metric, [(x + 2).numpy() for x in self.by_name(self._zeros)[name]])
        undefined = structure.map_structure(
            lambda x: np.full_like(x, np.nan if x.dtype.kind == "f" else 0), some
        )
        return functools.partial(_finalized, metric, undefined)


def _is_stateful(metric: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(metric, library.Metric)


def _states(metric: Any) -> Iterator[tuple[Any, str]]:
    """A wrapper's are those of the metrics inside it."""
    for part in filter(_is_stateful, metric.modules()):
        yield from ((part, name) for name in part.metric_state)


def _state_of(metric: Any) -> list[Tensor]:
    return [getattr(part, name) for part, name in _states(metric)]


def _summable(metric: Any, argument: str) -> Any:
    for part, name in _states(metric):
        if isinstance(getattr(part, name), list) or not internals.is_summed(part, name):
            found = f"{type(part).__name__}, whose {name!r} is no sum"
            advice = "For a curve or its area, pass `thresholds`."
            raise checks.invalid(argument, "a metric whose states add up", found, advice)
    own = copy.deepcopy(metric).cpu()
    own.reset()
    return own


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)


def _computed(metric: Any, totals: Sequence[Array]) -> Any:
    own, library = copy.deepcopy(metric), namespace.on_device(torch.device("cpu"))
    for (part, name), total in zip(_states(own), totals, strict=True):
        setattr(part, name, library.from_host(np.array(total)))
    for part in filter(_is_stateful, own.modules()):
        internals.mark_updated(part)
    return structure.map_structure(library.to_host, own.compute())


def _finalized(metric: Any, undefined: Any, totals: Sequence[Array]) -> Any:
    if not any(map(np.any, totals)):
        return undefined
    try:
        return _computed(metric, totals)
    except ValueError:  # Some need several examples.
        return undefined
