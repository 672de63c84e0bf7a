"""Each op with a rule for many clients, against eager TensorFlow called client by client."""

import functools
import inspect
import itertools

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.tensorflow.many_clients import rules
from shorthand import assert_same, clients, mapped, server

local = tff.tensorflow.computation
ops = tf.raw_ops


def whole(x, dtype=tf.int32):
    return tf.cast(x * 1.4, dtype)  # 0, 1 or 2


def elementwise(name):
    op = getattr(ops, name)
    names = [p.name for p in inspect.signature(op).parameters.values() if p.default is p.empty]

    def apply(a, b):
        if name == "Cast":
            return op(x=a, DstT=tf.int64)
        if name.startswith("Logical"):
            a, b = a > 1, b > 1
        elif name.startswith(("Bitwise", "Invert")) or name.endswith("Shift"):
            a, b = whole(a), whole(b)
        elif name.endswith("Grad"):
            b = a - b
        return op(**dict(zip(names, (a, b), strict=False)))

    return apply


ELEMENTWISE = [
    *map(elementwise, (rules.UNARY + rules.BROADCASTING + rules.SAME_SHAPE).split()),
    lambda a, b: (tf.minimum(a, b), whole(a) == whole(b), whole(a) != whole(b)),
]


def each_element(a, b):
    """The ranks differ, which is where broadcasting can go wrong."""
    return [op(a, b) for op in ELEMENTWISE]


def attributes(a, b):
    cube = a[:, :, None] * b
    return [
        ops.Cast(x=tf.cast(a, tf.float64) / 3, DstT=tf.float32, Truncate=True) * 2**20 % 1,
        tf.cast(ops.Cast(x=a, DstT=tf.bfloat16, Truncate=True), tf.float32),
        tf.cast(ops.Cast(x=a, DstT=tf.half, Truncate=True), tf.float32),
        ops.LeakyRelu(features=a - b, alpha=3.0),
        *(
            (
                ops.BiasAdd(value=x, bias=b, data_format=f),
                ops.BiasAddGrad(out_backprop=x, data_format=f),
            )
            for x in (a, cube, cube[:, :, None], cube[:, :, None, None])
            for f in ("NHWC", "NCHW")[: len(x.shape) - 1]
        ),
        *(
            f(a, axis, *flags)
            for f in (tf.cumsum, tf.math.cumprod)
            for axis in (0, -1)
            for flags in itertools.product((False, True), repeat=2)
        ),
        *(tf.matmul(a, a * b, flag, not flag) for flag in (False, True)),
        *(tf.matmul(b[None], a, transpose_b=True), tf.matmul(a, b[:, None])),
        tf.matmul(a, b[None, :2], transpose_a=True, transpose_b=True),
        *(tf.matmul(cube, b[:, None]), tf.matmul(a, cube, adjoint_b=True)),
        tf.one_hot(whole(b), 3, 2.0, -1.0, 0),
        *(tf.one_hot(whole(a, tf.uint8), 2, axis=axis) for axis in (1, -1)),
        *(tf.argmax(whole(cube), axis, tf.int32) for axis in (0, 1, -1)),
    ]


