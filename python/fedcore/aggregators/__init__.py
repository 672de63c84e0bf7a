"""Factories of processes that aggregate values at the clients, and compose with each other."""

from fedcore.aggregators.factory import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    as_weighted_aggregator,
)
from fedcore.aggregators.means import MeanFactory, SumFactory, UnweightedMeanFactory

__all__ = [
    "AggregationFactory",
    "MeanFactory",
    "SumFactory",
    "UnweightedAggregationFactory",
    "UnweightedMeanFactory",
    "WeightedAggregationFactory",
    "as_weighted_aggregator",
]
