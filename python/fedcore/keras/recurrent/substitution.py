"""Gives Keras's recurrent layers their fast form on a thread that fedcore is tracing on.

Keras has no hook for this, so the loop over time is wrapped when a trace first runs Keras's
recurrent code. At all other times, and on all other threads, the wrapper only calls that loop.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fedcore.keras.internals import callers
from fedcore.tensorflow.internals import patches


class _Thread(threading.local):
    depth = 0


_thread = _Thread()
# Before it loops, a recurrent layer slices its input or reads its weights.
_FIRST_OPS = ("StridedSlice", "ReadVariableOp")


@contextlib.contextmanager
def active() -> Iterator[None]:
    """Surrounds a trace. It does not import Keras."""
    _thread.depth += 1
    try:
        with callers.watching_keras(_wrap_loops, _FIRST_OPS.__contains__):
            yield
    finally:
        _thread.depth -= 1


def _wrap_loops(_: str, modules: set[str]) -> None:
    for name in (name for name in modules if ".rnn." in name):
        if name.startswith("keras."):
            # LSTM and GRU come to it when they cannot use cuDNN.
            patches.wrap_once(sys.modules["keras"].layers.RNN, "inner_loop", _with_fast_form)
        else:
            from fedcore.keras.legacy import recurrent

            recurrent.substitute(name, lambda: _thread.depth > 0)


def _with_fast_form(own: Callable[..., Any]) -> Callable[..., Any]:
    # AutoGraph takes the wrapper for Keras's, by its module, and leaves it as it is.
    @functools.wraps(own)
    def time_loop(*args: object, **kwargs: object) -> object:
        if _thread.depth:
            from fedcore.keras.recurrent import layers as recurrent

            if call := recurrent.covered(own, args, kwargs):
                return recurrent.time_loop(*call)
        return own(*args, **kwargs)

    return time_loop
