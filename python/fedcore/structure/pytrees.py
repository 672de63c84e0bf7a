"""Containers that other libraries know of, and containers that users register."""

import collections
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from fedcore import _core, _extras, checks
from fedcore._core import Struct

_T = TypeVar("_T")
# A container's keys (none if it has only positions), its children, and its static data.
_Opened: TypeAlias = tuple[list[Hashable], list[Any], object]

_BUILT_IN = (Struct, collections.OrderedDict, collections.defaultdict)


def register_container(
    cls: type[_T],
    to_fields: Callable[[_T], Mapping[Any, Any] | Sequence[Any]],
    from_fields: Callable[[Any], _T],
) -> None:
    """Makes instances of exactly this class containers. Registering it again replaces the rules.

    Args:
        cls: The class. Register each subclass too, since it may have more fields.
        to_fields: Gives an instance's children: a mapping from their names, a list or a tuple.
        from_fields: Makes an instance from a dict of those names, or from a tuple.
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls: expected a class, found {type(cls).__name__}.")
    if cls.__module__ in ("builtins", "numpy") or cls in _BUILT_IN or issubclass(cls, Struct):
        raise ValueError(f"cls: expected a class of your own, found {cls.__name__}.")
    for name, function in [("to_fields", to_fields), ("from_fields", from_fields)]:
        checks.function(function, name)
    _core.register_container(cls, to_fields, from_fields)


@functools.cache
def register_struct_with_jax() -> None:
    """Makes `Struct` a JAX pytree, for `jax.jit`, `jax.grad` and `jax.tree`. This imports JAX."""
    tree_util = _extras.load("jax.tree_util", "jax", "register_struct_with_jax")

    def with_keys(struct: Struct) -> tuple[list[tuple[Any, Any]], tuple[str | None, ...]]:
        names = tuple(_core.name_list_with_nones(struct))
        keys = (
            tree_util.SequenceKey(index) if name is None else tree_util.GetAttrKey(name)
            for index, name in enumerate(names)
        )
        return list(zip(keys, struct, strict=True)), names

    tree_util.register_pytree_with_keys(
        Struct,
        with_keys,
        lambda names, values: Struct(zip(names, values, strict=True)),
        lambda struct: (list(struct), tuple(_core.name_list_with_nones(struct))),
    )


def opener(value: object) -> Callable[[Any], _Opened] | None:
    """How to read this value's class, if a library that has been imported has it registered."""
    kind = type(value)
    jax, torch = sys.modules.get("jax.tree_util"), sys.modules.get("torch.utils._pytree")
    if jax and not jax.all_leaves([value]):
        return functools.partial(_open_with_jax, jax)
    if torch and kind in torch.SUPPORTED_NODES:
        return functools.partial(_open_with_torch, torch.SUPPORTED_NODES[kind])
    # Its public lookup needs the namespace, which only the class's author knows.
    for rules in list(
        getattr(sys.modules.get("optree.registry"), "_NODETYPE_REGISTRY", {}).values()
    ):
        if rules.type is kind:
            return functools.partial(_open_with_optree, rules)
    return None


def _open_with_jax(tree_util: Any, value: object) -> _Opened:
    # Only the first value that it asks about, which is `value`, is no leaf.
    answers = iter([False])
    pairs, tree = tree_util.tree_flatten_with_path(value, is_leaf=lambda _: next(answers, True))
    static = tree.node_data()[1]
    static = _without_code(static) if dataclasses.is_dataclass(value) else static
    return _opened([(path[0], child) for path, child in pairs], static)


def _without_code(static: object) -> object:
    """Two optimizers that were made alike are never equal, so their class has to do."""
    if isinstance(static, tuple):
        return tuple(map(_without_code, static))
    if isinstance(static, type | enum.Enum | None):
        return static
    is_code = inspect.isroutine(static) or type(static).__eq__ is object.__eq__
    return type(static).__name__ if is_code else static


def _open_with_torch(rules: Any, value: object) -> _Opened:
    if rules.flatten_with_keys_fn is not None:
        return _opened(*rules.flatten_with_keys_fn(value))
    children, context = rules.flatten_fn(value)
    return [], list(children), context


def _open_with_optree(rules: Any, value: object) -> _Opened:
    children, metadata, *entries = rules.flatten_func(value)
    if entries and entries[0] is not None:
        return _opened(zip(entries[0], children, strict=True), metadata)
    return [], list(children), metadata


def _opened(pairs: Iterable[tuple[Any, Any]], static: object) -> _Opened:
    listed = list(pairs)
    keys = [_plain_key(key) for key, _ in listed]
    return [] if keys == list(range(len(keys))) else keys, [child for _, child in listed], static


def _plain_key(entry: Any) -> Any:
    """JAX and PyTorch wrap a name, a key or a position in classes with these attributes."""
    return next((getattr(entry, at) for at in ("name", "key", "idx") if hasattr(entry, at)), entry)
