"""The maps that keep a dropped client's values from an aggregation."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow import stacks
from fedcore.tensorflow.local import LocalFunction
from fedcore.types import Type

# A branch costs a client less than a pass over more elements than this.
_MAX_SELECTED = 4096


def neutralise(
    flags: Sequence[Type], kinds: Sequence[Type], fills: Sequence[Any] | None
) -> LocalFunction:
    def body(*leaves: Any) -> list[Any]:
        is_kept, tensors = _split(leaves, len(flags))
        groups = stacks.groups(tensors)
        joined = stacks.join(tensors, groups)

        def select() -> list[Any]:
            others = (
                tf.constant(fills[group[0]], x.dtype) if fills else tf.zeros([], x.dtype)
                for x, group in zip(joined, groups, strict=True)
            )
            return [tf.where(is_kept, *pair) for pair in zip(joined, others, strict=True)]

        is_small = sum(x.shape.num_elements() or 0 for x in joined) <= _MAX_SELECTED
        chosen = select() if is_small else tf.cond(is_kept, lambda: joined, select)
        return stacks.split(tf.nest.flatten(chosen), groups)

    return LocalFunction("leave_out_dropped", body, [*flags, *kinds])


def undo(flags: Sequence[Type], after: Sequence[Type], before: Sequence[Type]) -> LocalFunction:
    def body(*leaves: Any) -> list[Any]:
        is_kept, states = _split(leaves, len(flags))
        chosen = tf.cond(is_kept, lambda: states[: len(after)], lambda: states[len(after) :])
        return tf.nest.flatten(chosen)

    return LocalFunction("leave_out_dropped", body, [*flags, *after, *before])


def _split(leaves: Sequence[Any], flags: int) -> tuple[Any, list[Any]]:
    return tf.equal(tf.add_n(list(leaves[:flags])), 0), list(leaves[flags:])
