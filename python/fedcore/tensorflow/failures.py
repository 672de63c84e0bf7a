"""Carries Python errors out of graphs, and makes TensorFlow's own errors readable."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_CARRIED = {error.__name__: error for error in (ValueError, OverflowError)}
_CARRIED_PATTERN = re.compile(r"<fedcore:(\w+)>(.*?)</fedcore>", re.DOTALL)
_GRAPH_NOISE = re.compile(r"\{\{function_node [^}]*\}\} ?|\s*\[\[.*?\]\]|\s*\[Op:[^\]]*\]")

SLOT = "\0"
"""Marks the places of tensors in a message for `require`."""


def require(
    condition: Any, error: type[Exception], message: str, values: Sequence[Any] = ()
) -> Any:
    """An op that fails unless `condition` holds; `explain` turns the failure into `error`."""
    first, *rest = f"<fedcore:{error.__name__}>{message}</fedcore>".split(SLOT)
    pieces = [first]
    for value, text in zip(values, rest, strict=True):
        pieces += [value if value.dtype == tf.string else tf.strings.as_string(value), text]
    return tf.raw_ops.Assert(condition=condition, data=[tf.strings.join(pieces)])


def explain(error: Any, function_name: str, client: int | None = None) -> Exception:
    """The exception to show for a TensorFlow error in the named function."""
    if carried := _CARRIED_PATTERN.search(error.message):
        return for_client(_CARRIED[carried[1]], carried[2].replace("\\'", "'"), client)
    message = f"in {function_name}: {_GRAPH_NOISE.sub('', error.message).strip()}"
    return type(error)(None, None, message if client is None else f"client {client}, {message}")


def for_client(error: type[Exception], message: str, client: int | None) -> Exception:
    return error(message if client is None else f"client {client}, {message}")
