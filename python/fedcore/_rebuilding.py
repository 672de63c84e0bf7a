"""Makes a container like a user's own around other items, whatever its constructor takes."""

import collections
import contextlib
import dataclasses
import inspect
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

# By key, or by position.
Items: TypeAlias = dict[Any, Any]
_Call: TypeAlias = Callable[[Any, Items], Any]

# Their lists and dicts report to the layer that owns them, which a new one must not.
_TRACKING_LIBRARIES = ("tensorflow.", "keras.", "tf_keras.")
_BASES = (collections.OrderedDict, collections.defaultdict, dict, list, tuple, collections.deque)
# Python shares these between unrelated places, so that being the same object means nothing.
_SHARED = (int, float, str, bytes, types.NoneType)
# What a constructor raises for arguments that it was not written for.
_REFUSALS = (TypeError, ValueError, LookupError, AttributeError, AssertionError, RuntimeError)


@dataclasses.dataclass(frozen=True, eq=False)
class ContainerForm:
    """All of a mapping or a sequence but its items.

    A constructor is used if it gives back just the items that it was given, since it may work
    out attributes from them. Any other is skipped, as pickle skips it.
    """

    kind: Any
    # The ways of calling `kind` to try; None for all.
    calls: tuple[_Call, ...] | None = None
    # The attributes that the constructor does not restore, and those that it does.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    derived: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The attributes that are an item, with its key, and those that hold them all, with their class.
    aliases: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    holders: Mapping[str, type] = dataclasses.field(default_factory=dict)
    is_own_namespace: bool = False

    def build(self, items: Items) -> Any:
        if self.kind in (dict, list, tuple, collections.OrderedDict) or _is_tracking(self.kind):
            return _with_all(self.kind, items)
        made = _construct(self.kind, self.calls, items)[0]
        if made is not None:
            return self._with_settings(made, items)
        with contextlib.suppress(*_REFUSALS):
            if _holds(made := self._assemble(items), items):
                return made
        # It keeps its items in a way of its own, as an `array.array` does.
        return _with_all(self.kind, items)

    def _with_settings(self, made: Any, items: Items) -> Any:
        own = _attributes(made) if self.settings else {}
        for name, value in self.settings.items():
            _set_attributes(made, {name: value})
            # It may be where the old items were kept, as the `maps` of a ChainMap are.
            if name in own and not _holds(made, items):
                _set_attributes(made, {name: own[name]})
        return made

    def _assemble(self, items: Items) -> Any:
        base: Any = next((base for base in _BASES if issubclass(self.kind, base)), object)
        if base is tuple:
            made = tuple.__new__(self.kind, items.values())
        else:
            made = base.__new__(self.kind)
        if issubclass(base, dict):
            for key, item in items.items():
                base.__setitem__(made, key, item)
        elif base in (list, collections.deque):
            base.extend(made, items.values())
        if self.is_own_namespace:
            object.__setattr__(made, "__dict__", made)
        aliases = {name: items[key] for name, key in self.aliases.items() if key in items}
        holders = {name: _with_all(kind, items) for name, kind in self.holders.items()}
        _set_attributes(made, {**self.derived, **self.settings, **aliases, **holders})
        return made

    def keeping(self, accepts: Callable[[Any], bool]) -> "ContainerForm":
        """This form without the attributes whose values `accepts` refuses."""
        settings, derived = (
            {name: value for name, value in attributes.items() if accepts(value)}
            for attributes in (self.settings, self.derived)
        )
        return dataclasses.replace(self, settings=settings, derived=derived)

    def is_like(self, other: "ContainerForm") -> bool:
        mine, theirs = self.settings, other.settings
        return (
            (self.kind, self.aliases, mine.keys()) == (other.kind, other.aliases, theirs.keys())
        ) and all(_is_same(mine[name], theirs[name]) for name in mine)

    def __deepcopy__(self, memo: object) -> "ContainerForm":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A type must reach a worker, which needs no attribute, even if its factory is a lambda.
        return ContainerForm, tuple(vars(self.keeping(_can_pickle)).values())


