"""Random numbers in NumPy. Those of a key of two int64s are TensorFlow's stateless ones.

The server draws whatever clients share and sends it on, so they have the same in every language.
"""

import hashlib
import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fedcore import _core, _providers
from fedcore.types.arrays import Array

SCRAMBLING_KEY = 0x02461E29_3EC8F720
"""A key is scrambled by taking it for a counter of Philox under this one."""


def follows_tensorflow() -> bool:
    """Whether `tf.random.set_seed` has been called, after which a whole run must repeat."""
    return "tensorflow" in sys.modules and _providers.tensorflow().global_seed() is not None


def generator() -> np.random.Generator:
    """A new one, for numbers that are no secret."""
    seed = int(_providers.tensorflow().random_integer(2**62)) if follows_tensorflow() else None
    return np.random.default_rng(seed)


def chances(array: Array, key: Array | None = None) -> Array:
    """`xp.chances` in NumPy."""
    if key is None:
        return np.asarray(generator().random(array.shape, array.dtype))
    digest = hashlib.sha256(key.tobytes() + array.tobytes()).digest()
    seeded = np.random.default_rng(int.from_bytes(digest, "little"))
    return np.asarray(seeded.random(array.shape, array.dtype))


def uniform(key: Array, shape: Sequence[int]) -> Array:
    """float32 numbers from 0 up to 1."""
    return _draw("uniform", _stream(key), math.prod(shape)).view(np.float32).reshape(shape)


def normal(key: Array, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Numbers of the standard normal distribution, in float32 or float64."""
    size = math.prod(shape)
    if dtype == np.float32:
        return _draw("normal", _stream(key), size).view(np.float32).reshape(shape)
    high, low = _draw("words", _stream(key), (size + 1) // 2 * 4).reshape(-1, 2, 2).T
    first, second = ((high & np.uint32(0xFFFFF)) * 2.0**32 + low) * 2.0**-52
    radius, angle = np.sqrt(-2 * np.log(np.maximum(first, 1e-7))), 2 * np.pi * second
    pairs = np.stack([np.sin(angle) * radius, np.cos(angle) * radius], axis=1)
    return pairs.ravel()[:size].reshape(shape)


def poisson(key: Array, shape: Sequence[int], rate: float) -> Array:
    """int64 numbers of the Poisson distribution."""
    drawn = np.empty(math.prod(shape), np.int64)
    _core.draw_poisson(_stream(key).tolist(), rate, drawn)
    return drawn.reshape(shape)


def _stream(key: Array) -> Array:
    """Philox's key, and the two halves of its counter."""
    fixed = np.array([SCRAMBLING_KEY, *key.view(np.uint64).tolist()], np.uint64)
    own, high = _draw("words", fixed, 4).view(np.uint64).tolist()
    return np.array([own, 0, high], np.uint64)


def _draw(distribution: str, stream: Array, words: int) -> Array:
    drawn = np.empty(words, np.uint32)
    _core.draw_keyed(distribution, stream, drawn)
    return drawn
