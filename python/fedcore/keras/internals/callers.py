"""Tells whose code is running. Importing TensorFlow may import Keras, so that says nothing."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from fedcore.tensorflow.internals import graphs

_LIBRARIES = ("keras.", "tf_keras.")


def watching_keras(
    note: Callable[[str, set[str]], None], wants: Callable[[str], bool]
) -> contextlib.AbstractContextManager[None]:
    """For each op that Keras traces and `wants` takes, gives `note` its type and Keras's modules.

    It sees nothing unless `graphs.op_callbacks` holds.
    """
    if not graphs.op_callbacks.holds():
        return contextlib.nullcontext()

    def watch(op: str, *_: object) -> None:
        if wants(op) and (modules := set(_keras_modules(sys._getframe()))):
            note(op, modules)

    return graphs.watching_traced_ops(watch)


def _keras_modules(frame: FrameType | None) -> Iterator[str]:
    while frame is not None:
        if (name := frame.f_globals.get("__name__") or "").startswith(_LIBRARIES):
            yield name
        frame = frame.f_back
