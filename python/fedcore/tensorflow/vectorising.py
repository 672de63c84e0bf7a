"""Runs a small function for a chunk of clients at once, with the clients on a leading axis."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow import graphs, inlining, packing, private
from fedcore.tensorflow.across_clients import ClientFunction
from fedcore.tensorflow.executable import Executable
from fedcore.types import TensorType

MAX_TENSOR_BYTES = 16 << 10
"""Past this size a kernel's overhead no longer matters, and a loop keeps its data in cache."""

# Ops whose vectorised form gives each client exactly what it would get alone, errors included.
# Segment sums and scatters are left out: there, a bad index would reach another client's data.
_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Cast
    Ceil Cos Cosh Div DivNoNan Elu Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod
    Greater GreaterEqual Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log
    Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Neg NotEqual Pow RealDiv
    Reciprocal Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Square SquaredDifference Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlogy
"""
_WITH_CONSTANT_OPERANDS = """
    All Any ArgMax ArgMin BroadcastTo Cumsum EnsureShape ExpandDims Identity LogSoftmax Max Mean Min
    OneHot OnesLike Pad Prod Reshape Slice Softmax StopGradient StridedSlice Sum Tile
    Transpose Unpack ZerosLike
"""
_ANY_OPERANDS = frozenset([*_ELEMENTWISE.split(), "BiasAdd", "ConcatV2", "MatMul", "Pack"])
_FIRST_OPERAND = frozenset(_WITH_CONSTANT_OPERANDS.split())
_RANDOM = frozenset(
    {"RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"}
)


class NeedsLoopError(Exception):
    """The function is not one to vectorise. The message says why."""


class Vectorised:
    """A stateless function of small, fixed-shape tensors, lifted to a chunk of clients."""

    @staticmethod
    def check_types(kinds: Sequence[Any]) -> None:
        """The first test of what differs between clients, which needs no tracing."""
        for kind in kinds:
            if not isinstance(kind, TensorType) or not packing.is_fixed(kind):
                raise NeedsLoopError(f"clients' values of type {kind} can differ in size")

    def __init__(self, function: ClientFunction) -> None:
        self._function = function
        self._graph = graph = inlining.inline(function.graph)
        if len(graph.definitions) > 1:
            op = next(node.op for node in graph.main.node_def if any(graphs.function_attrs(node)))
            raise NeedsLoopError(f"it has control flow ({op})")
        shapes = [spec.shape for spec in (*graph.inputs, *graph.captures)]
        self._graph_def, self._names = private.to_graph_def(graph.main, shapes)
        self._arguments = [argument.name for argument in graph.main.signature.input_arg]
        self.bytes_per_client = self._check()
        stacked = [packing.part_specs(kind)[0] for kind in function.inputs]
        signature = [tf.TensorSpec([], tf.int32), *stacked, *graph.inputs[len(stacked) :]]
        try:
            lifted = graphs.trace(self._lift, signature, "all_clients")
        except (ValueError, TypeError, NotImplementedError) as error:
            raise NeedsLoopError(f"TensorFlow cannot vectorise it: {error}") from error
        self._executable = Executable(lifted, prefer_sequential=True)

    def __call__(self, count: int, arguments: Sequence[Any]) -> list[Any]:
        """Each output with the clients on its first axis, from stacked inputs and shared values."""
        results = self._executable([private.eager_tensor(count, tf.int32), *arguments])
        return [private.array_view(result) for result in results]

    def _check(self) -> int:
        """The bytes of one client's intermediate tensors. Raises `NeedsLoopError`."""
        with tf.Graph().as_default() as scratch:
            tf.graph_util.import_graph_def(self._graph_def, name="")
        varying = set(self._arguments[: len(self._function.inputs)])
        total = 0
        for name in [*varying, *(node.name for node in self._graph.main.node_def)]:
            op = scratch.get_operation_by_name(name)
            varies = [tensor.op.name in varying for tensor in op.inputs]
            if op.type in _RANDOM and not any(varies):
                varying.add(name)
            elif op.op_def.is_stateful:
                raise NeedsLoopError(f"it uses {op.type}, which has state")
            elif any(varies):
                if not _can_lift(op, varies):
                    raise NeedsLoopError(f"it uses {op.type}")
                varying.add(name)
            if name in varying:
                total += sum(map(_small_size, op.outputs))
        return total

    def _lift(self, count: Any, *arguments: Any) -> list[Any]:
        stacked = arguments[: len(self._function.inputs)]
        shared = [*arguments[len(stacked) :], *map(tf.identity, self._graph.captures)]
        main = self._graph.main
        results = [self._names[main.ret[output.name]] for output in main.signature.output_arg]

        def one_client(row: Sequence[Any]) -> list[Any]:
            inputs = dict(zip(self._arguments, (*row[1:], *shared), strict=True))
            mapping = {f"{name}:0": tensor for name, tensor in inputs.items()}
            return tf.graph_util.import_graph_def(self._graph_def, mapping, results)

        # The range gives the number of clients even when none of them has an input.
        return tf.vectorized_map(one_client, (tf.range(count), *stacked), False, False)


def _can_lift(op: Any, varies: Sequence[bool]) -> bool:
    if op.type == "Squeeze":
        # Without axes, it would also remove the clients' axis from a chunk of one.
        return bool(op.get_attr("squeeze_dims"))
    return op.type in _ANY_OPERANDS or (op.type in _FIRST_OPERAND and not any(varies[1:]))


def _small_size(tensor: Any) -> int:
    if not tensor.shape.is_fully_defined():
        raise NeedsLoopError(f"the size of its {tensor.op.type} is not known in advance")
    size = math.prod(tensor.shape) * tensor.dtype.size
    if size > MAX_TENSOR_BYTES:
        raise NeedsLoopError(f"a client's tensors are large ({size:,} bytes), so a loop is as fast")
    return size
