"""Loads a package's names on first use, so that importing fedcore does not load TensorFlow."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def missing_name(package: str, name: str) -> AttributeError:
    return AttributeError(
        f"module {package!r} has no attribute {name!r}. If it is a name from TFF, "
        "docs/coming-from-tff.md says what fedcore offers in its place.",
        name=name,
        obj=sys.modules[package],
    )


def lazy_attributes(
    package: str, sources: Mapping[str, str | None]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`.

    `sources` gives the module that defines each name, or None if the name is a submodule.
    """

    def get(name: str) -> Any:
        if name not in sources:
            raise missing_name(package, name)
        module = importlib.import_module(sources[name] or f"{package}.{name}")
        value = module if sources[name] is None else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    return get, lambda: sorted({*sources, *getattr(sys.modules[package], "__all__", ())})
