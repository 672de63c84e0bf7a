"""Random numbers of each client's own, though PyTorch has one generator for all threads.

A kernel for each random operation is registered under a dispatch key that only a thread inside
`drawing` has, so other operations and other threads pay nothing.
"""

import contextlib
import functools
import hashlib
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fedcore import _core
from fedcore.runtime import global_generators, twins
from fedcore.torch import internals
from fedcore.types.arrays import Array

# Gives a uint64 for each client. It is called only if something is drawn.
Keys: TypeAlias = Callable[[], Array]

_thread = threading.local()


class NeedsGlobalGeneratorError(Exception):
    """The backward pass drew, as `torch.utils.checkpoint` does after it rewinds the generator."""


def key_of(arrays: Sequence[Array]) -> int:
    """64 bits that depend on all the bytes."""
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return int.from_bytes(digest.digest(), "little")


class Stream:
    """The numbers of one step: of a client, or of several if they are `under_vmap`."""

    def __init__(self, keys: Keys, under_vmap: bool = False) -> None:
        self._find_keys, self._draws = keys, 0
        self._keys: Array | None = None
        self.vmap_level = internals.transform_level() if under_vmap else None
        self.level, self._is_backward = self.vmap_level, False

    def keys(self) -> Array:
        if self._keys is None:
            # Finding them may read a user's data set, which may draw.
            with internals.outside_transforms(), internals.outside_step():
                self._keys = self._find_keys()
        return self._keys

    @contextlib.contextmanager
    def going_backward(self) -> Iterator[None]:
        self._is_backward = True
        yield
        self._is_backward = False

    def numbers(self, distribution: str, shape: Sequence[int], device: Any) -> Tensor:
        """Float32s that depend only on a client's key, and on how many draws it has made."""
        streams = self._next_streams()
        words = np.empty(len(streams) * math.prod(shape), np.uint32)
        _core.draw_keyed(distribution, streams.reshape(-1), words)
        with internals.outside_transforms():
            drawn = torch.from_numpy(words.view(np.float32).reshape(len(streams), *shape))
            if self.vmap_level is None:
                return drawn[0].to(device)
            return internals.batched(drawn.to(device), self.vmap_level)

    def generator(self, device: Any) -> torch.Generator:
        key, _, number = twins.mixed(self._next_streams()[0]).tolist()
        return torch.Generator(device).manual_seed(key ^ number)

    def _next_streams(self) -> Array:
        if self._is_backward:
            raise NeedsGlobalGeneratorError
        keys, self._draws = self.keys(), self._draws + 1
        streams = np.zeros((len(keys), 3), np.uint64)
        streams[:, 0], streams[:, 2] = keys, self._draws
        return streams


@contextlib.contextmanager
def drawing(stream: Stream) -> Iterator[None]:
    """Within the block, this thread's operations that have no generator draw from `stream`."""
    _register()
    stream.level = internals.transform_level()
    outer, _thread.stream = getattr(_thread, "stream", None), stream
    try:
        with internals.intercepting():
            yield
    finally:
        _thread.stream = outer


def is_under_vmap() -> bool:
    """For a kernel: whether the thread is taking a step of several clients."""
    return _thread.stream.vmap_level is not None


@contextlib.contextmanager
def keeping_global_generators(device: torch.device) -> Iterator[None]:
    """PyTorch's, NumPy's and Python's are this thread's alone, and are then put back."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    kind = device.type if devices else "cuda"
    with global_generators.borrowed(), torch.random.fork_rng(devices, device_type=kind):
        yield


def seed_global_generators(key: int, device: torch.device) -> None:
    global_generators.seed(key)
    if device.type not in ("cpu", "meta"):
        state = torch.Generator(device).manual_seed(key).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def global_states() -> list[bytes]:
    """Equal for as long as nothing draws from the global generators, or seeds them."""
    _, words, position, *_ = np.random.get_state()
    of_others = repr((random.getstate(), position)).encode()
    return [of_others, np.asarray(words).tobytes(), torch.get_rng_state().numpy().tobytes()]


def _bernoulli(stream: Stream, like: Tensor, p: Any = 0.5) -> Tensor:
    return stream.numbers("uniform", like.shape, like.device) < p


def _uniform(stream: Stream, like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return stream.numbers("uniform", like.shape, like.device) * (high - low) + low


def _normal(stream: Stream, like: Tensor, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
    return stream.numbers("normal", like.shape, like.device) * deviation + mean


# The draws that many clients can make at once. Dropout of every kind is among them.
_KEYED: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("bernoulli_.float", "bernoulli_.Tensor", "bernoulli.p"), _bernoulli),
    "bernoulli.default": lambda stream, p: _bernoulli(stream, p, p),
    "uniform_.default": _uniform,
    "normal_.default": _normal,
}
# `vmap` refuses these before they reach one of those.
_FACTORIES = {
    "rand.default": (torch.empty, _uniform),
    "randn.default": (torch.empty, _normal),
    "rand_like.default": (torch.empty_like, _uniform),
    "randn_like.default": (torch.empty_like, _normal),
}


def _is_own(stream: Stream) -> bool:
    """Under a user's own transform it is not, and the operation comes again after that."""
    return bool(internals.transform_level() == stream.level)


def _draw(name: str, place: int | None, proceed: Any, *args: Any, **options: Any) -> Any:
    """`place` is that of a positional generator. `proceed` runs the operation itself."""
    stream, generator = _thread.stream, options.pop("generator", None)
    if place is not None and len(args) > place:
        generator, args = args[place], args[:place]
    if generator is None and _is_own(stream):
        if name in _KEYED and (name.startswith("bernoulli") or args[0].dtype == torch.float32):
            drawn = _KEYED[name](stream, *args)
            return args[0].copy_(drawn) if "_." in name else drawn.to(args[0].dtype)
        if stream.vmap_level is not None:
            raise RuntimeError(f"{name.partition('.')[0]} draws for one client at a time")
        devices = (x.device for x in (*args, *options.values()) if torch.is_tensor(x))
        generator = stream.generator(options.get("device") or next(devices, "cpu"))
    return proceed(*args, **options, generator=generator)


def _make(empty: Any, fill: Any, proceed: Any, *args: Any, **options: Any) -> Any:
    if is_under_vmap() and _is_own(stream := _thread.stream):
        like = empty(*args, **options)
        if like.dtype == torch.float32:
            return fill(stream, like)
    return proceed(*args, **options)


@functools.cache
def _register() -> None:
    for name, place in internals.operations_with_generators().items():
        internals.intercept(name, functools.partial(_draw, name, place))
    for name, functions in _FACTORIES.items():
        internals.intercept(name, functools.partial(_make, *functions))
