"""The immutable nodes that computations are made of. Nodes are compared by identity."""

from __future__ import annotations

import builtins
import dataclasses
import typing
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic

from fedcore.ir.secure import Kernel
from fedcore.types import FederatedType, FunctionType, StructType, TensorType, Type
from fedcore.types.arrays import Array

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from fedcore.runtime.language import Function
    from fedcore.runtime.values.columns import Column

    _Kind = TypeVar("_Kind", bound=Type, default=Type, covariant=True)
else:
    # A TypeVar can have a default only from Python 3.13.
    _Kind = typing.TypeVar("_Kind")

_Wanted = typing.TypeVar("_Wanted", bound=Type)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node(Generic[_Kind]):
    """An expression with a type."""

    type: _Kind

    def known_as(self, kind: builtins.type[_Wanted]) -> Node[_Wanted]:
        """This node, whose type has been checked to be of that class."""
        assert isinstance(self.type, kind)
        return typing.cast(Node[_Wanted], self)

    def children(self) -> tuple[Node, ...]:
        return ()

    def with_children(self, children: tuple[Node, ...]) -> Node:
        return self


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reference(Node):
    """A lambda's parameter or a block's local. The name serves printing alone."""

    name: str = ""
    # What a local was bound to when it was traced. It is no child: the block holds that.
    value: Node | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Literal(Node[TensorType]):
    value: Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Intrinsic(Node[FunctionType]):
    """A built-in function. An aggregate that replaces a secure sum names the equivalent kernel."""

    name: str
    kernel: Kernel | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Local(Node[FunctionType]):
    """A function in a local language. `traced` gives it, and may be the first to load that."""

    name: str
    traced: Callable[[], Function]
    # Before a call runs, this sees the clients' datasets that it hands straight to the function.
    check_data: Callable[[Column], None] | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection(Node):
    """One field of a struct, placed or not."""

    source: Node
    index: int

    def children(self) -> tuple[Node, ...]:
        return (self.source,)

    def with_children(self, children: tuple[Node, ...]) -> Node:
        return Selection(self.type, children[0], self.index)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuple(Node[StructType]):
    """A struct; its type holds the names."""

    elements: tuple[Node, ...]

    def children(self) -> tuple[Node, ...]:
        return self.elements

    def with_children(self, children: tuple[Node, ...]) -> Node:
        return Tuple(self.type, children)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Slice(Tuple):
    """Fields that were chosen by position, and so may fill fields of other names."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call(Node):
    function: Node
    argument: Node | None

    def children(self) -> tuple[Node, ...]:
        return (self.function,) if self.argument is None else (self.function, self.argument)

    def with_children(self, children: tuple[Node, ...]) -> Node:
        return Call(self.type, children[0], children[1] if children[1:] else None)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Lambda(Node[FunctionType]):
    """A federated function. Each call in it is bound to a local, and so is evaluated once."""

    name: str
    parameter: Reference | None
    bindings: tuple[tuple[Reference, Node], ...]
    result: Node

    def children(self) -> tuple[Node, ...]:
        return (*(value for _, value in self.bindings), self.result)

    def with_children(self, children: tuple[Node, ...]) -> Node:
        names = (name for name, _ in self.bindings)
        bindings = tuple(zip(names, children[:-1], strict=True))
        return Lambda(self.type, self.name, self.parameter, bindings, children[-1])


def struct_of(kind: Type) -> StructType | None:
    """The struct that fields can be selected from, seen through a placement."""
    member = kind.member if isinstance(kind, FederatedType) else kind
    return member if isinstance(member, StructType) else None


def select(source: Node, index: int) -> Node:
    if isinstance(source, Tuple):
        return source.elements[index]
    kind = source.type
    if isinstance(kind, FederatedType):
        field = FederatedType(kind.member[index], kind.placement, kind.all_equal)
        return Selection(field, source, index)
    assert isinstance(kind, StructType)
    return Selection(kind[index], source, index)


def call_intrinsic(name: str, argument: Node, result: Type, kernel: Kernel | None = None) -> Call:
    return Call(result, Intrinsic(FunctionType(argument.type, result), name, kernel), argument)


def walk(root: Node) -> Iterator[Node]:
    """Every distinct node under `root`, children first."""
    seen = set()
    pending = [(root, False)]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending.extend((child, False) for child in reversed(node.children()))


def transform(root: Node[_Wanted], replace: Callable[[Node], Node]) -> Node[_Wanted]:
    """`root` with `replace` applied to every node, children first. Types must be kept."""
    done: dict[Node, Node] = {}
    for node in walk(root):
        children = tuple(done[child] for child in node.children())
        done[node] = replace(node if children == node.children() else node.with_children(children))
    return done[root].known_as(type(root.type))
