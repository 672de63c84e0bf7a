"""Metrics that are summed over clients and only then finalized."""

from fedcore._lazy import explain_missing_names
from fedcore.learning.metrics.aggregation import SumThenFinalizeFactory, sum_then_finalize
from fedcore.learning.metrics.keras_metrics import (
    NumBatchesCounter,
    NumExamplesCounter,
    create_functional_metric_fns,
    create_keras_metric_finalizer,
)

__all__ = [
    "NumBatchesCounter",
    "NumExamplesCounter",
    "SumThenFinalizeFactory",
    "create_functional_metric_fns",
    "create_keras_metric_finalizer",
    "sum_then_finalize",
]
explain_missing_names(__name__)