def form_of(container: Any, kind: Any) -> ContainerForm:
    """The form of a mapping or a sequence, whose class is `kind` unless it is a proxy."""
    attributes = {} if _is_tracking(kind) else _attributes(container)
    if not attributes and getattr(container, "__dict__", None) is not container:
        return ContainerForm(kind)
    items = _items(container)
    twin, call = _construct(kind, None, items)
    restored = {} if twin is None else _attributes(twin)
    settings: dict[str, Any] = {}
    derived: dict[str, Any] = {}
    aliases: dict[str, Any] = {}
    holders = {}
    for name, value in attributes.items():
        is_restored = name in restored and (
            _is_same(value, restored[name]) is not False
            or (type(value) is type(restored[name]) and _is_never_the_same(name, twin, items))
        )
        keys = [key for key, item in items.items() if item is value]
        if name in keys:
            aliases[name] = name
        elif keys and (is_restored or not isinstance(value, _SHARED)):
            aliases[name] = next((key for key in keys if key not in aliases.values()), keys[0])
        elif items and type(value) in _BASES and _holds(value, items):
            holders[name] = type(value)
        else:
            (derived if is_restored else settings)[name] = value
    is_complete = call is not None and {*aliases, *holders} <= restored.keys()
    is_own_namespace = getattr(container, "__dict__", None) is container
    calls = (call,) if call is not None and is_complete else ()
    return ContainerForm(kind, calls, settings, derived, aliases, holders, is_own_namespace)


def _is_never_the_same(name: str, twin: Any, items: Items) -> bool:
    """Whether the constructor makes this attribute anew each time, so that none equals another."""
    other = _construct(type(twin), None, items)[0]
    return _is_same(_attributes(twin)[name], _attributes(other).get(name)) is False


def rebuild(container: Any, kind: Any, contents: Mapping[Any, Any] | Sequence[Any]) -> Any:
    """What the functions of `structure` call for a class that they have no quicker way for."""
    return form_of(container, kind).build(_items(contents))


def _is_tracking(kind: type) -> bool:
    return str(kind.__module__).startswith(_TRACKING_LIBRARIES)


def _items(container: Any) -> Items:
    return dict(container.items() if isinstance(container, Mapping) else enumerate(container))


def _holds(container: Any, items: Items) -> bool:
    if len(container) != len(items):
        return False
    if not isinstance(container, Mapping):
        return all(a is b for a, b in zip(container, items.values(), strict=True))
    found = _items(container)
    return all(key in found and found[key] is item for key, item in items.items())


def _with_all(kind: Any, items: Items) -> Any:
    """Calls `kind` as its built-in base is called."""
    if issubclass(kind, collections.defaultdict):
        return kind(None, dict(items))
    if issubclass(kind, Mapping):
        return kind(dict(items))
    if kind is range:  # It can hold nothing else. `tf.nest` gives a list too.
        return list(items.values())
    return kind(*items.values()) if hasattr(kind, "_fields") else kind(list(items.values()))


def _with_each(kind: Any, items: Items) -> Any:
    return kind(**items) if issubclass(kind, Mapping) else kind(*items.values())


def _construct(kind: Any, calls: Sequence[_Call] | None, items: Items) -> tuple[Any, _Call | None]:
    """An instance that holds just `items`, and the call that made it; or else Nones."""
    for call in (_with_all, _with_each) if calls is None else calls:
        try:
            made = call(kind, items)
        except _REFUSALS:
            continue
        if type(made) is kind and _holds(made, items):
            return made, call
    return None, None


def _attributes(container: Any) -> dict[str, Any]:
    namespace = getattr(container, "__dict__", None)
    found = dict(namespace) if isinstance(namespace, dict) and namespace is not container else {}
    for base in container.__class__.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if inspect.ismemberdescriptor(slot):
                    with contextlib.suppress(AttributeError):
                        found[name] = object.__getattribute__(container, name)
    if isinstance(container, collections.defaultdict):
        found["default_factory"] = container.default_factory
    if isinstance(container, collections.deque):
        found["maxlen"] = container.maxlen
    return found


def _set_attributes(container: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if name == "maxlen" and isinstance(container, collections.deque):
            collections.deque.__init__(container, list(container), value)
        elif inspect.ismemberdescriptor(slot := getattr(type(container), name, None)):
            slot.__set__(container, value)
        else:
            vars(container)[name] = value


def _is_same(a: Any, b: Any) -> bool | None:
    """Whether two attributes are equal; None if that cannot be told, as of symbolic tensors."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, types.FunctionType):
        # Each evaluation of a `lambda` makes another function.
        parts = ("__code__", "__closure__", "__defaults__", "__kwdefaults__")
        return all(_is_same(getattr(a, part), getattr(b, part)) for part in parts)
    try:
        equal = a == b
        equal = equal.numpy() if hasattr(equal, "numpy") else equal
        is_equal = bool(equal.all() if hasattr(equal, "all") else equal)
        return is_equal and getattr(a, "shape", None) == getattr(b, "shape", None)
    except Exception:
        return None


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
