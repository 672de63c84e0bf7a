"""Random keys, as a pure function of the round's weights and a client's batches so far.

They differ for each round, client and step, and depend on no state. Clients with the same data
are told apart by `runtime.twins`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_GOLDEN = np.uint32(0x9E3779B9)


def first() -> Any:
    return np.array([1, 2], np.uint32)


def after(data: Any, arrays: Sequence[Any], rows: Any = None) -> Any:
    """A key's two words, from the last ones and every bit of `arrays`, or of their first `rows`."""
    for array in arrays:
        words = _words(array)
        places = jnp.arange(words.size, dtype=np.uint32)
        mixed = _mixed(words ^ _mixed(data[:, None] + places * _GOLDEN))
        if rows is not None:
            mixed = jnp.where(
                places < rows.astype(np.uint32) * (words.size // len(array)), mixed, 0
            )
        data = _mixed(data[::-1] + _GOLDEN + mixed.sum(1, dtype=np.uint32))
    return data


def key_of(data: Any) -> Any:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _words(array: Any) -> Any:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, np.dtype(f"u{min(array.dtype.itemsize, 4)}"))
    return array.astype(np.uint32).ravel()


def _mixed(x: Any) -> Any:
    """MurmurHash3's finalizer, in which each bit changes half of the others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
