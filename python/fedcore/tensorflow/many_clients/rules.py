"""How each op runs with the clients on a leading axis.

A rule gives each client what it would get alone, or fails when the graph runs. In particular, no
client's bad index reaches another's data. Rules keep the op's attributes by making it `again`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from fedcore.tensorflow.many_clients.stacked import (
    MAX_TENSOR_BYTES,
    NeedsLoopError,
    Op,
    Value,
    of_many,
    with_first,
)
from fedcore.tensorflow.typing import Tensor

# Gives the outputs: stacked tensors, or `Value`s.
Rule: TypeAlias = Callable[[Op], Sequence[Tensor | Value]]
RULES: dict[str, Rule] = {}

_MOST_BROADCAST_AXES = 5
RANDOM = frozenset({"RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"})
UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Invert
    IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Neg Reciprocal Relu Relu6 Rint Round
    Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square Tan Tanh
"""
BROADCASTING = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Div DivNoNan FloorDiv FloorMod Greater
    GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Mod Mul MulNoNan Pow
    RealDiv RightShift SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
"""
SAME_SHAPE = """
    EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
"""


def _rule(*groups: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update((name, rule) for group in groups for name in group.split())
        return rule

    return register


def _past_clients(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


@_rule(UNARY, SAME_SHAPE, "AddN Bitcast CheckNumerics LogSoftmax Softmax")
def _each_element(op: Op) -> list[Tensor]:
    return op.again(*op.all_stacked())


@_rule(BROADCASTING)
def _broadcasting(op: Op) -> list[Tensor]:
    return op.again(*op.aligned())


@_rule("Minimum")
def _minimum(op: Op) -> Sequence[Tensor | Value]:
    """An integer that is held between two equal bounds, as a bincount's size is, is a constant."""
    for limit, other in (op.inputs, op.inputs[::-1]):
        is_scalar = other.shape.rank == limit.shape.rank == 0 and limit.tensor.dtype.is_integer
        if is_scalar and other.tensor.op.type == "Maximum":
            most, *least = map(tf.get_static_value, (limit.tensor, *other.tensor.op.inputs))
            if most is not None and any(x is not None and x >= most for x in least):
                return [limit]
    return _broadcasting(op)


@_rule("Equal NotEqual")
def _comparison(op: Op) -> list[Tensor]:
    # Otherwise shapes that do not fit would give one scalar for all clients.
    return op.again(*op.aligned(), incompatible_shape_error={"b": True})


@_rule("Identity IdentityN PreventGradient Snapshot StopGradient")
def _unchanged(op: Op) -> Sequence[Value]:
    return op.inputs


@_rule("Shape ShapeN")
def _shape(op: Op) -> list[Value]:
    return [Value(item.dynamic_shape(tf.as_dtype(op.attr("out_type").type))) for item in op.inputs]


@_rule("Size")
def _size(op: Op) -> list[Value]:
    return [Value(op.inputs[0].size(tf.as_dtype(op.attr("out_type").type)))]


@_rule("Rank")
def _rank(op: Op) -> list[Value]:
    return [Value(tf.size(op.inputs[0].dynamic_shape()))]


@_rule("ZerosLike OnesLike")
def _filled_like(op: Op) -> list[Value]:
    return list(map(Value, op.again(op.stacked(0)[0])))


@_rule("EnsureShape")
def _ensure_shape(op: Op) -> list[Tensor]:
    return [tf.ensure_shape(op.stacked(0), of_many(op.attr("shape").shape))]


@_rule("Assert")
def _assert(op: Op) -> list[Tensor]:
    # The loop that runs after a failure gives the message.
    tf.raw_ops.Assert(condition=tf.reduce_all(op.inputs[0].tensor), data=["a client fails"])
    return []


@_rule(*RANDOM)
def _random(op: Op) -> list[Tensor]:
    return op.again(with_first(op.count, op.shared(0)), *map(op.shared, range(1, len(op.inputs))))


@_rule("All Any ArgMax ArgMin Cumprod Cumsum Max Mean Min Prod ReverseV2 Sum")
def _along_axes(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), op.axes(1))


