"""The random generators that all threads share: Python's, NumPy's and, if loaded, PyTorch's."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator

import numpy as np

lock = threading.RLock()
"""Whoever seeds them, or needs their numbers to repeat, holds this."""


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Within the block they are this thread's alone. Then they are put back as they were."""
    torch = sys.modules.get("torch")
    with lock, contextlib.ExitStack() as after:
        after.callback(random.setstate, random.getstate())
        after.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch:
            after.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def seed(word: int) -> None:
    """From 64 bits. All three are Mersenne Twisters, so each gets a seed of its own."""
    high, low = divmod(word, 2**32)
    random.seed(word)
    np.random.seed((high, low, 1))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(high ^ low)
