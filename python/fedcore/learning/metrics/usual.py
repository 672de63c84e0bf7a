"""The metrics that every model has, and means of values for each example, with no framework."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from fedcore.arrays.typing import Metrics, Tensor

Finalizer: TypeAlias = Callable[[Metrics], Metrics]
NAMES = ("loss", "num_examples", "num_batches")


@dataclasses.dataclass(frozen=True)
class FormulaFinalizer:
    """One that is known to be written with `xp`, and so to need no TensorFlow."""

    function: Finalizer

    def __call__(self, totals: Metrics) -> Metrics:
        return self.function(totals)


def unfinalized(
    own: Mapping[str, Metrics], loss: Sequence[Tensor], examples: Tensor, batches: Tensor
) -> collections.OrderedDict[str, Metrics]:
    """A client's metrics. They are summed over the clients, and then finalized.

    `loss`, like each mean among `own`, is `[total, count]` in one floating-point dtype.
    """
    return collections.OrderedDict(
        own, loss=list(loss), num_examples=[examples], num_batches=[batches]
    )


def finalizers(own: Mapping[str, Finalizer]) -> collections.OrderedDict[str, Finalizer]:
    """Those of `unfinalized`. Each of `own` is `mean`, other `xp` code, or `model.on_arrays(f)`.

    Where there are no examples, the aggregation makes each float that is no sum NaN.
    """
    check_names(own)
    every = {**own, "loss": mean, "num_examples": _count, "num_batches": _count}
    return collections.OrderedDict((name, FormulaFinalizer(f)) for name, f in every.items())


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name in NAMES:
            raise ValueError(f"metrics: the name {name!r} is taken. Every model reports it.")


def mean(totals: Sequence[Tensor]) -> Tensor:
    total, count = totals
    return total / count


def _count(totals: Sequence[Tensor]) -> Tensor:
    return totals[0]