@_rule("Fingerprint")
def _fingerprint(op: Op) -> list[Tensor]:
    return _as_one_batch(op, op.inputs[:1], op.shared(1))


@_rule("L2Loss")
def _half_square(op: Op) -> list[Tensor]:
    return [tf.reduce_sum(tf.square(op.stacked(0)), list(range(1, op.rank(0) + 1))) / 2]


@_rule("TopKV2")
def _top(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), op.shared(1))


@_rule("Select")
def _select(op: Op) -> list[Tensor]:
    # Its condition covers the first axes, where that of SelectV2 covers the last.
    condition = op.stacked(0)
    if op.rank(0) in (0, op.rank(1)):
        return op.again(*op.all_stacked())
    for _ in range(op.rank(1) - op.rank(0)):
        condition = tf.expand_dims(condition, -1)
    return [tf.where(condition, op.stacked(1), op.stacked(2))]


@_rule("SelectV2")
def _select_broadcasting(op: Op) -> Sequence[Tensor | Value]:
    """Its kernel goes element by element, so the operands are spread out for that of Select."""
    if max(map(op.rank, range(3))) >= _MOST_BROADCAST_AXES:
        return _broadcasting(op)
    shapes = (value.dynamic_shape() for i, value in enumerate(op.inputs) if op.rank(i))
    shape = functools.reduce(tf.broadcast_dynamic_shape, shapes, tf.zeros([0], tf.int32))
    whole = with_first(op.count, shape)
    given = op.aligned()
    (chosen,) = op.again(*given)
    condition, x, y = (
        tf.broadcast_to(x, whole) if x.shape.rank else tf.fill(whole, x) for x in given
    )
    result = tf.raw_ops.Select(condition=condition if op.rank(0) else op.stacked(0), x=x, y=y)
    result.set_shape(chosen.shape)
    return [result]


@_rule("Reshape")
def _reshape(op: Op) -> list[Tensor]:
    shape, size = _vector(op.shared(1)), op.inputs[0].shape.num_elements()
    known = tf.get_static_value(shape)
    if known is not None and size and known.all():
        # With the number of clients unknown too, TensorFlow could not work out a -1.
        shape = tf.constant(np.where(known == -1, size // -known.prod(), known), shape.dtype)
    return op.again(op.stacked(0), with_first(op.count, shape))


def _vector(shape: Tensor) -> Tensor:
    return shape if shape.shape.rank == 1 else tf.reshape(shape, [-1])


@_rule("ExpandDims")
def _expand(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), op.axes(1, extra=1))


@_rule("Squeeze")
def _squeeze(op: Op) -> list[Tensor]:
    axes = list(op.attr("squeeze_dims").list.i)
    if not axes:
        # It would also remove the clients' axis from a chunk of one.
        if not op.inputs[0].shape.is_fully_defined():
            raise NeedsLoopError("it uses Squeeze without an axis, on a tensor of unknown shape")
        axes = [axis for axis, size in enumerate(op.inputs[0].shape) if size == 1]
    return [tf.squeeze(op.stacked(0), list(map(_past_clients, axes))) if axes else op.stacked(0)]


@_rule("Transpose")
def _transpose(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), with_first(0, op.axes(1)))


@_rule("BroadcastTo")
def _broadcast_to(op: Op) -> list[Tensor]:
    return [_spread(op, op.inputs[0], op.shared(1))]


@_rule("Fill")
def _fill(op: Op) -> list[Tensor]:
    return [_spread(op, op.inputs[1], op.shared(0))]


def _spread(op: Op, value: Value, shape: Tensor) -> Tensor:
    shape, own = _vector(shape), value.dynamic_shape(shape.dtype)
    ones = tf.ones([tf.size(shape) - tf.size(own)], shape.dtype)
    padded = tf.reshape(value.tensor, with_first(op.count, tf.concat([ones, own], 0)))
    return tf.broadcast_to(padded, with_first(op.count, shape))


@_rule("Tile")
def _tile(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), with_first(1, op.shared(1)))


