"""JAX under the names that formulas use."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import Array as Tensor

from fedcore.arrays import randomness
from fedcore.arrays.namespace import Namespace
from fedcore.types import TensorType
from fedcore.types.arrays import Array

_Result = TypeVar("_Result")


class _Jax(Namespace):
    def is_tensor(self, x: object) -> bool:
        return isinstance(x, jax.Array)

    def from_host(self, array: Array) -> Tensor:
        return jnp.array(array)

    def inner(self, x: Tensor, y: Tensor) -> Tensor:
        # A GPU would otherwise keep three digits.
        return jnp.inner(x, y, precision="highest")

    def call_numpy(
        self, function: Callable[..., Any], result: TensorType, *given: Tensor, is_pure: bool = True
    ) -> Tensor:
        """It is an effect, so no two clients share a call. JAX may narrow 64-bit numbers."""

        def call(*arrays: Any) -> Array:
            return np.asarray(function(*map(np.asarray, arrays)), result.dtype)

        spec = jax.ShapeDtypeStruct(result.shape, result.dtype)
        return jax.experimental.io_callback(call, spec, *given)

    def chances(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        if key is None:
            words = self.call_numpy(
                lambda: randomness.generator().integers(2**32, size=2), TensorType(np.uint32, [2])
            )
        else:
            bits = x.ravel().view(np.uint32)
            own = jnp.sum(bits * (2 * jnp.arange(len(bits), dtype=np.uint32) + 1), dtype=np.uint32)
            words = jnp.stack([key[0].astype(np.uint32) ^ own, key[1].astype(np.uint32)])
        return jax.random.uniform(
            jax.random.wrap_key_data(words, impl="threefry2x32"), x.shape, x.dtype
        )

    def number_from(self, function: Callable[[Any], Any], number: Tensor) -> Tensor:
        try:
            return super().number_from(function, number)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # Python's own `if` and `math` need the number itself.
            kind = jax.ShapeDtypeStruct((), np.float32)
            return jax.pure_callback(
                lambda x: np.float32(function(np.asarray(x)[()])), kind, number
            )

    def cond(
        self, condition: Tensor, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
    ) -> _Result:
        return self.traced_cond(functools.partial(jax.lax.cond, condition), if_true, if_false)


JAX = _Jax(jnp)


def namespace_of(value: object) -> Namespace:
    return JAX
