"""The coordinate-wise median and trimmed mean, which a few wild clients cannot drag away."""

from fedcore import checks
from fedcore.aggregators import stateless, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.templates import AggregationProcess
from fedcore.tracing.intrinsics import federated_value
from fedcore.tracing.operands import Operands
from fedcore.tracing.own_intrinsics import federated_trimmed_mean
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS


class _MeanOfMiddleRanks(UnweightedAggregationFactory):
    # The share that is dropped at each end. The middle one or two are always kept.
    _fraction = 0.5

    def create(self, value_type: object) -> AggregationProcess:
        kind = value_types.floats(value_type)
        Operands(f"{type(self).__name__}.create").summable(kind, "value_type")

        def aggregate(value: Value) -> Value:
            return federated_trimmed_mean(value, federated_value(True, CLIENTS), self._fraction)

        return stateless.process(kind, aggregate)


class MedianFactory(_MeanOfMiddleRanks):
    """The median of each coordinate over the clients; of an even number, the middle two's mean.

    The server holds every client's value. NaN ranks above all numbers, so it gives NaN only where
    it reaches the middle. No clients give NaN.

    Time is close to linear in the clients. Through `as_weighted_aggregator`, a client of weight 0
    has no vote.
    """


class TrimmedMeanFactory(_MeanOfMiddleRanks):
    """The mean of each coordinate, without its `int(trim_fraction * n)` least and greatest values.

    The server holds every client's value. NaN ranks above all numbers, so it gives NaN only where
    there are more than are trimmed from that end. No clients give NaN.
    """

    def __init__(self, trim_fraction: float) -> None:
        expected = "a number from 0 up to, but not including, 0.5"
        self._fraction = checks.number(
            trim_fraction, "trim_fraction", lambda x: 0 <= x < 0.5, expected
        )
