"""Finds the clients whose batch statistics are far beyond the others', with sums alone.

An aggregator's norms cannot: statistics have the scale of the data, and a client with wild inputs
sends an ordinary update, since they are normalised. So the bound comes from the round's median.
"""

from collections.abc import Callable

import numpy as np

from fedcore import structure
from fedcore.aggregators import nested
from fedcore.arrays import xp
from fedcore.arrays.typing import Tensor
from fedcore.learning.models.statistics import Changes
from fedcore.runtime.formulas import formula
from fedcore.tracing.intrinsics import federated_broadcast, federated_map
from fedcore.tracing.own_intrinsics import federated_warn
from fedcore.tracing.values import Value

# At Keras's momentum, more batches alone can make a change 100 times as large. This allows 256.
_DOUBLINGS_ALLOWED = 8
_EXPONENTS = 64
_LEFT_OUT = (
    "This round left out the batch statistics of {} of its clients, because they moved hundreds "
    "of times as far as the others'. Look at the scale of their data."
)


def left_out(changes: Value, add: Callable[[Value], Value]) -> Value:
    """The clients' `Changes`, with zeros for the outliers. `add` sums over the clients."""
    exponents = federated_map(formula(_exponent), changes)
    votes = add(federated_map(formula(_vote), exponents))
    bound = federated_broadcast(federated_map(formula(_bound), votes))
    kept, is_out = federated_map(formula(_unless_beyond), (changes, exponents, bound))
    federated_warn(is_out, _LEFT_OUT)
    return kept


def _exponent(changes: Changes) -> Tensor:
    """Of the power of 2, from 1 up, that covers the largest change. It is -1 without examples."""
    count, weighted = changes
    largest = xp.max(xp.stack([nested.greatest(xp.abs(x)) for x in structure.flatten(weighted)]))
    size = xp.maximum(largest / xp.maximum(count, 1.0), 1.0)
    exponent = xp.ceil(xp.log2(size))
    return xp.where(count > 0, xp.astype(xp.minimum(exponent, _EXPONENTS - 1), np.int32), -1)


def _vote(exponent: Tensor) -> Tensor:
    return xp.astype(xp.equal(xp.arange(_EXPONENTS, np.int32), exponent), np.float32)


def _bound(votes: Tensor) -> Tensor:
    # A secure sum of floats is not exact.
    up_to = xp.cumulative_sum(xp.round(votes))
    median = xp.sum(xp.astype(2 * up_to < up_to[-1], np.int32))
    return median + _DOUBLINGS_ALLOWED


def _unless_beyond(changes: Changes, exponent: Tensor, bound: Tensor) -> tuple[Changes, Tensor]:
    is_out = exponent > bound
    kept = structure.map_structure(lambda x: xp.where(is_out, 0, x), changes)
    return kept, xp.astype(is_out, np.int32)
