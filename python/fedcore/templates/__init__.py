"""Shapes that stateful federated algorithms share."""

from fedcore.templates.iterative import IterativeProcess

__all__ = ["IterativeProcess"]
