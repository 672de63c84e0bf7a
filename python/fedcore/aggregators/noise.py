"""The random numbers of private aggregators: unpredictable, or fixed by a key in their state."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.arrays import randomness, xp
from fedcore.arrays.typing import Tensor
from fedcore.types import TensorType
from fedcore.types.arrays import Array

# Empty where the noise is unpredictable.
Key: TypeAlias = Tensor | tuple[()]


def first_key(seed: int | None, purpose: str) -> Array | tuple[()]:
    """A stream's number and its position. One seed gives each `purpose` a stream of its own."""
    if seed is None:
        return ()
    entropy = np.random.SeedSequence(checks.integer(seed, "seed", 0), spawn_key=purpose.encode())
    return np.array([entropy.generate_state(1, np.uint64).view(np.int64)[0], 0])


class Noise:
    """One round's draws, in a formula at the server. `key` is empty, or moves on with each draw."""

    def __init__(self, key: Any) -> None:
        self.key = key
        # From the system's entropy. A global seed would repeat the noise whenever it is set again.
        self._fresh = None if xp.is_tensor(key) else np.random.default_rng()

    def normal(self, shape: Sequence[int], dtype: Any) -> Tensor:
        kind, fresh = TensorType(dtype, shape), self._fresh
        if fresh:
            return xp.call_numpy(lambda: fresh.standard_normal(shape, dtype), kind, is_pure=False)
        return xp.call_numpy(lambda key: randomness.normal(key, shape, dtype), kind, self._take())

    def skellam(self, shape: Sequence[int], stddev: Tensor) -> Tensor:
        """int64 noise: in each element, the difference of two Poisson numbers."""
        rate, both = xp.square(xp.astype(stddev, np.float64)) / 2, (2, *shape)
        kind, fresh = TensorType(np.int64, both), self._fresh
        if fresh:
            pair = xp.call_numpy(lambda rate: fresh.poisson(rate, both), kind, rate, is_pure=False)
        else:
            pair = xp.call_numpy(
                lambda rate, key: randomness.poisson(key, both, float(rate)),
                kind,
                rate,
                self._take(),
            )
        return pair[0] - pair[1]

    def _take(self) -> Tensor:
        taken, self.key = self.key, self.key + np.array([0, 1], np.int64)
        return taken
