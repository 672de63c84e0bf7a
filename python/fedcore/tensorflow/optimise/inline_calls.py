"""Runs a function on the calling thread, where `limit_kernel_threads` reaches its kernels.

TensorFlow hands a function to a pool of its own, but runs a single op at once. So this runs a call
op. TensorFlow keeps what it compiles for an op under the op's numbers of inputs and outputs, and
can only forget all of that together. Unused inputs give each living function numbers of its own.
"""

import itertools
import weakref
from collections.abc import Sequence

import tensorflow as tf

from fedcore.tensorflow.internals.running import Cancellation, forget_call_op, run_op
from fedcore.tensorflow.internals.tensors import eager_tensor
from fedcore.tensorflow.typing import Definition, Tensor

_OP = "StatefulPartitionedCall"
_taken: dict[tuple[int, int], object] = {}


class InlineCall:
    """Made before `definition` is registered, since it may add inputs to it."""

    def __init__(self, definition: Definition) -> None:
        signature = definition.signature
        given, self._outputs, mine = len(signature.input_arg), len(signature.output_arg), object()
        counts = ((inputs, self._outputs) for inputs in itertools.count(given))
        count = next(count for count in counts if _taken.setdefault(count, mine) is mine)
        weakref.finalize(self, _release, count).atexit = False
        for index in range(given, count[0]):
            signature.input_arg.add(name=f"fedcore_unused{index}", type=tf.bool.as_datatype_enum)
        self._unused = [eager_tensor(False, tf.bool)] * (count[0] - given)
        self._attrs = (
            *("Tin", [argument.type for argument in signature.input_arg]),
            *("Tout", [argument.type for argument in signature.output_arg]),
            *("f", signature.name, "config", ""),
        )

    def __call__(
        self, inputs: Sequence[Tensor], attrs: tuple[object, ...], cancel: Cancellation | None
    ) -> list[Tensor]:
        given = [*inputs, *self._unused]
        return run_op(_OP, self._outputs, given, self._attrs + attrs, cancel)


def _release(count: tuple[int, int]) -> None:
    forget_call_op(_OP, *count)
    del _taken[count]
