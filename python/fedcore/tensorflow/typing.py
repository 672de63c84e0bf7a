"""What fedcore uses of TensorFlow's objects, for mypy.

TensorFlow ships no types, and typeshed's refuse valid calls such as `tf.Variable(1)`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, MutableMapping, MutableSequence, Sequence
from typing import Any, ClassVar, Protocol

from fedcore.arrays import typing as arrays


class Spec(Protocol):
    """A `tf.TensorSpec`, or whatever else has a `tf.TensorShape` and a `tf.DType`."""

    shape: Any
    dtype: Any


class Tensor(Spec, arrays.Tensor, Protocol):
    """Traced or eager."""

    name: str
    op: Operation
    graph: Any
    device: str
    numpy: Callable[[], Any]
    set_shape: Callable[[object], None]
    ref: Callable[[], Hashable]
    __float__: ClassVar[Callable[[Any], float]]
    __int__: ClassVar[Callable[[Any], int]]
    __len__: ClassVar[Callable[[Any], int]]
    __array__: ClassVar[Callable[[Any], Any]]
    __matmul__: ClassVar[Callable[[Any, object], Tensor]]


class Variable(Tensor, Protocol):
    """TensorFlow's own. Keras's wraps one."""

    handle: Tensor
    trainable: bool
    read_value: Callable[[], Tensor]
    assign: Callable[..., Any]
    assign_add: Callable[..., Any]


class Operation(Protocol):
    """An op of a graph that is being traced."""

    name: str
    type: str
    graph: Any
    device: str
    op_def: Any
    node_def: Node
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    control_inputs: Sequence[Operation]
    get_attr: Callable[[str], Any]


class Message(Protocol):
    CopyFrom: Callable[[Any], None]
    ClearField: Callable[[str], None]
    SerializeToString: Callable[..., bytes]


class Node(Message, Protocol):
    """A NodeDef: an op that has been traced."""

    name: str
    op: str
    device: str
    input: list[str]
    attr: MutableMapping[str, Any]


class Nodes(MutableSequence[Node]):
    add: Callable[..., Node]


class Definition(Message, Protocol):
    """A FunctionDef. Its signature is an OpDef."""

    signature: Any
    node_def: Nodes
    ret: MutableMapping[str, str]
    control_ret: MutableMapping[str, str]
    attr: MutableMapping[str, Any]
    arg_attr: MutableMapping[int, Any]


class Concrete(Protocol):
    """A `ConcreteFunction`."""

    function_def: Definition
    graph: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    captured_inputs: Sequence[Tensor]
    variables: Sequence[Variable]
    structured_outputs: Any
    __call__: ClassVar[Callable[..., Any]]


class Dataset(Protocol):
    """A `tf.data.Dataset`."""

    element_spec: Any
    __iter__: ClassVar[Callable[[Any], Iterator[Any]]]

    def __getattr__(self, step: str) -> Callable[..., Any]: ...
