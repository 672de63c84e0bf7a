"""A Griffe extension. Docstrings that are written in Rust exist only at run time."""

import inspect
from collections.abc import Iterable

import griffe

from fedcore import structure


class RustDocstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        module = pkg["structure"]
        for name in structure.__all__:
            value = getattr(structure, name)
            if module[name].is_attribute:
                given = inspect.signature(value).parameters.values()
                module.set_member(name, griffe.Function(name, parameters=_parameters(given)))
            _describe(module[name], value)


def _parameters(given: Iterable[inspect.Parameter]) -> griffe.Parameters:
    return griffe.Parameters(
        *(
            griffe.Parameter(
                x.name,
                kind=griffe.ParameterKind[x.kind.name.lower()],
                default=None if x.default is x.empty else repr(x.default),
            )
            for x in given
        )
    )


def _describe(found: griffe.Object, value: object) -> None:
    if not found.docstring and value.__doc__:
        options = {"warnings": False}
        text = inspect.getdoc(value)
        found.docstring = griffe.Docstring(
            text, parent=found, parser="google", parser_options=options
        )
