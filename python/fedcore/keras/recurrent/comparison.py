"""Holds a fast loop equal to Keras's own, on a small example."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.keras.typing import Nest
from fedcore.tensorflow.typing import Tensor
from fedcore.types.arrays import Array

BATCH, TIME, FEATURES, UNITS = 3, 3, 2, 2


class Example:
    """Inputs for a layer. The last row is large, to show any clipping."""

    def __init__(self, dtype: str, states: int, is_masked: bool) -> None:
        self._dtype, self._rng = dtype, np.random.default_rng(0)
        sizes = np.array([[1], [1], [100]])
        self.sequences = self.drawn([BATCH, TIME, FEATURES])
        self.states = [self.drawn([BATCH, UNITS], sizes) for _ in range(states)]
        rows = np.array([[1, 0, 1], [0, 1, 0], [1, 1, 1]], bool)
        self.mask = tf.constant(rows) if is_masked else None

    def drawn(self, shape: Sequence[int], size: Array | int = 1) -> Tensor:
        return tf.constant(size * self._rng.uniform(-1, 1, shape), self._dtype)


def agree(own: Callable[[], Nest], fast: Callable[[], Nest], sources: Sequence[Tensor]) -> bool:
    """Whether both give the same tensors, with the same gradients for `sources`."""
    pairs = zip(_outcome(own, sources), _outcome(fast, sources), strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4) for a, b in pairs)


def _outcome(loop: Callable[[], Nest], sources: Sequence[Tensor]) -> list[Any]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        results = tf.nest.flatten(loop())
    return [*results, *tape.gradient(results, sources)]
