"""Tensors that stand for many clients' values, and one op on such tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedcore.tensorflow.graph.editing import replay
from fedcore.tensorflow.typing import Node, Spec, Tensor

MAX_TENSOR_BYTES = 16 << 10
"""Past this size a kernel's overhead no longer matters, and a loop keeps its data in cache."""
# No tensor has this axis, so an op that is given it fails.
_BAD_AXIS = 1000


class NeedsLoopError(Exception):
    """The function is not one to run for many clients at once. The message says why."""


class Layout(NamedTuple):
    """A `Value` without its tensor."""

    spec: Spec
    is_stacked: bool
    contents: Any
    is_in_turns: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """One tensor for all clients or, if it `is_stacked`, one with the clients on its first axis."""

    tensor: Tensor
    is_stacked: bool = False
    # The layouts of what an optional holds. A variable has a list, which its first value fills.
    contents: Sequence[Layout] | None = None
    # Whether it is packed rows of which each item holds those of all the clients of a turn.
    is_in_turns: bool = False

    @property
    def shape(self) -> Any:
        """What is known of the shape that one client has."""
        return self.tensor.shape[1:] if self.is_stacked else self.tensor.shape

    @property
    def layout(self) -> Layout:
        spec = tf.TensorSpec(self.tensor.shape, self.tensor.dtype)
        return Layout(spec, self.is_stacked, self.contents, self.is_in_turns)

    def dynamic_shape(self, dtype: object = tf.int32) -> Tensor:
        if self.shape.is_fully_defined():
            return tf.constant(self.shape.as_list(), dtype)
        return tf.shape(self.tensor, dtype)[int(self.is_stacked) :]

    def size(self, dtype: object = tf.int32) -> Tensor:
        known = self.shape.num_elements()
        return (
            tf.reduce_prod(self.dynamic_shape(dtype))
            if known is None
            else tf.constant(known, dtype)
        )

    def stacked(self, count: Tensor) -> Tensor:
        if self.is_stacked:
            return self.tensor
        if self.tensor.dtype in (tf.variant, tf.resource):
            raise NeedsLoopError("clients choose between lists, datasets or variables")
        shape, same = with_first(count, self.dynamic_shape()), _only_value(self.tensor)
        # Broadcasting takes several times as long as filling.
        spread = tf.broadcast_to(self.tensor, shape) if same is None else tf.fill(shape, same)
        spread.set_shape(of_many(self.shape))
        return spread

    def agreed(self) -> Tensor:
        """The one value that all clients have. If they differ, the graph fails."""
        if not self.is_stacked:
            return self.tensor
        first = self.tensor[0]
        is_same = tf.reduce_all(tf.equal(self.tensor, first))
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_same, data=["they differ"])]):
            return tf.identity(first)


def _only_value(tensor: Tensor) -> Tensor | None:
    """The scalar that all its elements are known to be."""
    if tensor.shape.rank == 0 or tensor.op.type == "Fill":
        return tensor.op.inputs[1] if tensor.shape.rank != 0 else tensor
    known = tf.get_static_value(tensor) if tensor.dtype != tf.string else None
    is_zeros = tensor.op.type == "ZerosLike" or (known is not None and not any(known.tobytes()))
    return tf.zeros([], tensor.dtype) if is_zeros else None


def of_many(shape: Any) -> Any:
    """A static shape with the clients' axis in front."""
    return tf.TensorShape([None]).concatenate(shape)


def with_first(first: Any, rest: Tensor) -> Tensor:
    """A vector, or a matrix, with one more item at its start."""
    known = tf.get_static_value(rest)
    if known is not None and not tf.is_tensor(first):
        return tf.constant(np.insert(known, 0, first, 0), rest.dtype)
    return tf.concat([tf.cast([first], rest.dtype), rest], 0)


@dataclasses.dataclass(frozen=True)
class Op:
    """A node, and its inputs for `count` clients."""

    node: Node
    inputs: Sequence[Value]
    count: Tensor

    def attr(self, name: str) -> Any:
        return self.node.attr[name]

    def stacked(self, index: int) -> Tensor:
        return self.inputs[index].stacked(self.count)

    def all_stacked(self) -> list[Tensor]:
        return [value.stacked(self.count) for value in self.inputs]

    def shared(self, index: int) -> Tensor:
        if self.inputs[index].is_stacked:
            raise NeedsLoopError(f"it uses {self.node.op} with a size or an axis from the client")
        return self.inputs[index].tensor

    def rank(self, index: int) -> int:
        if (rank := self.inputs[index].shape.rank) is None:
            raise NeedsLoopError(f"the rank of an input of its {self.node.op} is not known")
        return rank

    def axes(self, index: int, of: int = 0, extra: int = 0) -> Tensor:
        """The axes in one input, moved past the clients' axis of the input `of`.

        `extra` is the number of axes that the op adds.
        """
        axes, value = self.shared(index), self.inputs[of]
        rank, known = value.shape.rank, tf.get_static_value(axes)
        if rank is not None and known is not None:
            moved = np.where(known < 0, known + rank + extra, known)
            return tf.constant(np.where(moved < 0, _BAD_AXIS, moved + 1), axes.dtype)
        rank = tf.cast(tf.size(value.dynamic_shape()), axes.dtype) + extra
        moved = tf.where(axes < 0, axes + rank, axes)
        return tf.where(moved < 0, tf.constant(_BAD_AXIS, axes.dtype), moved + 1)

    def aligned(self) -> list[Tensor]:
        """The inputs, shaped so that they broadcast as one client's do."""
        rank = max(map(self.rank, range(len(self.inputs))))
        tensors = []
        for value in self.inputs:
            tensor = value.tensor
            for _ in range(rank - value.shape.rank if value.is_stacked else 0):
                tensor = tf.expand_dims(tensor, 1)
            tensors.append(tensor)
        return tensors

    def again(self, *inputs: Tensor, **changed: Any) -> list[Tensor]:
        return replay(self.node, inputs, **changed)
