"""Ready-made learning processes."""

from fedcore._lazy import explain_missing_names
from fedcore.learning.algorithms.evaluation import build_fed_eval
from fedcore.learning.algorithms.training import (
    build_fed_sgd,
    build_unweighted_fed_avg,
    build_unweighted_fed_prox,
    build_weighted_fed_avg,
    build_weighted_fed_prox,
)

__all__ = [
    "build_fed_eval",
    "build_fed_sgd",
    "build_unweighted_fed_avg",
    "build_unweighted_fed_prox",
    "build_weighted_fed_avg",
    "build_weighted_fed_prox",
]
explain_missing_names(__name__)
