"""What a public module does about names that it has not loaded, or does not have.

`lazy-loader` loads names only from a package's own submodules, where many of these come from a
framework's package. Nor can it name a missing extra, or the line to write for a removed name.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from fedcore import _extras
from fedcore._removed import errors

sys.meta_path.append(errors.RemovedModules)


def explain_missing_names(module: str) -> None:
    """Makes the module's errors say what to write instead. Call it once its names are defined."""
    _guard_loaded_names(module)
    # Set from outside, since a module-level __getattr__ would silence users' type checkers.
    vars(sys.modules[module])["__getattr__"] = lambda name: errors.refuse(
        module, name, sys._getframe(1)
    )


def lazy_attributes(
    package: str, sources: Mapping[str, str | None], extra: str | Mapping[str, str] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which load each name on first use.

    `sources` gives the module that defines each name, or None if the name is a submodule. They
    all need the library `extra`, which the extra of that name installs. A mapping gives the
    library of each name that needs one.
    """

    def get(name: str) -> Any:
        if name not in sources:
            errors.refuse(package, name, sys._getframe(1))
        if library := extra.get(name) if isinstance(extra, Mapping) else extra:
            _extras.load(library, library, f"{package}.{name}")
        module = importlib.import_module(sources[name] or f"{package}.{name}")
        value = module if sources[name] is None else getattr(module, name)
        setattr(sys.modules[package], name, value := errors.guarded(package, name, value))
        return value

    _guard_loaded_names(package)
    return get, lambda: sorted({*sources, *getattr(sys.modules[package], "__all__", ())})


def _guard_loaded_names(module: str) -> None:
    loaded = vars(sys.modules[module])
    for name in loaded.keys() & loaded.get("__all__", ()):
        loaded[name] = errors.guarded(module, name, loaded[name])
