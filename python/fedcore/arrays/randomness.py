"""Random numbers in NumPy. Those of a key of two int64s are TensorFlow's stateless ones.

The server draws whatever clients share and sends it on, so they have the same in every language.
"""

import hashlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcore import _core, _providers
from fedcore.types.arrays import Array

SCRAMBLING_KEY = 0x02461E29_3EC8F720
"""A key is scrambled by taking it for a counter of Philox under this one."""

# Each Poisson number has so many of the stream's blocks to itself.
_BLOCKS_FOR_EACH = 256
_LEAST_REJECTION_RATE = 10
# So many Poisson numbers are drawn together, which keeps their temporaries in the cache.
_BATCH = 1 << 15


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


def normal(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    """Numbers of the standard normal distribution, in float32 or float64."""
    size = math.prod(shape)
    if dtype == np.float32:
        return _draw("normal", _stream(key), size).view(np.float32).reshape(shape)
    first, second = _doubles(_stream(key), (size + 1) // 2).T
    radius, angle = np.sqrt(-2 * np.log(np.maximum(first, 1e-7))), 2 * np.pi * second
    pairs = np.stack([np.sin(angle) * radius, np.cos(angle) * radius], axis=1)
    return pairs.ravel()[:size].reshape(shape)


def poisson(key: Array, shape: Sequence[int], rate: float) -> Array:
    """int64 numbers of the Poisson distribution."""
    if not 0 <= rate < math.inf:
        raise ValueError(f"rate: expected a finite number of at least 0, found {rate}.")
    drawn, stream = np.empty(math.prod(shape), np.int64), _stream(key)
    sample = _by_products if rate < _LEAST_REJECTION_RATE else _by_rejection
    for start in range(0, len(drawn), _BATCH):
        out = drawn[start : start + _BATCH]
        streams = np.tile(stream, (len(out), 1))
        streams[:, 1] = np.arange(start, start + len(out)) * _BLOCKS_FOR_EACH
        sample(streams, rate, out)
    return drawn.reshape(shape)


def _by_products(streams: Array, rate: float, out: Array) -> None:
    """Knuth's method: how many uniform factors keep their product above `exp(-rate)`."""
    places, product, least = np.arange(len(out)), np.ones(len(out)), math.exp(-rate)
    out[:] = 0
    while len(places):
        for factor in _next_pair(streams, places):
            product *= factor
            out[places] += product > least
        places, product = places[product > least], product[product > least]


def _by_rejection(streams: Array, rate: float, out: Array) -> None:
    """Hormann's transformed rejection with squeeze (1993). It needs float64 at large rates."""
    b = 0.931 + 2.53 * math.sqrt(rate)
    a, scale = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4)
    places = np.arange(len(out))
    while len(places):
        u, v = _next_pair(streams, places)
        edge = 0.5 - np.abs(u - 0.5)
        count = np.floor((2 * a / edge + b) * (u - 0.5) + rate + 0.43)
        is_taken = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        unsure = ~is_taken & (count >= 0) & ((edge >= 0.013) | (v <= edge))
        k = count[unsure]
        log_factorials = np.fromiter(map(math.lgamma, (k + 1).tolist()), np.float64)
        height = np.log(v[unsure] * scale / (a / edge[unsure] ** 2 + b))
        is_taken[unsure] = height <= -rate + k * math.log(rate) - log_factorials
        out[places[is_taken]] = count[is_taken]
        places = places[~is_taken]


def _next_pair(streams: Array, places: Array) -> Array:
    """Two numbers from each of those streams, which then move on."""
    pairs = _doubles(streams[places], 1)
    streams[places, 1] += np.uint64(1)
    return pairs.T[::-1]


def _stream(key: Array) -> Array:
    """Philox's key, and the two halves of its counter."""
    fixed = np.array([SCRAMBLING_KEY, *key.view(np.uint64).tolist()], np.uint64)
    own, high = _draw("words", fixed, 4).view(np.uint64).tolist()
    return np.array([own, 0, high], np.uint64)


def _doubles(streams: Array, blocks: int) -> Array:
    """A row of two float64s from 0 up to 1, for each of so many blocks of each stream."""
    words = _draw("words", streams, 4 * blocks).reshape(-1, 2, 2)
    return ((words[..., 0] & np.uint32(0xFFFFF)) * 2.0**32 + words[..., 1]) * 2.0**-52


def _draw(distribution: str, streams: Array, words: int) -> Array:
    drawn = np.empty(streams.size // 3 * words, np.uint32)
    _core.draw_keyed(distribution, streams.ravel(), drawn)
    return drawn
