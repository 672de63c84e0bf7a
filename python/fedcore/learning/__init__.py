"""Federated training and evaluation of Keras 3 models and models of your own."""

from fedcore.learning import algorithms, metrics, models, optimizers, templates
from fedcore.learning.options import ClientWeighting, LoopImplementation

__all__ = [
    "ClientWeighting",
    "LoopImplementation",
    "algorithms",
    "metrics",
    "models",
    "optimizers",
    "templates",
]
