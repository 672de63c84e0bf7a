"""Carries Python errors out of graphs, and makes TensorFlow's own errors readable."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.arrays.namespace import SLOT as SLOT
from fedcore.tensorflow.typing import Operation, Tensor

_CARRIED = {
    error.__name__: error for error in (ValueError, OverflowError, tf.errors.OutOfRangeError)
}
_CARRIED_PATTERN = re.compile(r"<fedcore:(\w+)>(.*?)</fedcore>", re.DOTALL)
_GRAPH_NOISE = re.compile(r"\{\{function_node [^}]*\}\} ?|\s*\[\[.*?\]\]|\s*\[Op:[^\]]*\]")


def require(
    condition: Tensor, error: type[Exception], message: str, values: Sequence[Tensor] = ()
) -> Operation:
    """An op that fails unless `condition` holds; `explain` turns the failure into `error`."""
    first, *rest = f"<fedcore:{error.__name__}>{message}</fedcore>".split(SLOT)
    pieces: list[str | Tensor] = [first]
    for value, text in zip(values, rest, strict=True):
        pieces += [value if value.dtype == tf.string else tf.strings.as_string(value), text]
    return tf.raw_ops.Assert(condition=condition, data=[tf.strings.join(pieces)])


def explain(error: Any, function_name: str, client: int | None = None) -> Exception:
    """The exception to show for a TensorFlow error in the named function."""
    kind, message = type(error), _GRAPH_NOISE.sub("", error.message).strip()
    if carried := _CARRIED_PATTERN.search(error.message):
        kind, message = _CARRIED[carried[1]], carried[2].replace("\\'", "'")
    if issubclass(kind, tf.errors.OpError):
        return kind(None, None, for_client(f"in {function_name}: {message}", client))
    return kind(for_client(message, client))


def for_client(message: str, client: int | None) -> str:
    return message if client is None else f"client {client}, {message}"
