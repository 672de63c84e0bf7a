"""Keras's LSTM and GRU, with the products that need no earlier step taken out of the time loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from fedcore.keras.recurrent import cells, comparison, gradients, recurrence
from fedcore.keras.recurrent.gradients import Tensors
from fedcore.keras.typing import Config, Nest, RecurrentCell, RecurrentLayer, Training
from fedcore.tensorflow import placement
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.typing import Spec, Tensor


class Order(NamedTuple):
    """The settings of a layer that say how it walks through time, and what it returns."""

    go_backwards: bool
    zero_output_for_mask: bool
    return_sequences: bool


_Settings = tuple[tuple[str, object], ...]
# The arguments of `time_loop`.
_Call = tuple[RecurrentLayer, Tensor, Nest, Tensor | None, Training]
# These only name a layer, size it, or fill its weights.
_OWN_TO_A_LAYER = ("name", "units", "seed", "stateful", "trainable")


def covered(own: Callable[..., Any], args: Any, kwargs: Any) -> _Call | None:
    """The arguments for `time_loop`, if that gives what this call of Keras's `own` loop would."""
    try:
        call = layer, sequences, _, mask, training = _arguments(*args, **kwargs)
        if not _has_fast_form(*call):
            return None
        cell = layer.cell
        settings = _settings(cell.get_config(), activation=_activation_name(cell))
        order = _settings(keras.layers.RNN.get_config(layer))
    except (TypeError, AttributeError, NotImplementedError):
        return None  # This Keras has other arguments or attributes.
    is_training = not tf.is_tensor(training) and bool(training)
    kind: Any = type(cell)
    form = (kind, settings, order, sequences.dtype.name, mask is not None, is_training)
    return call if gradients.can_be_attached() and same_as_keras.holds(own, *form) else None


def _arguments(
    layer: RecurrentLayer,
    /,
    sequences: Tensor,
    initial_state: Nest,
    mask: Tensor | None,
    training: Training = False,
) -> _Call:
    return layer, sequences, initial_state, mask, training


def _settings(config: Config, **others: object) -> _Settings:
    """All that may change the arithmetic, including options that a later Keras adds."""
    plain = {k: v for k, v in config.items() if isinstance(v, bool | int | float | str | None)}
    return tuple(item for item in {**plain, **others}.items() if item[0] not in _OWN_TO_A_LAYER)


@assumption("the arithmetic of Keras's LSTM and GRU")
def same_as_keras(
    own: Callable[..., Any],
    kind: Callable[..., RecurrentCell],
    settings: _Settings,
    order: _Settings,
    dtype: str,
    is_masked: bool,
    training: bool,
) -> bool:
    # The default initializers would draw from Python's generator.
    fills = dict.fromkeys(("kernel_initializer", "recurrent_initializer"), "zeros")
    options = {**dict(settings), **fills, "recurrent_activation": "sigmoid", "dtype": dtype}
    cell = kind(comparison.UNITS, seed=1, **options)
    layer = keras.layers.RNN(cell, **{**dict(order), "dtype": dtype})
    layer.build((comparison.BATCH, comparison.TIME, comparison.FEATURES))
    example = comparison.Example(dtype, len(layer.state_size), is_masked)
    for weight in cell.weights:
        weight.assign(example.drawn(weight.shape))
    call = (layer, example.sequences, example.states, example.mask, training)
    sources = [example.sequences, *example.states, *(weight.value for weight in cell.weights)]
    return comparison.agree(lambda: own(*call), lambda: time_loop(*call), sources)


def _has_fast_form(
    layer: RecurrentLayer, sequences: Tensor, states: Nest, mask: Tensor | None, training: Training
) -> bool:
    cell = layer.cell
    if type(cell) not in (keras.layers.LSTMCell, keras.layers.GRUCell) or "call" in vars(cell):
        return False
    if layer.unroll or tf.executing_eagerly() or placement.has_accelerator():
        return False
    # The first implementation drops other inputs for each gate.
    drops_by_gate = cell.recurrent_dropout or (cell.dropout and cell.implementation == 1)
    states = tf.nest.flatten(states)
    return (
        not (drops_by_gate and (tf.is_tensor(training) or training))
        and cell.built
        and cell.activity_regularizer is None
        and cell.recurrent_activation in (keras.activations.sigmoid, tf.sigmoid)
        and _activation_name(cell) is not None
        and _has_rank(sequences, 3)
        and (mask is None or _has_rank(mask, 2))
        and len(states) == len(layer.state_size)
        and all(_has_rank(state, 2) and state.shape[1] in (None, cell.units) for state in states)
        and sequences.shape[2] in (None, cell.kernel.shape[0])
        and sequences.dtype in (tf.float32, tf.float64)
        and layer.dtype_policy.name == cell.dtype_policy.name == sequences.dtype.name
    )


