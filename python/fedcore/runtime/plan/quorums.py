"""What becomes of a call whose secure sum has fewer clients than its `min_clients`."""

from collections.abc import Sequence

import numpy as np

from fedcore import checks
from fedcore.arrays import Tensor, xp
from fedcore.runtime.warning import warn_at_caller
from fedcore.types.arrays import Array


def is_short(least: Sequence[int], raises: bool, *given: Array) -> list[Array]:
    """From the counts of clients, and whether an earlier quorum was short."""
    *counts, was_short = given
    for count, wanted in zip(counts, least, strict=True):
        if count < wanted:
            text = checks.message(
                "A secure sum", f"{wanted} distinct clients, its min_clients", count
            )
            if raises:
                raise ValueError(f"{text} It releases nothing.")
            warn_at_caller(f"{text} The round is skipped.")
            return [np.ones((), bool)]
    return [was_short]


def unless_short(is_short: Tensor, *leaves: Tensor) -> list[Tensor]:
    usual, instead = list(leaves[: len(leaves) // 2]), list(leaves[len(leaves) // 2 :])
    return xp.cond(is_short, lambda: instead, lambda: usual)
