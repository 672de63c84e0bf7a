"""Shapes that stateful federated algorithms share."""

from fedcore._lazy import explain_missing_names
from fedcore.templates.aggregation import AggregationProcess
from fedcore.templates.estimation import EstimationProcess
from fedcore.templates.iterative import IterativeProcess
from fedcore.templates.measured import (
    MeasuredProcess,
    MeasuredProcessOutput,
    chain_measured_processes,
    concatenate_measured_processes,
)

__all__ = [
    "AggregationProcess",
    "EstimationProcess",
    "IterativeProcess",
    "MeasuredProcess",
    "MeasuredProcessOutput",
    "chain_measured_processes",
    "concatenate_measured_processes",
]
explain_missing_names(__name__)
