"""Types for annotating finalizers and aggregators of metrics."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

from fedcore.arrays.typing import Metrics
from fedcore.tracing.computation import Computation
from fedcore.types import StructWithPythonType

MetricFinalizersType: TypeAlias = OrderedDict[str, Callable[[Metrics], Metrics]]
FunctionalMetricFinalizersType: TypeAlias = Callable[
    [OrderedDict[str, Metrics]], OrderedDict[str, Metrics]
]
Finalizers: TypeAlias = Mapping[str, Callable[[Metrics], Metrics]] | Callable[[Metrics], Metrics]


class MetricsAggregatorType(Protocol):
    """A learning algorithm's `metrics_aggregator`, such as `sum_then_finalize`."""

    def __call__(
        self,
        metric_finalizers: MetricFinalizersType,
        local_unfinalized_metrics_type: StructWithPythonType | None = None,
    ) -> Computation:
        """A computation from unfinalized metrics at the clients to finalized ones at the server."""
