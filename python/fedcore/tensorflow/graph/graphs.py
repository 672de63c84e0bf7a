"""Traced TensorFlow functions as protocol buffers, which can be rewritten and sent elsewhere."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.internals.graphs import FunctionDef, op_definition
from fedcore.tensorflow.typing import Concrete, Definition, Node, Spec, Tensor

Library: TypeAlias = Mapping[str, Definition]

_serial = itertools.count()
# The graphs called by the function being traced, whose definitions it must bring along.
_callees: contextvars.ContextVar[list[Graph]] = contextvars.ContextVar("fedcore_callees")


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A function from tensors to tensors, with every function that it calls."""

    main: Definition
    library: Library
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    # Eager tensors that the function closes over: its last arguments.
    captures: tuple[Tensor, ...] = ()
    # TensorFlow keeps a py_function's callable only while the trace that made it lives.
    owners: tuple[object, ...] = ()

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        """Calls the function from the one that `trace` is tracing."""
        is_stateful = self.main.signature.is_stateful
        call = tf.raw_ops.StatefulPartitionedCall if is_stateful else tf.raw_ops.PartitionedCall
        results = call(
            args=[*arguments, *self.captures],
            Tout=[spec.dtype for spec in self.outputs],
            f=self.as_attr(),
        )
        if not self.outputs:
            return []
        for result, spec in zip(results, self.outputs, strict=True):
            result.set_shape(spec.shape)
        return list(results)

    def as_attr(self) -> Any:
        """The function as an attribute of an op in the function that `trace` is tracing."""
        _callees.get().append(self)
        return tf.compat.v1.NameAttrList(name=self.main.signature.name)

    @functools.cached_property
    def definitions(self) -> dict[str, Definition]:
        """`main` and the functions that it can reach, by name."""
        found = {self.main.signature.name: self.main}
        pending = [self.main]
        while pending:
            for node in pending.pop().node_def:
                names = [node.op] if node.op in self.library else []
                for name in (*names, *(function.name for function in function_attrs(node))):
                    if name not in found and name in self.library:
                        found[name] = self.library[name]
                        pending.append(found[name])
        return found

    def nodes(self) -> Iterator[Node]:
        for definition in self.definitions.values():
            yield from definition.node_def

    def reaching(self, is_wanted: Callable[[Node], bool]) -> set[str]:
        """The names of the functions that hold such a node, or run a function that does."""
        items = self.definitions.items()
        found = {name for name, item in items if any(map(is_wanted, item.node_def))}
        callers = collections.defaultdict(set)
        for name, item in items if found else ():
            for function in (f for node in item.node_def for f in function_attrs(node)):
                callers[function.name].add(name)
        pending = list(found)
        while pending:
            more = callers[pending.pop()] - found
            found |= more
            pending += more
        return found

    def rewritten(self, edit: Callable[[Definition], None]) -> Graph:
        """A graph of edited copies of every function, all under new names."""
        names = {name: unique_name(name) for name in self.definitions}
        library = {}
        for name, definition in self.definitions.items():
            library[names[name]] = copy = copy_of(definition, names[name])
            for node in copy.node_def:
                node.op = names.get(node.op, node.op)
                for function in function_attrs(node):
                    function.name = names.get(function.name, function.name)
            edit(copy)
        main = library[names[self.main.signature.name]]
        return dataclasses.replace(self, main=main, library=library)


def replace_library(graph: Graph, library: Library, main: str | None = None) -> Graph:
    """`graph` with the functions of `library`, where its main one may have a new name."""
    return dataclasses.replace(
        graph, main=library[main or graph.main.signature.name], library=library
    )


def unique_name(name: str) -> str:
    return f"{name.partition('__fedcore')[0]}__fedcore{next(_serial)}"


def copy_of(definition: Definition, name: str) -> Definition:
    copy = FunctionDef()
    copy.CopyFrom(definition)
    copy.signature.name = name
    return copy


def function_attrs(node: Node) -> Iterator[Any]:
    """The attributes of `node` that name functions, in a fixed order."""
    for key in _function_attr_names(node.op):
        if (attr := node.attr.get(key)) is not None:
            yield from [attr.func] if attr.HasField("func") else attr.list.func


@functools.lru_cache(maxsize=4096)
def _function_attr_names(op: str) -> tuple[str, ...]:
    definition = op_definition(op)
    return tuple(item.name for item in definition.attr if "func" in item.type) if definition else ()


def concrete_function(
    function: Callable[..., object], specs: Iterable[Spec], name: str
) -> Concrete:
    """Traces `function`, from tensors to a list of tensors, exactly once and as it is written."""

    def flat(*arguments: Tensor) -> object:
        return function(*arguments)

    flat.__name__ = re.sub(r"\W", "_", name, flags=re.ASCII)
    return tf.function(flat, autograph=False).get_concrete_function(*specs)


def _may_call(op: str) -> bool:
    return bool(_function_attr_names(op)) or op_definition(op) is None


def from_concrete(concrete: Concrete, has_callees: bool = True) -> Graph:
    main = concrete.function_def
    # The library comes only with a second copy of the whole graph.
    has_callees = has_callees and any(map(_may_call, {node.op for node in main.node_def}))
    called = concrete.graph.as_graph_def().library.function if has_callees else ()
    library = {item.signature.name: item for item in called}
    captures = tuple(concrete.captured_inputs)
    inputs = concrete.inputs[: len(concrete.inputs) - len(captures)]
    return Graph(
        main,
        library,
        tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs),
        tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in concrete.outputs),
        captures,
        (concrete,),
    )


def trace(function: Callable[..., Sequence[Tensor]], specs: Iterable[Spec], name: str) -> Graph:
    """Traces `function`, from tensors to a list of tensors. It may call other `Graph`s."""
    callees: list[Graph] = []
    token = _callees.set(callees)
    try:
        concrete = concrete_function(function, specs, name)
    finally:
        _callees.reset(token)
    traced = from_concrete(concrete)
    for definition in traced.definitions.values():
        placement.pin_handles(definition)
    library = dict(traced.library)
    for callee in callees:
        library.update(callee.definitions)
    owners = (concrete, *(callee.owners for callee in callees))
    return dataclasses.replace(traced, library=library, owners=owners)


def from_definition(definition: Definition, library: Library) -> Graph:
    """A library function as a `Graph`; the tensors that it closes over are among its inputs."""
    inputs = []
    for index, argument in enumerate(definition.signature.input_arg):
        shape = None
        if index in definition.arg_attr and "_output_shapes" in definition.arg_attr[index].attr:
            (shape,) = definition.arg_attr[index].attr["_output_shapes"].list.shape
        inputs.append(tf.TensorSpec(shape, tf.as_dtype(argument.type)))
    outputs = (tf.TensorSpec(None, tf.as_dtype(o.type)) for o in definition.signature.output_arg)
    return Graph(definition, library, tuple(inputs), tuple(outputs))
