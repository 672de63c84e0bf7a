"""A cell's two loops over time, as a rule with a hand-written gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore.keras.recurrent import gradients
from fedcore.keras.recurrent.cells import Cell, History
from fedcore.keras.recurrent.gradients import Tensors
from fedcore.tensorflow.typing import Tensor


def run(
    cell: Cell, inputs: Tensor, weights: Tensors, states: Tensors, mask: Tensor | None
) -> Tensors:
    """The first state after each step, then each last state. Where `mask` is false, they stay."""
    masks = [] if mask is None else [mask]
    rule = _Recurrence(cell, len(weights), len(states), bool(masks))
    return gradients.apply(rule, [inputs, *weights, *states, *masks])


def forward_loop(
    cell: Cell, weights: Tensors, states: Tensors, inputs: Tensor, mask: Tensor | None
) -> tuple[Tensors, Tensors]:
    """The last states, and the sequences of each state and gate."""

    def step(old: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        new, gates = cell.step(weights, old, items[0])
        if mask is not None:
            new = [tf.where(items[1], *pair) for pair in zip(new, old, strict=True)]
        return new, [*new, *gates]

    return _scan(step, states, [inputs] if mask is None else [inputs, mask], backwards=False)


def backward_loop(
    cell: Cell, transposed: Tensors, last_slopes: Tensors, output_slopes: Tensor, factors: Tensors
) -> tuple[Tensors, Tensors]:
    """The first states' gradients, and the sequences of what `cell.step_back` finds."""

    def step(slopes: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        return cell.step_back(transposed, [slopes[0] + items[0], *slopes[1:]], items[1:])

    return _scan(step, last_slopes, [output_slopes, *factors], backwards=True)


@dataclasses.dataclass(frozen=True)
class _Recurrence:
    cell: Cell
    weights: int
    states: int
    is_masked: bool

    @property
    def name(self) -> str:
        cell = f"{type(self.cell).__name__}_{self.cell.activation_name}"
        return f"{cell}_{self.weights}_{'masked' if self.is_masked else 'whole'}"

    def _parts(self, given: Tensors) -> tuple[Tensor, Tensors, Tensors, Tensor | None]:
        inputs, *rest = given
        mask = rest.pop() if self.is_masked else None
        return inputs, rest[: self.weights], rest[self.weights :], mask

    def forward(self, given: Tensors) -> tuple[Tensors, Tensors]:
        inputs, weights, states, mask = self._parts(given)
        last, (outputs, *kept) = forward_loop(self.cell, weights, states, inputs, mask)
        return [outputs, *last], kept

    def backward(self, given: Tensors, results: Tensors, kept: Tensors, slopes: Tensors) -> Tensors:
        _, weights, states, mask = self._parts(given)
        after, gates = [results[0], *kept[: self.states - 1]], kept[self.states - 1 :]
        before = [
            tf.concat([first[tf.newaxis], later[:-1]], axis=0)
            for first, later in zip(states, after, strict=True)
        ]
        history = History(before, after, gates, mask)
        # A product with a transposed operand would rearrange the matrix in every step.
        transposed = [tf.transpose(weight) for weight in weights if weight.shape.rank == 2]
        factors = self.cell.factors(history)
        first, found = backward_loop(self.cell, transposed, slopes[1:], slopes[0], factors)
        return [*self.cell.gradients(history, found, weights), *first]


def _scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    first: Tensors,
    sequences: Tensors,
    *,
    backwards: bool,
) -> tuple[Tensors, Tensors]:
    """Runs `carried, written = step(carried, items)`. Gives the last carried, and all written."""
    known_length = sequences[0].shape[0]
    length = tf.shape(sequences[0])[0] if known_length is None else known_length
    sources = [
        tf.TensorArray(
            whole.dtype, length, clear_after_read=False, element_shape=whole.shape[1:]
        ).unstack(whole)
        for whole in sequences
    ]
    # Only the shapes of this step are used, so it never runs.
    examples = step(first, [source.read(0) for source in sources])[1]
    lists = [tf.TensorArray(item.dtype, length, element_shape=item.shape) for item in examples]

    def body(
        time: Tensor, carried: Tensors, lists: Sequence[Any]
    ) -> tuple[Tensor, Tensors, Sequence[Any]]:
        new, written = step(carried, [source.read(time) for source in sources])
        for tensor, old in zip(new, carried, strict=True):
            tensor.set_shape(old.shape)
        lists = [items.write(time, item) for items, item in zip(lists, written, strict=True)]
        return time + (-1 if backwards else 1), list(new), lists

    _, last, lists = tf.while_loop(
        lambda *_: True,
        body,
        (length - 1 if backwards else 0, list(first), lists),
        parallel_iterations=1,
        # XLA can differentiate only a loop that has this bound.
        maximum_iterations=length,
    )
    stacks = [items.stack() for items in lists]
    for stack, item in zip(stacks, examples, strict=True):
        stack.set_shape([known_length, *item.shape])
    return last, stacks
