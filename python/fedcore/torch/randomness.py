"""Random numbers of each client's own, though PyTorch has one generator for all threads.

A kernel for each random operation is registered under a dispatch key that only a thread inside
`drawing` has, so other operations and other threads pay nothing. That thread's `get_rng_state`,
`set_rng_state` and `manual_seed` act on its stream too: `torch.utils.checkpoint` would otherwise
rewind the generator under a data set that another thread is reading.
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


def key_of(arrays: Sequence[Array]) -> int:
    """64 bits that depend on all the bytes."""
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return int.from_bytes(digest.digest(), "little")


class Stream:
    """The numbers of one step: of a client, or of several if they are `under_vmap`."""

    def __init__(self, keys: Keys, under_vmap: bool = False) -> None:
        self._find_keys, self.draws = keys, 0
        self._keys: Array | None = None
        self.vmap_level = internals.transform_level() if under_vmap else None
        self.level = self.vmap_level
        # It makes all draws once the step has given a seed, or a state from elsewhere.
        self.seeded: torch.Generator | None = None
        # How many draws had been made at each state that the step asked for.
        self.saved: dict[bytes, int] = {}

    def keys(self) -> Array:
        if self._keys is None:
            # Finding them may read a user's data set, which may draw.
            with internals.outside_transforms(), internals.outside_step(), _with_stream(None):
                self._keys = self._find_keys()
        return self._keys

    def numbers(self, distribution: str, shape: Sequence[int], device: Any) -> Tensor:
        """Float32s that depend only on a client's key, and on how many draws it has made."""
        self.draws += 1
        streams = self._streams(self.draws)
        words = np.empty(len(streams) * math.prod(shape), np.uint32)
        _core.draw_keyed(distribution, streams.reshape(-1), words)
        with internals.outside_transforms():
            drawn = torch.from_numpy(words.view(np.float32).reshape(len(streams), *shape))
            if self.vmap_level is None:
                return drawn[0].to(device)
            return internals.batched(drawn.to(device), self.vmap_level)

    def generator(self, device: Any) -> torch.Generator:
        """For one draw."""
        self.draws += 1
        return self._generator(self.draws, device)

    def _generator(self, draws: int, device: Any = "cpu") -> torch.Generator:
        key, _, number = twins.mixed(self._streams(draws)[0]).tolist()
        return torch.Generator(device).manual_seed(key ^ number)

    def _streams(self, draws: int) -> Array:
        streams = np.zeros((len(keys := self.keys()), 3), np.uint64)
        streams[:, 0], streams[:, 2] = keys, draws
        return streams

    # The rest is what `torch.random` asks of its generator.

    def get_state(self) -> Tensor:
        if self.seeded:
            return self.seeded.get_state()
        state = self._generator(self.draws + 1).get_state()
        self.saved[_bytes_of(state)] = self.draws
        return state

    def set_state(self, state: Tensor) -> None:
        if (draws := self.saved.get(_bytes_of(state))) is None:
            self._unshared().set_state(state)
        else:
            self.draws, self.seeded = draws, None

    def manual_seed(self, seed: int) -> torch.Generator:
        return self._unshared().manual_seed(seed)

    def seed(self) -> int:
        return int(self._unshared().seed())

    def initial_seed(self) -> int:
        self._check_alone()
        return int((self.seeded or self._generator(0)).initial_seed())

    def _unshared(self) -> torch.Generator:
        self._check_alone()
        self.seeded = self.seeded or torch.Generator()
        return self.seeded

    def _check_alone(self) -> None:
        if self.vmap_level is not None:
            raise RuntimeError("a seed is for one client at a time")


def _bytes_of(state: Tensor) -> bytes:
    with internals.outside_transforms():
        return bytes(state.numpy())


class _ThreadsGenerator:
    """Stands for PyTorch's generator: the thread's stream, if it has one."""

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_thread, "stream", None) or torch.default_generator, name)


@contextlib.contextmanager
def _with_stream(stream: Stream | None) -> Iterator[None]:
    outer, _thread.stream = getattr(_thread, "stream", None), stream
    try:
        yield
    finally:
        _thread.stream = outer


@contextlib.contextmanager
def drawing(stream: Stream) -> Iterator[None]:
    """Within the block, this thread's operations that have no generator draw from `stream`."""
    _register()
    stream.level = internals.transform_level()
    with (
        _with_stream(stream),
        internals.intercepting(),
        internals.generator_as(_ThreadsGenerator()),
    ):
        yield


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
    generator = generator or stream.seeded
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
