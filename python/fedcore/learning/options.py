"""The choices that algorithms share."""

import enum
from typing import Any

from fedcore.types.nests import Where


class ClientWeighting(enum.Enum):
    """How much a client's update counts in the mean."""

    UNIFORM = 1
    NUM_EXAMPLES = 2


class LoopImplementation(enum.Enum):
    """TFF's ways of looping over a client's data. Here both give the same, fastest loop."""

    DATASET_ITERATOR = 1
    DATASET_REDUCE = 2


def require(value: Any, kind: type, argument: str, advice: str = "") -> None:
    """Refuses a user's argument that is no instance of `kind`."""
    if not isinstance(value, kind):
        raise Where(argument).mismatch(f"an instance of {kind.__name__}", repr(value), advice)
