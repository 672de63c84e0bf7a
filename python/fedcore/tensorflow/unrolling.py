"""Ends the tracing of a Python loop over a dataset, which TensorFlow would unroll for ever."""

import collections
import contextlib
from collections.abc import Sequence

from fedcore.tensorflow.internals import graphs
from fedcore.tensorflow.typing import Tensor

MAX_READS = 1000
"""How many separate `next` ops one iterator may have in a traced function."""


def guard(name: str) -> contextlib.AbstractContextManager[None]:
    """Watches the ops that this thread traces for the function `name`."""
    reads: collections.Counter[object] = collections.Counter()

    def count(op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if op != "IteratorGetNext":
            return
        reads[iterator := inputs[0].ref()] += 1
        if reads[iterator] > MAX_READS:
            raise ValueError(
                f"{name}: expected at most {MAX_READS:,} reads of one iterator while tracing, "
                "found more. A loop over a dataset ends only if AutoGraph converts it, which takes "
                "a `for` statement in a tf.function whose source is in a file; AutoGraph logs a "
                "warning when it cannot. `dataset.reduce` needs no conversion."
            )

    if not graphs.op_callbacks.holds():
        return contextlib.nullcontext()
    return graphs.watching_traced_ops(count)
