"""A local computation in JAX, as the runtime sees it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.extend
import numpy as np

from fedcore.jax import programs
from fedcore.runtime.language import Buffer, Function
from fedcore.runtime.plan.steps import Block
from fedcore.runtime.values.columns import host_array
from fedcore.types import Type


def check_version() -> None:
    # Before that, a trace's constants change their width with the setting that it is run under.
    if jax.__version_info__ < (0, 8):
        raise ImportError(f"JAX: expected version 0.8 or later, found {jax.__version__}.")


def wide_numbers() -> contextlib.AbstractContextManager[None]:
    """Keeps JAX from narrowing 64-bit values. It holds for this thread alone."""
    return jax.enable_x64(True)


def is_wide(kind: Any) -> bool:
    return kind.dtype.itemsize >= (16 if kind.dtype.kind == "c" else 8)


def spec_of(kind: Any) -> Any:
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)


def hold(value: Buffer) -> Buffer:
    if isinstance(value, jax.Array):
        return value
    with wide_numbers():
        # A copy, since JAX may read the caller's memory after the call has returned.
        return jax.device_put(np.array(host_array(value)))


class JaxFunction(Function):
    """`function` maps one array for each of `parameters` to a list. It is traced here, once.

    Its `language` is built on this class, and sets itself.
    """

    def __init__(self, name: str, function: Callable[..., Any], parameters: Sequence[Type]) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        traced = jax.make_jaxpr(function)(*map(spec_of, parameters))
        with wide_numbers():
            self.traced = programs.with_own_constants(traced)
        # For use inside another trace, under `wide_numbers`.
        self.call: Callable[..., list[Any]] = jax.extend.core.jaxpr_as_fun(self.traced)
        self._compiled = jax.jit(self.call)
        self.is_pure = not self.traced.effects

    def run(self, arguments: Sequence[Buffer], client: int | None = None) -> list[Buffer]:
        with wide_numbers():
            return self._compiled(*map(hold, arguments))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.name} is written in JAX")


def call_block(block: Block, values: Sequence[Any]) -> list[Any]:
    """Inside a trace: the block's outputs for one client."""
    return block.replay(values, lambda function, inputs: function.call(*inputs))
