"""Edits a function with pieces that are written in TensorFlow, and knows its tensors' shapes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.graph import calls, graphs, inlining
from fedcore.tensorflow.graph.inlining import control_inputs, data_inputs, producer
from fedcore.tensorflow.internals.graphs import op_definition
from fedcore.tensorflow.typing import Definition, Node, Operation, Spec, Tensor

MIN_TABLE_ELEMENTS = 1 << 18
"""A pass over a smaller matrix costs less than keeping track of its rows."""


class UnknownShapesError(Exception):
    """TensorFlow cannot work out an op's shapes from the function alone."""


def is_table(spec: Spec) -> bool:
    """Whether this is a large matrix of floats."""
    if not spec.dtype.is_floating or spec.shape.rank != 2 or not spec.shape.is_fully_defined():
        return False
    return math.prod(spec.shape) >= MIN_TABLE_ELEMENTS


def replay(node: Node, inputs: Sequence[Tensor], **changed: Any) -> list[Tensor]:
    """In the graph being traced: the op on these tensors, with each attribute not `changed`."""
    attrs = {key: value for key, value in node.attr.items() if not key.startswith("_")}
    attrs.update({key: tf.compat.v1.AttrValue(**value) for key, value in changed.items()})
    return list(tf.compat.v1.get_default_graph().create_op(node.op, [*inputs], attrs=attrs).outputs)


def output_names(node: Node) -> Iterator[str]:
    for output in op_definition(node.op).output_arg:
        yield from (f"{node.name}:{output.name}:{i}" for i in range(calls.width(node, output)))


class Editor(inlining.Body):
    """A copy of an inlined function. The functions that its edits need are added to `library`."""

    def __init__(self, definition: Definition, library: dict[str, Definition]) -> None:
        super().__init__(definition)
        self.library = library
        self.arguments = [argument.name for argument in definition.signature.input_arg]
        self.results = [definition.ret[output.name] for output in definition.signature.output_arg]
        self.is_stateful: bool = definition.signature.is_stateful
        # A scratch graph of the same ops, in which TensorFlow works out the shapes.
        self._scratch = tf.Graph()
        self._tensors: dict[str, Tensor] = {}
        given = graphs.from_definition(definition, library).inputs
        for name, spec in zip(self.arguments, given, strict=True):
            self.declare(name, spec)
        with self._scratch.as_default():
            for node in definition.node_def:
                inputs = [self._tensors[name] for name in data_inputs(node)]
                try:
                    outputs = replay(node, inputs)
                except ValueError as error:
                    raise UnknownShapesError(node.op) from error
                self._tensors.update(zip(output_names(node), outputs, strict=True))

    def declare(self, name: str, spec: Spec) -> None:
        with self._scratch.as_default():
            self._tensors[name] = tf.raw_ops.Placeholder(dtype=spec.dtype, shape=spec.shape)

    def spec(self, name: str) -> Spec:
        return tf.TensorSpec(self._tensors[name].shape, self._tensors[name].dtype)

    def constant(self, name: str) -> Any:
        """The tensor's value; None unless it is known in advance."""
        return tf.get_static_value(self._tensors[name])

    def is_column(self, name: str) -> bool:
        """Whether, as the indices of a scatter, this tensor names whole rows."""
        shape = self.spec(name).shape
        return (shape.rank or 0) > 1 and shape[-1] == 1

    def is_zeros(self, name: str) -> bool:
        op = self._tensors[name].op
        while op.type == "Identity":
            op = op.inputs[0].op
        if op.type in ("Fill", "Const"):
            value = tf.get_static_value(op.inputs[1] if op.inputs else op.outputs[0])
            return value is not None and not value.any()
        return op.type == "ZerosLike"

    def add_argument(self, stem: str, spec: Spec) -> str:
        name = f"fedcore_{stem}{len(self.arguments)}"
        self._definition.signature.input_arg.add(name=name, type=spec.dtype.as_datatype_enum)
        self.arguments.append(name)
        self.retype_argument(len(self.arguments) - 1, spec)
        return name

    def retype_argument(self, index: int, spec: Spec) -> None:
        shapes = self._definition.arg_attr[index].attr["_output_shapes"].list
        shapes.ClearField("shape")
        shapes.shape.append(spec.shape.as_proto())
        self.declare(self.arguments[index], spec)

    def add_result(self, tensor: str) -> None:
        dtype = self.spec(tensor).dtype.as_datatype_enum
        name = f"fedcore_output{len(self.results)}"
        self._definition.signature.output_arg.add(name=name, type=dtype)
        self.results.append(tensor)

    def add(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[str],
        waits: Iterable[str] = (),
    ) -> list[str]:
        """Adds the ops that `function` makes of these tensors, and gives its results."""
        piece = inlining.inline(graphs.trace(function, map(self.spec, inputs), "piece"))
        self.library.update(piece.definitions)
        self.is_stateful |= piece.main.signature.is_stateful
        name = graphs.unique_name("rows")
        self.expand(inlining.make_node(name, "PartitionedCall", [*inputs, *waits]), piece.main)
        outputs = [f"{name}:output:{index}" for index in range(len(piece.outputs))]
        for output, spec in zip(outputs, piece.outputs, strict=True):
            self.declare(output, spec)
        return outputs

    def replace(self, node: Node, output: str, done: str) -> None:
        """Makes `output` the node's one output. What waited for the node waits for `done`."""
        (name,) = output_names(node)
        self.aliases[name] = output
        waits = [f"^{producer(done)}", *control_inputs(node)]
        self.nodes[node.name] = inlining.make_node(node.name, "NoOp", waits)

    def done(self) -> Definition:
        """The edited function, under a new name."""
        edited = self._definition
        edited.signature.is_stateful = self.is_stateful
        for output, tensor in zip(edited.signature.output_arg, self.results, strict=True):
            edited.ret[output.name] = tensor
        result = self.finish(graphs.unique_name(edited.signature.name))
        self.library[result.signature.name] = result
        return result


def add_operand(node: Node, types: str, tensor: str, spec: Spec) -> None:
    """Gives a loop or a branch one more input."""
    node.input.insert(len(data_inputs(node)), tensor)
    node.attr[types].list.type.append(spec.dtype.as_datatype_enum)
    node.ClearField("experimental_type")
    if "_output_shapes" in node.attr:
        del node.attr["_output_shapes"]


def require_rows(ids: Tensor, spec: Spec) -> Operation:
    """An op that fails, as a scatter would, unless each id names a row of such a table."""
    count = spec.shape[0]
    is_outside = (ids < 0) | (ids >= count)
    wrong = tf.gather(ids, tf.where(is_outside))
    data = [f"expected indices in [0, {count}), found", wrong]
    return tf.raw_ops.Assert(condition=~tf.reduce_any(is_outside), data=data)
