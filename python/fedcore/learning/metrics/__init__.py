"""Metrics that are summed or sampled over the clients, and their finalizers."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.learning.metrics.aggregation import SumThenFinalizeFactory, sum_then_finalize
from fedcore.learning.metrics.sampling import FinalizeThenSampleFactory, finalize_then_sample
from fedcore.learning.metrics.secure import (
    SecureSumFactory,
    create_default_secure_sum_quantization_ranges,
    secure_sum_then_finalize,
)
from fedcore.learning.metrics.signatures import (
    FunctionalMetricFinalizersType,
    MetricFinalizersType,
    MetricsAggregatorType,
)

if TYPE_CHECKING:
    from fedcore.keras.metrics.keras_metrics import (
        NumBatchesCounter,
        NumExamplesCounter,
        create_functional_metric_fns,
        create_keras_metric_finalizer,
    )

__all__ = [
    "FinalizeThenSampleFactory",
    "FunctionalMetricFinalizersType",
    "MetricFinalizersType",
    "MetricsAggregatorType",
    "NumBatchesCounter",
    "NumExamplesCounter",
    "SecureSumFactory",
    "SumThenFinalizeFactory",
    "create_default_secure_sum_quantization_ranges",
    "create_functional_metric_fns",
    "create_keras_metric_finalizer",
    "finalize_then_sample",
    "secure_sum_then_finalize",
    "sum_then_finalize",
]
__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "NumBatchesCounter": "fedcore.keras.metrics.keras_metrics",
        "NumExamplesCounter": "fedcore.keras.metrics.keras_metrics",
        "create_functional_metric_fns": "fedcore.keras.metrics.keras_metrics",
        "create_keras_metric_finalizer": "fedcore.keras.metrics.keras_metrics",
    },
)
