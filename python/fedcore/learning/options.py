"""The choices that algorithms share."""

import enum


class ClientWeighting(enum.Enum):
    """How much a client's update counts in the mean."""

    UNIFORM = 1
    NUM_EXAMPLES = 2


class LoopImplementation(enum.Enum):
    """TFF's ways of looping over a client's data. Here both give the same, fastest loop."""

    DATASET_ITERATOR = 1
    DATASET_REDUCE = 2
