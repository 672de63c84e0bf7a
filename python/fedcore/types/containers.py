"""Takes users' containers apart into fields, and puts them together again."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fedcore import _core, structure
from fedcore._rebuilding import ContainerForm, form_of
from fedcore.types import tensors

Names: TypeAlias = tuple[str | None, ...]
Path: TypeAlias = tuple[str | int, ...]
Builder: TypeAlias = Callable[[Sequence[Any]], Any]
# None stands for `Struct`.
Container: TypeAlias = ContainerForm | type | None

BUILT_IN = (tuple, list, dict, collections.OrderedDict)


def declared_names(kind: type) -> tuple[str, ...] | None:
    """The fields of a record class; None for any other."""
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    if kind is tensors.tensorflow_class("RaggedTensor"):
        return ("flat_values", "nested_row_splits")
    if kind is tensors.tensorflow_class("SparseTensor"):
        return ("indices", "values", "dense_shape")
    return None


def fields(value: Any) -> tuple[Names, Sequence[Any]] | None:
    """The names and values in a container, in its own order; None for anything else."""
    if registered := _core.registered(type(value)):
        return fields(registered[0](value))
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"A mapping: expected string keys, found the key {key!r}.")
        return tuple(value), list(value.values())
    if isinstance(value, structure.Struct):
        return tuple(structure.name_list_with_nones(value)), list(value)
    names = declared_names(type(value))
    if names is not None:
        return names, [getattr(value, name) for name in names]
    if isinstance(value, list | tuple):
        return (None,) * len(value), value
    return None


def container_of(value: object) -> Container:
    """What a type keeps to rebuild `value` with. A `Struct` is what a type without one gives."""
    if isinstance(value, structure.Struct):
        return None
    if type(value) in BUILT_IN or not _has_form(type(value)):
        return type(value)
    form = form_of(value, type(value))
    if traced := [name for name, attribute in form.settings.items() if _is_traced(attribute)]:
        raise TypeError(
            f"A {type(value).__name__}: expected traced values only among its items, found some in "
            f"its attributes {traced}, which a computation cannot carry. Make them items."
        )
    return form.keeping(lambda attribute: not _is_traced(attribute))


def _has_form(kind: type) -> bool:
    """Whether `kind` holds items, and not just the fields that it declares."""
    if _core.registered(kind):
        return False
    if issubclass(kind, Mapping):
        return True
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    return issubclass(kind, list | tuple) and not is_record and "_field_defaults" not in vars(kind)


def _is_traced(attribute: Any) -> bool:
    """Whether it means nothing outside the trace that made it."""
    inner = attribute.values() if type(attribute) is dict else attribute
    return any(
        (tensors.is_tensorflow(item, "Tensor") and not hasattr(item, "numpy"))
        or getattr(type(item), "_is_traced", False)
        for item in (inner if type(attribute) in (dict, list, tuple) else [attribute])
    )


def plain_container(names: Names) -> type | None:
    """The built-in container that can hold these fields, if there is one."""
    if all(name is None for name in names):
        return tuple
    return None if None in names else collections.OrderedDict


def builder(container: Any, names: Names) -> Builder:
    """A function from field values to a `container`, or to a `Struct` when that is None."""
    form = container if isinstance(container, ContainerForm) else ContainerForm(container)
    container = form.kind
    if container is None or issubclass(container, structure.Struct):
        return lambda values: structure.Struct(list(zip(names, values, strict=True)))
    keys: Any = names
    if registered := _core.registered(container):
        plain = builder(tuple if None in names else dict, names)
        return lambda values: registered[1](plain(values))
    if container in (dict, collections.OrderedDict):
        return lambda values: container(zip(keys, values, strict=True))
    if issubclass(container, Mapping):
        return lambda values: form.build(dict(zip(keys, values, strict=True)))
    declared = declared_names(container)
    if declared is None:
        if any(name is not None for name in names):
            return builder(None, names)
        if container in BUILT_IN or not _has_form(container):
            return container
        return lambda values: form.build(dict(enumerate(values)))
    keys = declared if None in names else names
    if _has_form(container) and sorted(keys) == sorted(declared):
        order = [keys.index(name) for name in declared]
        return lambda values: form.build(dict(enumerate(values[index] for index in order)))
    if container is tensors.tensorflow_class("RaggedTensor"):
        return lambda values: container.from_nested_row_splits(*values, validate=False)
    if dataclasses.is_dataclass(container) or hasattr(container, "__attrs_attrs__"):
        return lambda values: _restore(container, keys, values)
    return lambda values: container(**dict(zip(keys, values, strict=True)))


def _restore(container: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    # Skips __init__, as pickle does: converters and validators were written for the user's
    # values, and would alter or refuse the tensors and types that stand in for them.
    instance = container.__new__(container)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def path_text(path: Path) -> str:
    """`("a", 0, "b")` as `a[0].b`."""
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return text.removeprefix(".")