def shapes(a, b):
    reductions = (tf.reduce_sum, tf.reduce_prod, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
    return [
        *(f(a, x, keep) for f in reductions for x in (None, -2, [], [1]) for keep in (False, True)),
        *(f(b[0]) for f in (*reductions, tf.nn.l2_loss, tf.size, tf.ones_like)),
        *(f(a) for f in (tf.argmin, tf.nn.softmax, tf.nn.log_softmax, tf.transpose, tf.nn.l2_loss)),
        *(f(a > 1, axis=0) for f in (tf.reduce_all, tf.reduce_any)),
        *(ops.Shape(input=a), ops.ShapeN(input=[a, b]), ops.Size(input=a), ops.Rank(input=a)),
        *(ops.ZerosLike(x=a), ops.OnesLike(x=b), ops.Snapshot(input=a), tf.identity_n([a, b])),
        *(tf.broadcast_to(b, [4, 2, 3]), tf.fill([2, 3], b[0]), tf.reverse(a, [-1])),
        *(tf.expand_dims(a, axis) for axis in (0, 2, -1, -3)),
        *(tf.pad(a, [[1, 0], [0, 2]]), tf.pad(b, [[1, 1]], constant_values=7.0)),
        *(tf.reshape(a, [-1, 2]), tf.reshape(b[:1], []), tf.slice(a, [1, 1], [1, -1])),
        *(tf.squeeze(a[:1, None], [0, -2]), tf.squeeze(a[:1, None]), tf.squeeze(b)),
        *(a[::-1, ..., -2:], a[..., None, 1], a[:0], tf.tile(b, [2]), tf.tile(b[0], np.int32([]))),
        *(
            tf.unstack(a, axis=1),
            tf.unstack(a, axis=-2),
            tf.stack([b, a[0]], -1),
            tf.add_n([a[0], b]),
        ),
        *(tf.concat([a, b[None]], -2), tf.split(a, 3, -1), tf.split(a, [1, -1], 1)),
        *(tf.ensure_shape(a, [2, None]), tf.stop_gradient(b), ops.PreventGradient(input=b)),
        *(tf.bitcast(a, tf.uint8), tf.debugging.check_numerics(a, ""), list(tf.math.top_k(a, 2))),
        *(ops.Select(condition=c > 1, x=a, y=-a) for c in (b[0], b[:2], a * b)),
        *(
            tf.where(c > 1, *pair)
            for c in (a[0, 0], b, a[:, :1])
            for pair in [(a, b), (b[0], -0.0)]
        ),
        *(tf.concat([a, x], 0) for x in (tf.zeros([1, 3]), tf.fill([1, 3], b[0]), tf.ones_like(a))),
        tf.where(a[:, None, :, None, None] > 1, b[:, None, None, None] * b, b[:2, None]),
        1 / tf.concat([a, tf.constant([[0.0, -0.0, 0.0]])], 0) > 0,
    ]


def indices(a, b):
    rows, columns = whole(b) % 2, whole(a, tf.int64)
    pairs = tf.stack([rows, whole(a[0])], 1)
    with tf.GradientTape() as tape:
        tape.watch(a)
        sliced = a[1:, ::2] * b[0]
    ops.Assert(condition=b[0] > 0, data=[b])
    return [
        tf.fingerprint(columns),
        *(tf.gather(a, rows), tf.gather(b, columns), tf.gather(a, whole(b), axis=-1)),
        *(tf.gather(a, columns, batch_dims=1), tf.gather(a, 1), tf.gather_nd(a, pairs)),
        *(tf.scatter_nd(pairs, b, [2, 3]), tf.tensor_scatter_nd_add(a, pairs, b)),
        tf.tensor_scatter_nd_sub(a, rows[:1, None], b[None]),
        tf.tensor_scatter_nd_update(b, whole(a[:1, :1]), a[1, :1]),
        tf.math.unsorted_segment_sum(tf.transpose(a), whole(b) - 1, 2),
        tf.math.unsorted_segment_sum(a, columns, 3),
        tf.math.bincount(whole(a), minlength=2, maxlength=2)[None] + tf.zeros([1, 2], tf.int32),
        tf.ensure_shape(ops.Bincount(arr=whole(b), size=3, weights=a[0]), [3]),
        ops.DenseBincount(input=columns[0], size=3, weights=tf.zeros([0]), binary_output=True),
        list(ops.SparseSoftmaxCrossEntropyWithLogits(features=a, labels=whole(b[:2]))),
        list(ops.SoftmaxCrossEntropyWithLogits(features=a, labels=tf.nn.softmax(a * b))),
        tape.gradient(sliced, a),
    ]


FUNCTIONS = [each_element, attributes, shapes, indices]
KINDS = (np.float32, [2, 3]), (np.float32, [3])


@functools.cache
def computation_of(function):
    return local(function, *KINDS)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [None, 0, 1])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_every_client_gets_what_it_would_get_alone(function, shared, monkeypatch):
    def program(*pair):
        placed = [tff.federated_broadcast(v) if i == shared else v for i, v in enumerate(pair)]
        return tff.federated_map(computation_of(function), placed)

    types = [(server if i == shared else clients)(kind) for i, kind in enumerate(KINDS)]
    comp = tff.federated_computation(program, *types)
    assert tff.explain(comp).splitlines()[2].endswith(": vectorised")
    monkeypatch.setattr(
        "fedcore.tensorflow.chunks.looping.BlockLoop.run", lambda *_: pytest.fail("looped")
    )
    rng = np.random.default_rng(0)
    # As many clients as an axis is long, so that a wrong broadcast would not just fail.
    for count in (1, 2, 3):
        a, b = (rng.uniform(0.1, 2, [count, *shape]).astype(np.float32) for _, shape in KINDS)
        a, b = (x[[0] * count] if i == shared else x for i, x in enumerate((a, b)))
        found = comp(a[0] if shared == 0 else a, b[0] if shared == 1 else b)
        for result, *pair in zip(found, a, b, strict=True):
            expected = function(*map(tf.constant, pair))
            assert_same(result, tf.nest.map_structure(lambda x: x.numpy(), expected))


def test_the_cases_above_cover_every_rule():
    traced = [computation_of(function)._node.traced().graph for function in FUNCTIONS]
    seen = {node.op for graph in traced for node in graph.nodes()}
    assert set(rules.RULES) - seen == rules.RANDOM


@pytest.mark.parametrize(
    "function",
    [
        lambda i: tf.gather(tf.stack([i, i]), i),
        lambda i: tf.gather_nd(tf.stack([i, i]), [[i]]),
        lambda i: tf.scatter_nd([[i]], [i], [2]),
        lambda i: tf.tensor_scatter_nd_add([i, i], [[i]], [1]),
        lambda i: tf.math.unsorted_segment_sum([1], [i], 2),
    ],
)
def test_a_bad_index_does_not_reach_the_next_client(function):
    comp = mapped(local(function, np.int32))
    assert ": vectorised" in tff.explain(comp)
    with pytest.raises(tf.errors.InvalidArgumentError, match="client 1, "):
        comp([1, 2, 0])


def test_an_axis_out_of_range_does_not_mean_the_clients():
    total = local(lambda axis, x: tf.ensure_shape(tf.cumsum(x, axis), [3]), np.int32, KINDS[1])
    comp = tff.federated_computation(
        lambda axis, x: tff.federated_map(total, (tff.federated_broadcast(axis), x)),
        server(np.int32),
        clients(KINDS[1]),
    )
    np.testing.assert_equal(comp(-1, [[1.0] * 3] * 2), [[1, 2, 3]] * 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="client 0, "):
        comp(-2, [[1.0] * 3] * 2)


def test_a_check_fails_though_no_result_reads_it():
    @tff.tensorflow.computation(np.int32)
    def checked(x):
        ops.Assert(condition=x < 5, data=["too large"])
        return x + 1

    comp = mapped(checked)
    assert "vectorised" in tff.explain(comp)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"client 1, .*too large"):
        comp([1, 9])
