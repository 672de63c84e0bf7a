"""Arithmetic that is written once, with `xp`, and runs in NumPy, TensorFlow, PyTorch or JAX."""

from fedcore.arrays.dispatch import namespace_of, using, xp
from fedcore.arrays.typing import Tensor

__all__ = ["Tensor", "namespace_of", "using", "xp"]