@_rule("Pad PadV2")
def _pad(op: Op) -> list[Tensor]:
    rest = map(op.shared, range(2, len(op.inputs)))
    return op.again(op.stacked(0), with_first([0, 0], op.shared(1)), *rest)


@_rule("Pack Unpack")
def _pack(op: Op) -> list[Tensor]:
    return op.again(*op.all_stacked(), axis={"i": _past_clients(op.attr("axis").i)})


@_rule("OneHot")
def _one_hot(op: Op) -> list[Tensor]:
    axis = _past_clients(op.attr("axis").i)
    return op.again(op.stacked(0), *map(op.shared, (1, 2, 3)), axis={"i": axis})


@_rule("ConcatV2")
def _concat(op: Op) -> list[Tensor]:
    last = len(op.inputs) - 1
    return op.again(*map(op.stacked, range(last)), op.axes(last))


@_rule("Split")
def _split(op: Op) -> list[Tensor]:
    return op.again(op.axes(0, of=1), op.stacked(1))


@_rule("SplitV")
def _split_by_sizes(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), op.shared(1), op.axes(2))


@_rule("Slice")
def _slice(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), with_first(0, op.shared(1)), with_first(-1, op.shared(2)))


def _whole_first_axis(op: Op) -> tuple[list[Tensor], dict[str, Any]]:
    bounds = [with_first(first, op.shared(i)) for i, first in ((1, 0), (2, 0), (3, 1))]
    ones = {"begin": 1, "end": 1, "ellipsis": 0, "new_axis": 0, "shrink_axis": 0}
    return bounds, {f"{k}_mask": {"i": op.attr(f"{k}_mask").i << 1 | b} for k, b in ones.items()}


@_rule("StridedSlice")
def _strided_slice(op: Op) -> list[Tensor]:
    bounds, masks = _whole_first_axis(op)
    return op.again(op.stacked(0), *bounds, **masks)


@_rule("StridedSliceGrad")
def _strided_slice_gradient(op: Op) -> list[Tensor]:
    bounds, masks = _whole_first_axis(op)
    return op.again(with_first(op.count, op.shared(0)), *bounds, op.stacked(4), **masks)


def _channel_axis(op: Op) -> int:
    return 1 if op.attr("data_format").s == b"NCHW" else op.rank(0) - 1


@_rule("BiasAdd")
def _add_bias(op: Op) -> list[Tensor]:
    axis, rank = _channel_axis(op), op.rank(0)
    if axis == rank - 1 and not op.inputs[1].is_stacked:
        return [tf.nn.bias_add(op.stacked(0), op.shared(1))]
    value, bias = op.inputs
    if value.shape[axis] is None or value.shape[axis] != bias.shape[0]:
        raise NeedsLoopError("the number of channels of its BiasAdd is not known")
    shape = [value.shape[axis] if index == axis else 1 for index in range(rank)]
    return [value.tensor + tf.reshape(bias.tensor, [op.count if bias.is_stacked else 1, *shape])]


@_rule("BiasAddGrad")
def _bias_gradient(op: Op) -> list[Tensor]:
    others = [axis + 1 for axis in range(op.rank(0)) if axis != _channel_axis(op)]
    return [tf.reduce_sum(op.stacked(0), others)]


@_rule("MatMul")
def _matrix_product(op: Op) -> list[Tensor]:
    a, b = op.inputs
    flags = op.attr("transpose_a").b, op.attr("transpose_b").b
    if b.is_stacked or flags[0]:
        return [tf.matmul(a.tensor, b.tensor, *flags)]
    return _as_one_batch(op, [a], b.tensor)


@_rule("BatchMatMulV2")
def _batched_product(op: Op) -> list[Tensor]:
    return op.again(*op.aligned())


@_rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Op) -> list[Tensor]:
    return _as_one_batch(op, op.inputs)


