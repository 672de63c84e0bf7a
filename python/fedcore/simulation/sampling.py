"""Cohorts by round, as TFF draws them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fedcore import checks
from fedcore.privacy import observing
from fedcore.program.sources.sampler import MAX_COHORT, Sampler

_T = TypeVar("_T")

# Rounds' seeds are successive values of Park and Miller's generator, which gives TFF's cohorts.
_MULTIPLIER, _MODULUS = 16807, 2**31 - 1
# NumPy shuffles the whole population to draw without replacement.
_MAX_SHUFFLED = 10_000_000


def build_uniform_sampling_fn(
    sample_range: Sequence[_T], replace: bool = False, random_seed: int | None = None
) -> Callable[[int, int], list[_T]]:
    """Returns `sample_fn(round_num, size)`, which draws a list of `size` items uniformly.

    TFF's draws without replacement take time in proportion to the number of items. Larger
    populations are drawn as data sources draw them, in proportion to `size`.

    Args:
        sample_range: The items, such as client ids.
        replace: Whether an item may come more than once in a round.
        random_seed: From 0 to 2**32 - 1. With it, a draw depends only on the seed and the round,
            and for up to 10,000,000 items is the one that TFF gives. Without, every draw is new.
    """
    items: Any = sample_range.tolist() if hasattr(sample_range, "tolist") else sample_range
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        found = type(sample_range).__name__
        raise TypeError(f"sample_range: expected a sequence, found {found}.")
    first = None
    if random_seed is not None:
        if checks.integer(random_seed, "random_seed", minimum=0) >= 2**32:
            raise ValueError(f"random_seed: expected an integer below 2**32, found {random_seed}.")
        first = int(np.random.RandomState(random_seed).randint(1, _MODULUS - 1))

    def sample_fn(round_num: int, size: int) -> list[_T]:
        round_num = checks.integer(round_num, "round_num")
        most = MAX_COHORT if replace and items else min(len(items), MAX_COHORT)
        if checks.integer(size, "size", minimum=0) > most:
            raise ValueError(
                f"size: expected at most {most:,}, with {len(items):,} items in "
                f"`sample_range` and `replace={replace}`, found {size:,}."
            )
        seed = None if first is None else first * pow(_MULTIPLIER, round_num, _MODULUS) % _MODULUS
        indices: Any
        if len(items) > _MAX_SHUFFLED and not replace:
            indices = Sampler(len(items), False, seed).next(size)
        else:
            indices = np.random.RandomState(seed).choice(len(items), size, replace)
        if replace:
            observing.tell(observing.DrawWithReplacement(indices))
        return [items[index] for index in indices.tolist()]

    return sample_fn
