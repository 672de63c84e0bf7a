"""What all the ways between processes share."""

from collections.abc import Callable
from typing import Any, TypeAlias

from fedcore.types import tensors

# What `__reduce__` returns.
Recipe: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]


class CannotTravelError(Exception):
    """Something that a pass needs exists only in this process."""


def is_tensorflow_loaded() -> bool:
    """If not, nothing of TensorFlow's can be in a pass, and no worker need load it."""
    return tensors.tensorflow_class("Tensor") is not None
