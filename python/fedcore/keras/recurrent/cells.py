"""One time step of an LSTM or a GRU, forward and backward.

Whatever does not depend on the step before is left out of the steps, and done for all at once.
Sequences are [time, batch, width]. A step's `inputs` have been through the input kernel.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from fedcore.keras.recurrent.gradients import Tensors
from fedcore.tensorflow.typing import Tensor


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    # From the activation's output and that output's gradient.
    gradient: Callable[[Tensor, Tensor], Tensor]


def _through_sigmoid(output: Tensor, slope: Tensor) -> Tensor:
    return tf.raw_ops.SigmoidGrad(y=output, dy=slope)


ACTIVATIONS = {
    "tanh": Activation(tf.tanh, lambda y, slope: tf.raw_ops.TanhGrad(y=y, dy=slope)),
    "relu": Activation(
        tf.nn.relu, lambda y, slope: tf.raw_ops.ReluGrad(gradients=slope, features=y)
    ),
    "sigmoid": Activation(tf.sigmoid, _through_sigmoid),
    "linear": Activation(lambda x: x, lambda _, slope: slope),
}


class History(NamedTuple):
    """The forward pass. Each state is a sequence, as it was `before` and `after` each step."""

    before: Tensors
    after: Tensors
    gates: Tensors
    # [time, batch, 1], and false where a step is skipped. None if none is.
    mask: Tensor | None

    def unless_skipped(self, factor: Tensor, otherwise: float = 0) -> Tensor:
        if self.mask is None:
            return factor
        return tf.where(self.mask, factor, tf.constant(otherwise, factor.dtype))


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """Its first state is its output. Its weights are its matrices, then a bias if it has one."""

    activation_name: str

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.activation_name]

    @abc.abstractmethod
    def step(self, weights: Tensors, states: Tensors, inputs: Tensor) -> tuple[Tensors, Tensors]:
        """The new states, and the gates that the backward pass needs."""

    @abc.abstractmethod
    def factors(self, history: History) -> Tensors:
        """The sequences that `step_back` multiplies by. A skipped step passes gradients on."""

    @abc.abstractmethod
    def step_back(
        self, transposed: Tensors, slopes: Tensors, factors: Tensors
    ) -> tuple[Tensors, Tensors]:
        """From the new states' gradients, the old states', and what `gradients` needs."""

    @abc.abstractmethod
    def gradients(self, history: History, found: Tensors, weights: Tensors) -> Tensors:
        """The gradients of the inputs and of each weight."""


class Lstm(Cell):
    def step(self, weights: Tensors, states: Tensors, inputs: Tensor) -> tuple[Tensors, Tensors]:
        output, memory = states
        sums = tf.split(inputs + tf.matmul(output, weights[0]), 4, axis=1)
        admit, keep, emit = (tf.sigmoid(sums[index]) for index in (0, 1, 3))
        candidate = self.activation.apply(sums[2])
        memory = keep * memory + admit * candidate
        return [emit * self.activation.apply(memory), memory], [admit, keep, candidate, emit]

    def factors(self, history: History) -> Tensors:
        admit, keep, candidate, emit = history.gates
        shown = self.activation.apply(history.after[1])
        to_sums = [
            _through_sigmoid(admit, candidate),
            _through_sigmoid(keep, history.before[1]),
            self.activation.gradient(candidate, admit),
            _through_sigmoid(emit, shown),
        ]
        factors = [
            history.unless_skipped(self.activation.gradient(shown, emit)),
            history.unless_skipped(tf.concat(to_sums, axis=2)),
            history.unless_skipped(keep, 1),
        ]
        if history.mask is not None:
            factors.append(tf.cast(~history.mask, keep.dtype))
        return factors

    def step_back(
        self, transposed: Tensors, slopes: Tensors, factors: Tensors
    ) -> tuple[Tensors, Tensors]:
        output, memory = slopes
        to_memory, to_sums, keep, *skipped = factors
        memory += output * to_memory
        sums = tf.concat([memory, memory, memory, output], axis=1) * to_sums
        earlier = tf.matmul(sums, transposed[0])
        return [earlier + output * skipped[0] if skipped else earlier, memory * keep], [sums]

    def gradients(self, history: History, found: Tensors, weights: Tensors) -> Tensors:
        return [found[0], _matrix_gradient(history.before[0], found[0])]


class GruResetAfter(Cell):
    """The reset gate scales the recurrent product."""

    def step(self, weights: Tensors, states: Tensors, inputs: Tensor) -> tuple[Tensors, Tensors]:
        (output,), (matrix, *bias) = states, weights
        product = tf.matmul(output, matrix)
        inner = tf.split(tf.nn.bias_add(product, bias[0]) if bias else product, 3, axis=1)
        outer = tf.split(inputs, 3, axis=1)
        keep, reset = (tf.sigmoid(outer[index] + inner[index]) for index in (0, 1))
        candidate = self.activation.apply(outer[2] + reset * inner[2])
        return [_blend(keep, output, candidate)], [keep, candidate, reset, inner[2]]

    def factors(self, history: History) -> Tensors:
        keep, _, reset, inner = history.gates
        to_keep, to_candidate = _blend_factors(self.activation, history)
        to_inner = [to_keep, _through_sigmoid(reset, to_candidate * inner), to_candidate * reset]
        return [tf.concat(to_inner, axis=2), history.unless_skipped(keep, 1)]

    def step_back(
        self, transposed: Tensors, slopes: Tensors, factors: Tensors
    ) -> tuple[Tensors, Tensors]:
        (output,), (to_inner, keep) = slopes, factors
        inner = tf.concat([output] * 3, axis=1) * to_inner
        return [output * keep + tf.matmul(inner, transposed[0])], [inner, output]

    def gradients(self, history: History, found: Tensors, weights: Tensors) -> Tensors:
        inner, output = found
        candidate = output * _blend_factors(self.activation, history)[1]
        inputs = tf.concat([inner[:, :, : 2 * output.shape[2]], candidate], axis=2)
        bias = [tf.reduce_sum(inner, axis=[0, 1]) for _ in weights[1:]]
        return [inputs, _matrix_gradient(history.before[0], inner), *bias]


class GruResetBefore(Cell):
    """The reset gate scales the state. One matrix gives the gates, and another the candidate."""

    def step(self, weights: Tensors, states: Tensors, inputs: Tensor) -> tuple[Tensors, Tensors]:
        (output,), units = states, states[0].shape[1]
        gates, candidate = tf.split(inputs, [2 * units, units], axis=1)
        keep, reset = tf.split(tf.sigmoid(gates + tf.matmul(output, weights[0])), 2, axis=1)
        candidate = self.activation.apply(candidate + tf.matmul(reset * output, weights[1]))
        return [_blend(keep, output, candidate)], [keep, candidate, reset]

    def factors(self, history: History) -> Tensors:
        keep, _, reset = history.gates
        to_keep, to_candidate = _blend_factors(self.activation, history)
        to_gates = tf.concat([to_keep, _through_sigmoid(reset, history.before[0])], axis=2)
        return [to_candidate, to_gates, history.unless_skipped(keep, 1), reset]

    def step_back(
        self, transposed: Tensors, slopes: Tensors, factors: Tensors
    ) -> tuple[Tensors, Tensors]:
        (output,), (to_candidate, to_gates, keep, reset) = slopes, factors
        candidate = output * to_candidate
        scaled = tf.matmul(candidate, transposed[1])
        gates = tf.concat([output, scaled], axis=1) * to_gates
        earlier = output * keep + scaled * reset + tf.matmul(gates, transposed[0])
        return [earlier], [gates, candidate]

    def gradients(self, history: History, found: Tensors, weights: Tensors) -> Tensors:
        (gates, candidate), before = found, history.before[0]
        return [
            tf.concat(found, axis=2),
            _matrix_gradient(before, gates),
            _matrix_gradient(history.gates[2] * before, candidate),
        ]


def _blend(keep: Tensor, old: Tensor, candidate: Tensor) -> Tensor:
    return candidate + keep * (old - candidate)


def _blend_factors(activation: Activation, history: History) -> tuple[Tensor, Tensor]:
    """How a GRU's output changes with the sums behind its keep gate and its candidate."""
    keep, candidate, *_ = history.gates
    return (
        history.unless_skipped(_through_sigmoid(keep, history.before[0] - candidate)),
        history.unless_skipped(activation.gradient(candidate, 1 - keep)),
    )


def _as_rows(sequence: Tensor) -> Tensor:
    return tf.reshape(sequence, [-1, sequence.shape[2]])


def _matrix_gradient(multiplied: Tensor, slopes: Tensor) -> Tensor:
    return tf.matmul(_as_rows(multiplied), _as_rows(slopes), transpose_a=True)
