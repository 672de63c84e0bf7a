"""What fedcore assumes of TensorFlow and Keras, tried once, when it is first needed.

An optimisation asks whether its assumption `holds()`. Code with no other way calls `require()`.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

Probe: TypeAlias = Callable[..., object]

_LIBRARIES = {"tensorflow": "TensorFlow", "keras": "Keras", "tf_keras": "tf_keras"}


class _Thread(threading.local):
    # What this thread is trying. A probe uses the hooks that it is about.
    trying: frozenset[Hashable] = frozenset()


_thread = _Thread()


class Assumption:
    """It holds, for some arguments, if `probe(*arguments)` returns a true value.

    A probe may be first needed inside a trace, so it runs on a new thread, which has no graph,
    tape, scope or name counter of its caller's. It must leave the process's seeds as they were.
    Two threads may both run it: a lock could deadlock with TensorFlow's own.
    """

    def __init__(self, subject: str, probe: Probe) -> None:
        self._subject = subject
        self._probe = probe
        self._verdicts: dict[Hashable, bool] = {}
        self._errors: dict[Hashable, Exception] = {}

    def holds(self, *arguments: Hashable) -> bool:
        verdict = self._verdicts.get(arguments)
        if verdict is not None:
            return verdict
        if (self, arguments) in _thread.trying:
            return True
        thread = threading.Thread(target=self._try, args=(arguments, _thread.trying), daemon=True)
        thread.start()
        thread.join()
        return self._verdicts[arguments]

    def require(self, *arguments: Hashable) -> None:
        if not self.holds(*arguments):
            raise RuntimeError(
                f"fedcore relies on {self._subject}, which has changed. Installed: {_versions()}. "
                "Upgrade fedcore, or install earlier releases of these."
            ) from self._errors.get(arguments)

    def _try(self, arguments: tuple[Hashable, ...], outer: frozenset[Hashable]) -> None:
        _thread.trying = outer | {(self, arguments)}
        try:
            self._verdicts[arguments] = bool(self._probe(*arguments))
        except Exception as error:
            self._errors[arguments], self._verdicts[arguments] = error, False


def assumption(subject: str) -> Callable[[Probe], Assumption]:
    """Decorates a probe. `subject` ends the sentence "fedcore relies on ..."."""
    return functools.partial(Assumption, subject)


class PrivateModule:
    """A module that is imported on first use, so that only its users miss it if it moves."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        value = vars(self)[attribute] = getattr(importlib.import_module(self.__name), attribute)
        return value


def _versions() -> str:
    loaded = ((title, sys.modules.get(name)) for name, title in _LIBRARIES.items())
    found = [f"{title} {module.__version__}" for title, module in loaded if module]
    return ", ".join([*found, f"fedcore {sys.modules['fedcore'].__version__}"])
