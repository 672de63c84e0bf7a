"""Which of a language's optional passes the running call does without."""

import contextlib
import contextvars
from collections.abc import Iterator

EVERY = frozenset({"*"})

_disabled: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar(
    "fedcore_disabled_passes", default=frozenset()
)


def disabled() -> frozenset[str]:
    """Whatever is compiled is kept under this key."""
    return _disabled.get()


def is_on(name: str) -> bool:
    return (off := _disabled.get()) != EVERY and name not in off


@contextlib.contextmanager
def disabling(names: frozenset[str]) -> Iterator[None]:
    token = _disabled.set(names)
    try:
        yield
    finally:
        _disabled.reset(token)
