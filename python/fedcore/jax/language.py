"""JAX as a local language of the runtime."""

from collections.abc import Sequence

from fedcore.arrays import using
from fedcore.jax import local, namespace
from fedcore.jax.chunks import JaxPass
from fedcore.jax.folding import JaxFold
from fedcore.jax.local import JaxFunction, wide_numbers
from fedcore.runtime.language import (
    Body,
    Buffer,
    CompiledFold,
    CompiledPass,
    Function,
    Language,
)
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Block
from fedcore.types import Type


class _Jax(Language):
    name = "JAX"

    def from_formula(
        self, name: str, body: Body, parameters: Sequence[Type], is_pure: bool
    ) -> Function:
        with wide_numbers(), using(namespace.JAX):
            return JaxFunction(name, body, parameters)

    def hold(self, value: Buffer) -> Buffer:
        return local.hold(value)

    def compile_pass(self, step: Pass) -> CompiledPass:
        return JaxPass(step)

    def compile_fold(self, block: Block) -> CompiledFold:
        return JaxFold(block)


JAX = JaxFunction.language = _Jax()
