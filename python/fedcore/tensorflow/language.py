"""TensorFlow as a local language of the runtime."""

from collections.abc import Sequence

from fedcore.arrays import using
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
from fedcore.tensorflow import namespace, specs
from fedcore.tensorflow.chunks.fused import FusedPass
from fedcore.tensorflow.chunks.looping import BlockLoop
from fedcore.tensorflow.local import LocalFunction
from fedcore.types import Type


class _TensorFlow(Language):
    name = "TensorFlow"

    def from_formula(
        self, name: str, body: Body, parameters: Sequence[Type], is_pure: bool
    ) -> Function:
        return LocalFunction(name, using(namespace.TENSORFLOW)(body), parameters)

    def hold(self, value: Buffer) -> Buffer:
        return specs.held(value)

    def compile_pass(self, step: Pass) -> CompiledPass:
        return FusedPass(step)

    def compile_fold(self, block: Block) -> CompiledFold:
        return BlockLoop(block, carried=len(block.outputs))


TENSORFLOW = LocalFunction.language = _TensorFlow()
