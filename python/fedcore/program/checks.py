"""Checks of the arguments that managers and the training loop share."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"Expected `{name}` to be an integer, found {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"Expected `{name}` to be at least {minimum}, found {value}.")
    return int(value)


def copied(items: Sequence[Any]) -> tuple[Any, ...]:
    """`tuple(items)`, which would not end if a user's `__getitem__` answered every index."""
    is_plain = isinstance(items, list | tuple)
    return tuple(items if is_plain else itertools.islice(items, len(items)))


def local_path(name: str, value: Any) -> Path:
    """An absolute path, so that a later change of directory does not move the files."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"Expected `{name}` to be a path, found {value!r}.")
    text = os.fsdecode(value)
    if not text or re.match(r"[a-z][a-z0-9]+://", text):
        raise ValueError(f"Expected `{name}` to be a path on a mounted disk, found {text!r}.")
    return Path(text).resolve()
