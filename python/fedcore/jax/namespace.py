"""JAX under the names that formulas use."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from fedcore import structure
from fedcore.arrays.namespace import Namespace, Tensor
from fedcore.types.arrays import Array

_Result = TypeVar("_Result")


class _Jax(Namespace):
    def is_tensor(self, x: object) -> bool:
        return isinstance(x, jax.Array)

    def from_host(self, array: Array) -> Tensor:
        return jnp.array(array)

    def cond(
        self, condition: Tensor, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
    ) -> _Result:
        nests: list[_Result] = []

        def flat(branch: Callable[[], _Result]) -> list[Tensor]:
            nests.append(branch())
            return list(map(self.asarray, structure.flatten(nests[-1])))

        chosen = jax.lax.cond(condition, lambda: flat(if_true), lambda: flat(if_false))
        return structure.pack_sequence_as(nests[0], chosen)


JAX = _Jax(jnp)


def namespace_of(value: object) -> Namespace:
    return JAX
