"""TensorFlow as a local language of the runtime."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.runtime.language import (
    Buffer,
    CompiledFold,
    CompiledPass,
    Formula,
    Function,
    Language,
)
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Block
from fedcore.tensorflow import leaving_out, specs
from fedcore.tensorflow.chunks.fused import FusedPass
from fedcore.tensorflow.chunks.looping import BlockLoop
from fedcore.tensorflow.local import LocalFunction
from fedcore.types import Type, tensors


class _TensorFlow(Language):
    name = "TensorFlow"

    def from_formula(self, name: str, formula: Formula, parameters: Sequence[Type]) -> Function:
        return LocalFunction(name, functools.partial(formula, _cast), parameters)

    def hold(self, value: Buffer) -> Buffer:
        return specs.held(value)

    def compile_pass(self, step: Pass) -> CompiledPass:
        return FusedPass(step)

    def compile_fold(self, block: Block) -> CompiledFold:
        return BlockLoop(block, carried=len(block.outputs))

    def neutralise(
        self, flags: Sequence[Type], kinds: Sequence[Type], fills: Sequence[Any] | None
    ) -> Function:
        return leaving_out.neutralise(flags, kinds, fills)

    def undo(
        self, flags: Sequence[Type], after: Sequence[Type], before: Sequence[Type]
    ) -> Function:
        return leaving_out.undo(flags, after, before)


def _cast(tensor: Any, dtype: tensors.DType) -> Any:
    return tf.cast(tensor, specs.tf_dtype(dtype))


TENSORFLOW = LocalFunction.language = _TensorFlow()
