"""Changes other libraries' classes and objects, for a while or once for all."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Wrap: TypeAlias = Callable[[Any], Any]

_lock = threading.Lock()
_lasting: set[tuple[Any, str]] = set()
# For each passing wrapper: how many use it, and what its owner itself had under the name.
_passing: dict[tuple[Any, str], tuple[int, Any]] = {}


def wrap_once(owner: Any, name: str, wrap: Wrap) -> None:
    """Replaces a class's method or a module's function, if there is one of that name."""
    with _lock:
        if (owner, name) not in _lasting and hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))
            _lasting.add((owner, name))


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Wrap) -> Iterator[None]:
    """Replaces a class's method, until the last thread that asked for that is done."""
    with _lock:
        users, own = _passing.get((owner, name), (0, vars(owner).get(name)))
        if not users:
            setattr(owner, name, wrap(getattr(owner, name)))
        _passing[owner, name] = users + 1, own
    try:
        yield
    finally:
        with _lock:
            users, own = _passing.pop((owner, name))
            if users > 1:
                _passing[owner, name] = users - 1, own
            elif own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


@contextlib.contextmanager
def attributes_replaced(target: Any, **values: Any) -> Iterator[None]:
    # Setting attributes would make a model track them.
    attributes = vars(target)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
