"""The time loops of Keras 2's LSTM and GRU, in the fast form."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from fedcore.keras.recurrent import cells, comparison, gradients
from fedcore.keras.recurrent import layers as recurrent
from fedcore.tensorflow import placement
from fedcore.tensorflow.internals import patches
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.typing import Tensor

_TENSORS = ("inputs", "init_h", "kernel", "recurrent_kernel", "bias", "mask")
_ARGUMENTS = {*_TENSORS, "time_major", "sequence_lengths", *recurrent.Order._fields}


def substitute(module: str, is_tracing: Callable[[], bool]) -> None:
    """Wraps the time loop in Keras 2's module of this name."""

    def with_fast_form(own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def loop(*args: object, **call: Any) -> object:
            is_fast = is_tracing() and not args and covers(own, call)
            return time_loop(call) if is_fast else own(*args, **call)

        return loop

    function = f"{module.rpartition('.')[2]}_with_backend_selection"
    patches.wrap_once(sys.modules[module], function, with_fast_form)


def covers(own: Callable[..., Any], call: Mapping[str, Any]) -> bool:
    """Whether `time_loop` gives what Keras 2's `own` loop would for these arguments."""
    if call.keys() - {"init_c"} != _ARGUMENTS:
        return False
    inputs, mask = call["inputs"], call["mask"]
    return (
        not (placement.has_accelerator() or call["time_major"])
        and call["sequence_lengths"] is None
        and inputs.shape.rank == 3
        and inputs.dtype in (tf.float32, tf.float64)
        and (mask is None or mask.shape.rank == 2)
        and gradients.can_be_attached()
        and same_as_keras_2.holds(own, "init_c" in call, _order(call), mask is not None)
    )


@assumption("the arithmetic of Keras 2's LSTM and GRU")
def same_as_keras_2(
    own: Callable[..., Any], is_lstm: bool, order: recurrent.Order, is_masked: bool
) -> bool:
    example = comparison.Example("float32", 1 + is_lstm, is_masked)
    width = (3 + is_lstm) * comparison.UNITS
    call = {
        "inputs": example.sequences,
        **dict(zip(("init_h", "init_c"), example.states, strict=False)),
        "kernel": example.drawn([comparison.FEATURES, width]),
        "recurrent_kernel": example.drawn([comparison.UNITS, width]),
        "bias": example.drawn([width] if is_lstm else [2, width]),
        "mask": example.mask,
        "time_major": False,
        "sequence_lengths": None,
        **order._asdict(),
    }
    # `own` runs only in a graph. On a CPU it calls this, as an eager layer does.
    plain = getattr(sys.modules[own.__module__], "standard_lstm" if is_lstm else "standard_gru")
    sources = [call[name] for name in _TENSORS if name != "mask"]
    return comparison.agree(lambda: plain(**call), lambda: time_loop(call), sources)


def _order(call: Mapping[str, Any]) -> recurrent.Order:
    return recurrent.Order(*(call[name] for name in recurrent.Order._fields))


def time_loop(call: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """The last output, all outputs, each last state, and Keras 2's code for the CPU."""
    cell: cells.Cell
    bias, weights, states = call["bias"], [call["recurrent_kernel"]], [call["init_h"]]
    if "init_c" in call:
        cell = cells.Lstm("tanh")
        states.append(call["init_c"])
    else:
        cell = cells.GruResetAfter("tanh")
        bias, inner_bias = tf.unstack(bias)
        weights.append(inner_bias)
    last, outputs, final = recurrent.run(
        cell, call["kernel"], bias, weights, _order(call), call["inputs"], states, call["mask"]
    )
    return last, outputs, *final, tf.constant(1.0)
