"""The types of federated programs, and `to_type`, which reads them from Python notation."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeAlias, cast

import numpy as np

from fedcore import structure
from fedcore._rebuilding import ContainerForm
from fedcore.types import containers, errors, tensors
from fedcore.types.placements import PlacementLiteral

MAX_DEPTH = 100
"""How deeply structs may nest in a type. The code that walks them is recursive."""


class Type(abc.ABC):
    """The base of all types. Types are immutable, hashable and compared by value."""

    def __init__(self, *key: Hashable) -> None:
        self._key = key
        inside = max((child._depth for child in self.children()), default=0)
        self._depth: int = inside + isinstance(self, StructType)
        check_depth(self._depth)

    def children(self) -> Iterator[Type]:
        """The types directly inside this one."""
        return iter(())

    @abc.abstractmethod
    def is_assignable_from(self, source_type: Type) -> bool:
        """Whether every value of `source_type` is also a value of this type."""

    @abc.abstractmethod
    def _text(self, newline: str) -> str:
        """The printed form; `newline` is empty, or a line break with the current indent."""

    def _fedcore_as_reference(self) -> object:
        """What `structure.validate` compares candidates with, or why it cannot."""
        return f"reference: expected a type of tensors, structs and placements, found {self}."

    def is_equivalent_to(self, other: Type) -> bool:
        """Whether each type is assignable from the other."""
        return self.is_assignable_from(other) and other.is_assignable_from(self)

    def is_identical_to(self, other: Type) -> bool:
        """Whether the types are equal, Python containers included."""
        return self == other

    def check_assignable_from(self, source_type: Type) -> None:
        if not self.is_assignable_from(source_type):
            raise errors.TypeNotAssignableError(source_type, self)

    def check_equivalent_to(self, other: Type) -> None:
        if not self.is_equivalent_to(other):
            raise errors.TypesNotEquivalentError(self, other)

    def check_identical_to(self, other: Type) -> None:
        if not self.is_identical_to(other):
            raise errors.TypesNotIdenticalError(self, other)

    def compact_representation(self) -> str:
        return self._text("")

    def formatted_representation(self) -> str:
        return self._text("\n")

    def __str__(self) -> str:
        return self._text("")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Type) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"A type or a typed value: expected at most {MAX_DEPTH} levels of nesting, found "
            "more. Does a container hold itself?"
        )


class TensorType(Type):
    """A tensor. A size of None in `shape` is unknown; a `shape` of None is of unknown rank.

    Args:
        dtype: A dtype of NumPy or TensorFlow.
        shape: The sizes; by default, a scalar's.

    Examples:
        >>> print(tff.TensorType(np.float32, [None, 8]))
        float32[?,8]
    """

    def __init__(self, dtype: Any, shape: Iterable[int | None] | None = ()) -> None:
        self._dtype = tensors.to_dtype(dtype)
        self._shape = tensors.to_shape(shape)
        super().__init__("tensor", self._dtype, self._shape)

    @property
    def dtype(self) -> tensors.DType:
        return self._dtype

    @property
    def shape(self) -> tensors.ArrayShape:
        return self._shape

    def _fedcore_as_reference(self) -> object:
        return self

    def is_assignable_from(self, source_type: Type) -> bool:
        return (
            isinstance(source_type, TensorType)
            and self._dtype == source_type._dtype
            and tensors.shape_accepts(self._shape, source_type._shape)
        )

    def _text(self, newline: str) -> str:
        if self._shape is None:
            return f"{self._dtype.name!r}(shape=None)"
        sizes = ",".join("?" if size is None else str(size) for size in self._shape)
        return f"{self._dtype.name}[{sizes}]" if sizes else self._dtype.name

    def __repr__(self) -> str:
        name = {"bool": "bool_", "str": "str_"}.get(self._dtype.name, self._dtype.name)
        return f"TensorType(np.{name}{'' if self._shape == () else f', {self._shape}'})"


class StructType(Type):
    """An ordered collection of types, each with or without a name.

    Args:
        elements: Types, `(name, type)` pairs, or a mapping from names to types.

    Examples:
        >>> print(tff.StructType([("count", np.int32), ("mean", np.float32)]))
        <count=int32,mean=float32>
    """

    _container: type | None = None
    # The class, with what else its instance had, such as a factory. Equality looks at the class.
    _form: containers.Container = None

    def __init__(self, elements: Any) -> None:
        names, specs = _struct_fields(elements)
        self._fields = structure.Struct(list(zip(names, map(to_type, specs), strict=True)))
        self._names = names
        super().__init__("struct", names, tuple(self._fields), self._container)

    @classmethod
    def named(cls, **elements: Any) -> StructType:
        return StructType(elements)

    @classmethod
    def unnamed(cls, *elements: Any) -> StructType:
        return StructType([(None, element) for element in elements])

    @property
    def python_container(self) -> type | None:
        return self._container

    @functools.cached_property
    def _build(self) -> containers.Builder:
        return containers.builder(self._form, self._names)

    def _fedcore_as_reference(self) -> object:
        return self._fields

    def _fedcore_as_struct(self, deep: bool) -> structure.Struct:
        """How the functions of `fedcore.structure` see this type."""
        if not deep:
            return self._fields
        inner = [c._fedcore_as_struct(deep) if isinstance(c, StructType) else c for c in self]
        return structure.Struct(list(zip(self._names, inner, strict=True)))

    def children(self) -> Iterator[Type]:
        return iter(self._fields)

    def is_assignable_from(self, source_type: Type) -> bool:
        return (
            isinstance(source_type, StructType)
            and len(self) == len(source_type)
            and all(
                given in (None, name)
                for name, given in zip(self._names, source_type._names, strict=True)
            )
            and all(a.is_assignable_from(b) for a, b in zip(self, source_type, strict=True))
        )

    def _text(self, newline: str) -> str:
        if not self._names:
            return "<>"
        inner = newline and newline + "  "
        parts = (
            ("" if name is None else f"{name}=") + child._text(inner)
            for name, child in zip(self._names, self, strict=True)
        )
        return f"<{inner}{(',' + inner).join(parts)}{newline}>"

    def __repr__(self) -> str:
        parts = [
            child if name is None else (name, child)
            for name, child in zip(self._names, self, strict=True)
        ]
        suffix = "" if self._container is None else f" as {self._container.__name__}"
        return f"StructType({parts!r}){suffix}"

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Type]:
        return iter(self._fields)

    def __getitem__(self, key: int | str | slice) -> Any:
        return self._fields[key]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_names", ()):
            if name in vars(Type) or name in vars(StructType):
                return object.__getattribute__(self, name)  # Its own error says more.
            raise AttributeError(f"This struct type has no field {name!r}: {dir(self)}.")
        return self._fields[name]

    def __dir__(self) -> list[str]:
        return [name for name in vars(self).get("_names", ()) if name is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        return struct_type, (self._names, list(self), self._form)


class StructWithPythonType(StructType):
    """A `StructType` whose values come back in the given Python container."""

    def __init__(self, elements: Any, container_type: type) -> None:
        if not isinstance(container_type, type):
            raise TypeError(f"container_type: expected a class, found {container_type!r}.")
        self._container = self._form = container_type
        if type(elements) is container_type:
            self._form = containers.container_of(elements) or container_type
        elif isinstance(elements, StructType) and elements._container is container_type:
            self._form = elements._form
        super().__init__(elements)


def struct_type(
    names: containers.Names, children: Iterable[Type], container: containers.Container
) -> StructType:
    elements = list(zip(names, children, strict=True))
    if container is None:
        return StructType(elements)
    struct = StructWithPythonType(
        elements, container.kind if isinstance(container, ContainerForm) else container
    )
    struct._form = container
    return struct


def forms(kind: Type | None) -> list[ContainerForm]:
    """What tells equal types apart: the forms of their containers."""
    inside = () if kind is None else walk(kind)
    structs = (inner for inner in inside if isinstance(inner, StructType))
    found = (struct._form for struct in structs if struct._container not in containers.BUILT_IN)
    return [
        form if isinstance(form, ContainerForm) else ContainerForm(form)
        for form in found
        if form is not None
    ]


class SequenceType(Type):
    """A sequence of elements of one type; its values are `tf.data.Dataset`s.

    Args:
        element: The type of an element, or a dataset's `element_spec`.

    Examples:
        >>> print(tff.SequenceType(tf.data.Dataset.range(9).batch(2).element_spec))
        int64[?]*
    """

    def __init__(self, element: Any) -> None:
        self._element = _lists_as_tuples(to_type(element))
        _refuse_inside("SequenceType", self._element, (FederatedType, FunctionType, SequenceType))
        super().__init__("sequence", self._element)

    @property
    def element(self) -> Type:
        return self._element

    def children(self) -> Iterator[Type]:
        yield self._element

    def is_assignable_from(self, source_type: Type) -> bool:
        return isinstance(source_type, SequenceType) and self._element.is_assignable_from(
            source_type._element
        )

    def _text(self, newline: str) -> str:
        return self._element._text(newline) + "*"

    def __repr__(self) -> str:
        return f"SequenceType({self._element!r})"


LeafType: TypeAlias = TensorType | SequenceType
"""What data is made of, below its structs and placements."""


class FunctionType(Type):
    """A function of one parameter, or of none when `parameter` is None."""

    def __init__(self, parameter: Any, result: Any) -> None:
        self._parameter = None if parameter is None else to_type(parameter)
        self._result = to_type(result)
        super().__init__("function", self._parameter, self._result)

    @property
    def parameter(self) -> Any:
        return self._parameter

    @property
    def result(self) -> Any:
        return self._result

    def children(self) -> Iterator[Type]:
        if self._parameter is not None:
            yield self._parameter
        yield self._result

    def is_assignable_from(self, source_type: Type) -> bool:
        if not isinstance(source_type, FunctionType):
            return False
        mine, theirs = self._parameter, source_type._parameter
        fits = mine is theirs if mine is None or theirs is None else theirs.is_assignable_from(mine)
        return fits and self._result.is_assignable_from(source_type._result)

    def _text(self, newline: str) -> str:
        parameter = "" if self._parameter is None else self._parameter._text(newline)
        return f"({parameter} -> {self._result._text(newline)})"

    def __repr__(self) -> str:
        return f"FunctionType({self._parameter!r}, {self._result!r})"


class FederatedType(Type):
    """A value at `CLIENTS` or at the `SERVER`; `all_equal` if it is the same everywhere.

    Args:
        member: The type of the value at one place, or what `to_type` reads as one.
        placement: `CLIENTS` or `SERVER`.
        all_equal: By default, true at the server and false at the clients.

    Examples:
        >>> print(tff.FederatedType(np.int32, tff.CLIENTS))
        {int32}@CLIENTS
    """

    def __init__(
        self, member: Any, placement: PlacementLiteral, all_equal: bool | None = None
    ) -> None:
        if not isinstance(placement, PlacementLiteral):
            raise TypeError(f"placement: expected CLIENTS or SERVER, found {placement!r}.")
        self._member = to_type(member)
        _refuse_inside("FederatedType", self._member, (FederatedType, FunctionType))
        self._placement = placement
        self._all_equal = placement.default_all_equal if all_equal is None else bool(all_equal)
        super().__init__("federated", self._member, placement, self._all_equal)

    @property
    def member(self) -> Any:
        return self._member

    @property
    def placement(self) -> PlacementLiteral:
        return self._placement

    @property
    def all_equal(self) -> bool:
        return self._all_equal

    def children(self) -> Iterator[Type]:
        yield self._member

    def _fedcore_as_reference(self) -> object:
        return self._member._fedcore_as_reference()

    def is_assignable_from(self, source_type: Type) -> bool:
        return (
            isinstance(source_type, FederatedType)
            and self._placement is source_type._placement
            and (source_type._all_equal or not self._all_equal)
            and self._member.is_assignable_from(source_type._member)
        )

    def _text(self, newline: str) -> str:
        member = self._member._text(newline)
        return f"{member if self._all_equal else '{' + member + '}'}@{self._placement}"

    def __repr__(self) -> str:
        return f"FederatedType({self._member!r}, {self._placement!r}, {self._all_equal})"


class PlacementType(Type):
    """The type of `CLIENTS` and `SERVER` themselves."""

    def __init__(self) -> None:
        super().__init__("placement")

    def is_assignable_from(self, source_type: Type) -> bool:
        return isinstance(source_type, PlacementType)

    def _text(self, newline: str) -> str:
        return "placement"

    def __repr__(self) -> str:
        return "PlacementType()"


def member_of(kind: Type) -> Type:
    """`kind` without its placement, if it has one."""
    return kind.member if isinstance(kind, FederatedType) else kind


def known_shape(kind: TensorType) -> tuple[int, ...]:
    """The shape of a type that has been checked to have no unknown size."""
    assert tensors.is_shape_fully_defined(kind.shape)
    return cast(tuple[int, ...], kind.shape)


def walk(kind: Type) -> Iterator[Type]:
    """`kind` and every type inside it."""
    yield kind
    for child in kind.children():
        yield from walk(child)


def _refuse_inside(owner: str, kind: Type, refused: tuple[type, ...]) -> None:
    for inner in walk(kind):
        if isinstance(inner, refused):
            raise ValueError(f"A {owner} cannot hold a {type(inner).__name__}, found {kind}.")


def _lists_as_tuples(kind: Type) -> Type:
    # tf.data takes a list for one tensor, so dataset elements hold tuples instead.
    if not isinstance(kind, StructType):
        return kind
    container = tuple if kind.python_container is list else kind._form
    return struct_type(kind._names, map(_lists_as_tuples, kind), container)


def _is_named_pair(item: Any) -> bool:
    return (
        type(item) in (tuple, list)
        and len(item) == 2
        and (item[0] is None or isinstance(item[0], str))
    )


def _struct_fields(elements: Any) -> tuple[containers.Names, list[Any]]:
    if isinstance(elements, StructType):
        return elements._names, list(elements)
    found = containers.fields(elements)
    if found is None:
        if not isinstance(elements, Iterable) or isinstance(elements, str | bytes):
            raise TypeError(f"elements: expected a container of types, found {elements!r}.")
        return _struct_fields(list(elements))
    if _is_named_pair(elements):
        return (elements[0],), [elements[1]]
    pairs = [
        item if name is None and _is_named_pair(item) else (name, item)
        for name, item in zip(*found, strict=True)
    ]
    return tuple(map(operator.itemgetter(0), pairs)), [spec for _, spec in pairs]


def _is_shape(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(size is None or isinstance(size, int | np.integer) for size in value)
    return value is None or tensors.is_tensorflow(value, "TensorShape")


def to_type(obj: Any) -> Any:
    """Reads a type from a dtype, a `(dtype, shape)` pair, a TensorFlow spec, or a nest of these.

    Ragged and sparse tensors are structs of their parts.

    Examples:
        >>> print(tff.to_type({"x": (np.float32, [None, 8]), "y": np.int32}))
        <x=float32[?,8],y=int32>
    """
    return _to_type(obj, ())


def _to_type(obj: Any, path: containers.Path) -> Type:
    check_depth(len(path))
    if isinstance(obj, Type):
        return obj
    if tensors.is_dtype(obj):
        return TensorType(obj)
    if type(obj) is tuple and len(obj) == 2 and tensors.is_dtype(obj[0]) and _is_shape(obj[1]):
        return TensorType(*obj)
    if tensors.is_tensorflow(obj, "TypeSpec"):
        return _spec_to_type(obj)
    if containers.fields(obj) is None:
        where = f" at {containers.path_text(path)}" if path else ""
        raise TypeError(
            "A type: expected a type, a dtype such as np.float32, a (dtype, shape) pair or a "
            f"container of these{where}, found {obj!r}."
        )
    names, specs = _struct_fields(obj)
    children = [
        _to_type(spec, (*path, index if name is None else name))
        for index, (name, spec) in enumerate(zip(names, specs, strict=True))
    ]
    is_pair_list = isinstance(obj, list | tuple) and any(map(_is_named_pair, obj))
    container = (
        None if is_pair_list and type(obj) in (list, tuple) else containers.container_of(obj)
    )
    return struct_type(names, children, container)


def _spec_to_type(spec: Any) -> Type:
    if tensors.is_tensorflow(spec, "TensorSpec"):
        return TensorType(spec.dtype, spec.shape)
    if tensors.is_tensorflow(spec, "data.DatasetSpec"):
        return SequenceType(spec.element_spec)
    if tensors.is_tensorflow(spec, "RaggedTensorSpec"):
        if spec.ragged_rank == 0:
            return TensorType(spec.dtype, spec.shape)
        inner = spec.shape[spec.ragged_rank + 1 :]
        parts: dict[str, Any] = {
            "flat_values": (spec.dtype, None if inner.rank is None else [None, *inner]),
            "nested_row_splits": (TensorType(spec.row_splits_dtype, [None]),) * spec.ragged_rank,
        }
        return StructWithPythonType(parts, spec.value_type)
    if tensors.is_tensorflow(spec, "SparseTensorSpec"):
        parts = {
            "indices": (np.int64, [None, spec.shape.rank]),
            "values": (spec.dtype, [None]),
            "dense_shape": (np.int64, [spec.shape.rank]),
        }
        return StructWithPythonType(parts, spec.value_type)
    if type(spec).__name__ == "NoneTensorSpec":
        # The None in a dataset's element, such as a model's optional input.
        return to_type(())
    raise TypeError(f"spec: expected the spec of a tensor or of a dataset, found {spec!r}.")


def with_first_axis(kind: Type, size: int | None) -> Type:
    """For a struct of tensors of known shapes."""
    if isinstance(kind, StructType):
        return struct_type(kind._names, (with_first_axis(x, size) for x in kind), kind._form)
    assert isinstance(kind, TensorType)
    return TensorType(kind.dtype, (size, *known_shape(kind)))