def _has_rank(tensor: object, rank: int) -> bool:
    return (
        isinstance(tensor, tf.Tensor | keras.Variable) and tf.TensorShape(tensor.shape).rank == rank
    )


def _activation_name(cell: RecurrentCell) -> str | None:
    for name, activation in cells.ACTIVATIONS.items():
        if cell.activation in (getattr(keras.activations, name), activation.apply):
            return name
    return None


def time_loop(
    layer: RecurrentLayer, sequences: Tensor, states: Nest, mask: Tensor | None, training: Training
) -> tuple[Tensor, Tensor, Tensors]:
    """The last output, all outputs and the last states."""
    if 0 < layer.cell.dropout < 1 and training:
        # The layer has drawn one mask for all steps of this call.
        sequences *= layer.cell.get_dropout_mask(sequences[:, 0])[:, tf.newaxis]
    cell, bias, weights = _read(layer.cell)
    order = Order(layer.go_backwards, layer.zero_output_for_mask, layer.return_sequences)
    return run(cell, layer.cell.kernel, bias, weights, order, sequences, states, mask)


def run(
    cell: cells.Cell,
    kernel: Spec,
    bias: Tensor | None,
    weights: Tensors,
    order: Order,
    sequences: Tensor,
    states: Nest,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensors]:
    """`time_loop`, from the inputs' kernel and bias and the weights of the steps."""
    units = weights[0].shape[0]
    inputs = _project_inputs(_in_order_of_steps(order, sequences), kernel, bias)
    length, batch, _ = tf.unstack(tf.shape(inputs))
    states = [tf.broadcast_to(item, [batch, units]) for item in tf.nest.flatten(states)]
    for state in states:
        state.set_shape([inputs.shape[1], units])
    if mask is not None:
        mask = _in_order_of_steps(order, tf.cast(mask, tf.bool)[:, :, tf.newaxis])[:length]
    outputs, *states = recurrence.run(cell, inputs, weights, states, mask)
    last = states[0]
    if mask is not None:
        # A skipped step repeats the output before it, and the first state is no output.
        is_shown = mask if order.zero_output_for_mask else tf.cumsum(tf.cast(mask, tf.int32)) > 0
        zero = tf.zeros([], last.dtype)
        outputs, last = tf.where(is_shown, outputs, zero), tf.where(is_shown[-1], last, zero)
    outputs = tf.transpose(outputs, [1, 0, 2]) if order.return_sequences else last[:, tf.newaxis]
    return last, outputs, states


def _read(cell: RecurrentCell) -> tuple[cells.Cell, Tensor | None, Tensors]:
    """The form of a Keras cell, its inputs' bias if it has one, and the weights of its steps."""
    activation = str(_activation_name(cell))
    matrix = tf.convert_to_tensor(cell.recurrent_kernel)
    bias = tf.convert_to_tensor(cell.bias) if cell.use_bias else None
    if isinstance(cell, keras.layers.LSTMCell):
        return cells.Lstm(activation), bias, [matrix]
    if not cell.reset_after:
        matrices = tf.split(matrix, [2 * cell.units, cell.units], axis=1)
        return cells.GruResetBefore(activation), bias, matrices
    bias, *inner_bias = [None] if bias is None else tf.unstack(bias)
    return cells.GruResetAfter(activation), bias, [matrix, *inner_bias]


def _in_order_of_steps(order: Order, sequences: Tensor) -> Tensor:
    steps = tf.transpose(sequences, [1, 0, 2])
    return tf.reverse(steps, [0]) if order.go_backwards else steps


def _project_inputs(steps: Tensor, kernel: Spec, bias: Tensor | None) -> Tensor:
    features, width = kernel.shape
    rows = tf.matmul(tf.reshape(steps, [-1, features]), tf.convert_to_tensor(kernel))
    rows = rows if bias is None else tf.nn.bias_add(rows, bias)
    length, batch, _ = tf.unstack(tf.shape(steps))
    projected = tf.reshape(rows, [length, batch, width])
    projected.set_shape([*steps.shape[:2], width])
    return projected
