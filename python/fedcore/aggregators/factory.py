"""The two kinds of aggregation factory."""

import abc
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks, structure
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.ir import nodes
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess
from fedcore.tracing.computation import node_of
from fedcore.tracing.dropping import federated_without
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value


class UnweightedAggregationFactory(abc.ABC):
    """Makes processes with `next(state, value)`."""

    @abc.abstractmethod
    def create(self, value_type: Any) -> AggregationProcess:
        """The process for one unplaced `value_type` at each client."""


class WeightedAggregationFactory(abc.ABC):
    """Makes processes with `next(state, value, weight)`."""

    @abc.abstractmethod
    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        """The process for one unplaced `value_type` and `weight_type` at each client."""


AggregationFactory: TypeAlias = UnweightedAggregationFactory | WeightedAggregationFactory


def as_weighted_aggregator(
    unweighted_aggregator: UnweightedAggregationFactory,
) -> WeightedAggregationFactory:
    """A factory whose processes take weights, ignore them, and do what the given one's do.

    In Krum, a median or a trimmed mean, though, a client whose weight is 0 has no vote.
    """
    checks.instance(unweighted_aggregator, UnweightedAggregationFactory, "unweighted_aggregator")
    return _IgnoringWeights(unweighted_aggregator)


class _IgnoringWeights(WeightedAggregationFactory):
    def __init__(self, inner: UnweightedAggregationFactory) -> None:
        self._inner = inner

    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        inner = self._inner.create(value_type)
        ranks = ranks_clients(inner)

        @federated_computation(inner.state_type, at_clients(value_type), at_clients(weight_type))
        def ignore_weight(state: Value, value: Value, weight: Value) -> Value:
            if ranks:
                value = federated_without(*federated_map(formula(_abstain), (value, weight)))
            return inner.next(state, value)

        return AggregationProcess(inner.initialize, ignore_weight)


def uses(process: AggregationProcess, intrinsics: Collection[str]) -> bool:
    """Whether a round calls any of these, behind whatever else."""
    steps = nodes.walk(node_of(process.next))
    return any(isinstance(step, nodes.Intrinsic) and step.name in intrinsics for step in steps)


def ranks_clients(process: AggregationProcess) -> bool:
    return uses(process, ["federated_trimmed_mean", "federated_gather"])


def _abstain(value: Nest, weight: Tensor) -> tuple[Nest, Tensor]:
    has_vote = xp.any(xp.astype(weight, np.bool_))
    value = structure.map_structure(lambda x: xp.where(has_vote, x, 0), value)
    return value, xp.astype(~has_vote, np.int32)