def _as_one_batch(op: Op, batches: Sequence[Value], *shared: Tensor) -> list[Tensor]:
    """The op on all clients' rows together, for one that treats each row by itself."""
    rows = batches[0].dynamic_shape()[0]
    joined = []
    for value in batches:
        # With the first input's rows, so that a client whose inputs disagree fails.
        shape = with_first(op.count * rows, value.dynamic_shape()[1:])
        joined.append(tf.reshape(value.stacked(op.count), shape))
        joined[-1].set_shape(of_many(value.shape[1:]))
    results = []
    for result in op.again(*joined, *shared):
        shape = tf.concat([[op.count, rows], tf.shape(result)[1:]], 0)
        results.append(tf.reshape(result, shape))
        results[-1].set_shape(of_many(batches[0].shape[:1] + result.shape[1:]))
    return results


@_rule("GatherV2")
def _gather(op: Op) -> list[Tensor]:
    table, indices, _ = op.inputs
    axis, batch_dims = tf.get_static_value(op.shared(2)), op.attr("batch_dims").i
    if axis is None or batch_dims < 0:
        raise NeedsLoopError("it uses GatherV2 along an axis that is not known")
    if not batch_dims and not indices.is_stacked:
        return op.again(table.tensor, indices.tensor, op.axes(2))
    if not batch_dims and not table.is_stacked and axis == 0:
        return op.again(table.tensor, indices.tensor, op.shared(2))
    return op.again(op.stacked(0), op.stacked(1), op.axes(2), batch_dims={"i": batch_dims + 1})


def _with_client(op: Op, index: int) -> Tensor:
    """Vectors of indices, each with its client's number in front. Every axis is checked apart."""
    indices = op.stacked(index)
    if op.rank(index) < 2:
        raise NeedsLoopError(f"it uses {op.node.op} with one vector of indices")
    clients = tf.range(tf.cast(op.count, indices.dtype))
    clients = tf.reshape(clients, [-1] + [1] * op.rank(index))
    return tf.concat([clients + tf.zeros_like(indices[..., :1]), indices], -1)


@_rule("TensorScatterAdd TensorScatterSub TensorScatterUpdate")
def _scatter_into(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), _with_client(op, 1), op.stacked(2))


@_rule("ScatterNd")
def _scatter(op: Op) -> list[Tensor]:
    return op.again(_with_client(op, 0), op.stacked(1), with_first(op.count, op.shared(2)))


@_rule("GatherNd")
def _gather_nd(op: Op) -> list[Tensor]:
    return op.again(op.stacked(0), _with_client(op, 1))


@_rule("UnsortedSegmentSum")
def _segment_sum(op: Op) -> list[Tensor]:
    ids, segments = tf.cast(op.stacked(1), tf.int64), tf.cast(op.shared(2), tf.int64)
    count = tf.cast(op.count, tf.int64)
    starts = tf.reshape(tf.range(count) * segments, [-1] + [1] * op.rank(1))
    # Negative ids are dropped, and ids that are too large fail.
    moved = tf.where(ids < 0, ids, tf.where(ids < segments, ids + starts, count * segments))
    sums = tf.math.unsorted_segment_sum(op.stacked(0), moved, count * segments)
    shape = tf.concat([[count, segments], tf.shape(sums, tf.int64)[1:]], 0)
    result = tf.reshape(sums, shape)
    result.set_shape(of_many(tf.TensorShape([tf.get_static_value(segments)]) + sums.shape[1:]))
    return [result]


@_rule("Bincount DenseBincount")
def _bincount(op: Op) -> list[Tensor]:
    is_dense = op.node.op == "DenseBincount"
    if is_dense and op.rank(0) > 1:
        raise NeedsLoopError("it uses DenseBincount on a matrix")
    has_weights = op.inputs[2].shape.num_elements() != 0
    shape = [op.count, op.inputs[0].size()]
    size = op.inputs[1].agreed()
    if tf.get_static_value(size) is None:
        tf.raw_ops.Assert(condition=size <= MAX_TENSOR_BYTES // 4, data=["too many bins"])
    counts = tf.raw_ops.DenseBincount(
        input=tf.reshape(op.stacked(0), shape),
        size=size,
        weights=tf.reshape(op.stacked(2), shape) if has_weights else op.inputs[2].tensor[:0],
        binary_output=is_dense and op.attr("binary_output").b,
    )
    counts.set_shape([None, tf.get_static_value(size)])
    return [counts]
