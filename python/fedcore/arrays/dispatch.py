"""`xp`, whose functions are those of their arguments' library, or else of the running formula."""

import contextlib
import contextvars
import functools
import importlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from fedcore.arrays.namespace import NUMPY, Namespace
from fedcore.arrays.stacked import Stacked
from fedcore.arrays.typing import Nest

# From the package that defines a class to fedcore's package for it, which is loaded on first use.
_PACKAGES = {
    **dict.fromkeys(("tensorflow", "keras", "tf_keras"), "tensorflow"),
    **dict.fromkeys(("jax", "jaxlib"), "jax"),
    "torch": "torch",
}

_running = contextvars.ContextVar[Namespace]("fedcore_namespace", default=NUMPY)


@contextlib.contextmanager
def using(namespace: Namespace) -> Iterator[None]:
    """Within the block, NumPy's arrays and Python's numbers become tensors of this library."""
    token = _running.set(namespace)
    try:
        yield
    finally:
        _running.reset(token)


@functools.lru_cache(maxsize=1024)
def _finder(kind: type) -> Callable[[object], Namespace] | None:
    if kind is Stacked:
        return operator.attrgetter("space")
    for base in kind.__mro__:
        if package := _PACKAGES.get(base.__module__.partition(".")[0]):
            return importlib.import_module(f"fedcore.{package}.namespace").namespace_of
    return None


def namespace_of(*values: Nest) -> Namespace:
    """That of the first tensor that is not NumPy's, also in a list, or else the running one."""
    for value in values:
        if type(value) is Stacked:
            return value.space
        for item in value if type(value) in (list, tuple) else (value,):
            if find := _finder(type(item)):  # type: ignore[arg-type]
                return find(item)
    return _running.get()


class _Dispatcher:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        getattr(NUMPY, name)

        def dispatch(*args: object, **kwargs: object) -> Any:
            return getattr(namespace_of(*args), name)(*args, **kwargs)

        setattr(self, name, dispatch)
        return dispatch

    def __reduce__(self) -> str:
        return "xp"


xp = _Dispatcher()
