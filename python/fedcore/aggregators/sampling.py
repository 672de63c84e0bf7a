"""Uniform samples of the clients' values.

Each client draws a random priority, and the highest priorities win. So the sample is the same
however the clients are grouped, and samples of several rounds can be merged.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.aggregators import nested, seeds, stateless, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula, with_result
from fedcore.runtime.values import layouts
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_eval,
    federated_map,
    federated_sum,
    federated_value,
)
from fedcore.tracing.operands import Operands, at_clients
from fedcore.tracing.own_intrinsics import federated_reservoir
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, SERVER, TensorType, Type, nests, tensors, to_type
from fedcore.types.core import member_of

_INT32_MAX = 2**31 - 1


class UnweightedReservoirSamplingFactory(UnweightedAggregationFactory):
    """A uniform sample of the clients' values, without replacement, stacked in the clients' order.

    The measurements count, for each tensor, the clients at which it is not all finite.

    Args:
        sample_size: The most clients to keep.
        return_sampling_metadata: Makes the result a mapping of `samples`, their priorities
            `random_values`, and `random_seed`, which is always `[-1, -1]`.
    """

    def __init__(self, sample_size: int, return_sampling_metadata: bool = False) -> None:
        self._size = checks.integer(sample_size, "sample_size", 1)
        self._has_metadata = checks.flag(return_sampling_metadata, "return_sampling_metadata")

    def create(self, value_type: Type) -> AggregationProcess:
        kind = value_types.of_known_shape(value_type)
        reservoir = Reservoir(kind, self._size)
        initialize = federated_computation(stateless.nothing)

        @formula(kind)
        def find_non_finite(value: Nest) -> Nest:
            return nested.map_tensors(_is_non_finite, value, kind)

        @federated_computation(initialize.type_signature.result, at_clients(kind))
        def sample(unused_state: Value, value: Value) -> MeasuredProcessOutput:
            filled = reservoir.fill(value)
            counts = federated_sum(federated_map(find_non_finite, value))
            result = filled if self._has_metadata else filled.samples
            return MeasuredProcessOutput(unused_state, result, counts)

        return AggregationProcess(initialize, sample)


def federated_sample(
    value: Value, max_num_samples: int = 100, *, seed: int | Value | None = None
) -> Value:
    """Inside a federated computation: a uniform sample of a value at the clients.

    Args:
        value: Tensors of known shape at the clients.
        max_num_samples: The most clients to keep. None is kept twice.
        seed: Fixes the chosen places in the cohort: an integer of at least 0, or one at the server
            that may differ by round. Without it, each call draws anew.

    Returns:
        The same structure at the server, with the chosen clients on a new first axis of each
        tensor, in random order.
    """
    call = Operands("federated_sample")
    placed = Value(call.placed(value, "value", CLIENTS))
    kind = value_types.of_known_shape(member_of(placed.type_signature), str(call.where("value")))
    reservoir = Reservoir(kind, checks.integer(max_num_samples, "max_num_samples", 0))

    @formula(reservoir.type)
    def by_priority(filled: Mapping[str, Nest]) -> Nest:
        order = _order(filled["random_values"])
        return nested.map_tensors(lambda x: xp.take(x, order), filled["samples"], kind)

    return federated_map(by_priority, reservoir.fill(placed, _key_of(seed, call)))


def _key_of(seed: int | Value | None, call: Operands) -> Value | None:
    if seed is None:
        return None
    if not isinstance(seed, Value):
        return federated_value(np.int64(checks.integer(seed, "seed", 0, 2**63 - 1)), SERVER)
    kind = call.placed(seed, "seed", SERVER).type.member
    if not isinstance(kind, TensorType) or kind.dtype.kind not in "iu" or kind.shape != ():
        raise call.where("seed").mismatch("one integer", kind)
    return seed


def _is_non_finite(tensor: Tensor) -> Tensor:
    if not tensors.is_floating(xp.dtype(tensor)):
        return xp.zeros([], np.int64)
    return 1 - xp.astype(xp.all(xp.isfinite(tensor)), np.int64)


def _order(numbers: Tensor) -> Tensor:
    """The positions of a vector's numbers, from the least up. Equal ones stay in order."""
    kind = TensorType(np.int64, xp.shape(numbers))
    return xp.call_numpy(lambda x: np.argsort(x, kind="stable"), kind, numbers)


def _key(draw: Callable[[int], Tensor]) -> Tensor:
    return draw(2**63 - 1)


class Reservoir:
    """At most `size` values of type `kind`, stacked, with their priorities."""

    def __init__(self, kind: Type, size: int) -> None:
        self._kind, self._size = kind, min(size, _INT32_MAX)
        self._leaves = nests.leaf_types(kind)
        stacks = [TensorType(leaf.dtype, [None, *leaf.shape]) for leaf in self._leaves]
        self._stacked = value_types.with_leaves(kind, stacks)
        self.type: Type = to_type(
            OrderedDict(
                random_seed=TensorType(np.int64, [2]),
                random_values=TensorType(np.int32, [None]),
                samples=self._stacked,
            )
        )

    def empty(self) -> Computation:
        """The computation of a reservoir that holds nothing."""

        @formula
        def empty_reservoir() -> Nest:
            stacks: list[Any] = [layouts.pack([], x)[0] for x in self._leaves]
            return self._pack([xp.zeros([0], np.int32), *stacks])

        return empty_reservoir

    def merge(self) -> Computation:
        """The computation from two reservoirs to that of the clients of both."""

        @with_result(self.type, self.type, self.type)
        def merge_reservoirs(first: Mapping[str, Nest], second: Mapping[str, Nest]) -> Nest:
            return self._pack(self._best(self._columns(first), self._columns(second)))

        return merge_reservoirs

    def fill(self, value: Value, key: Value | None = None) -> Value:
        """The reservoir at the server of a value at the clients. `key` decides the priorities."""

        @formula((np.int32, [None]), self._stacked)
        def as_reservoir(priorities: Tensor, samples: Nest) -> Nest:
            return self._pack([priorities, *nested.flatten(samples, self._kind)])

        key = federated_eval(seeds.drawing(_key, "draw_key"), SERVER) if key is None else key
        return federated_map(
            as_reservoir, federated_reservoir(value, key, self._size, self._stacked)
        )

    def _best(self, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        joined = [xp.concat(pair, axis=0) for pair in zip(first, second, strict=True)]
        best = _order(-joined[0])[: self._size]
        chosen = xp.take(best, _order(best))
        return [xp.take(column, chosen) for column in joined]

    def _columns(self, reservoir: Mapping[str, Nest]) -> list[Tensor]:
        return [reservoir["random_values"], *nested.flatten(reservoir["samples"], self._kind)]

    def _pack(self, columns: list[Tensor]) -> Nest:
        # The seed is there for TFF's type alone: no client's priority follows from another's.
        return nested.pack(self.type, [xp.asarray([-1, -1], np.int64), *columns])
