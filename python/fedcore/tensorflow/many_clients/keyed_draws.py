"""Stateless random ops for many clients, each of which gets the numbers of its own seed."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import _core
from fedcore.arrays.randomness import SCRAMBLING_KEY
from fedcore.runtime.values import layouts
from fedcore.tensorflow.graph import effects
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.internals.graphs import op_definition
from fedcore.tensorflow.internals.running import register_python_function
from fedcore.tensorflow.many_clients.stacked import NeedsLoopError, Op, of_many, with_first
from fedcore.tensorflow.typing import Tensor
from fedcore.types.arrays import Array

# Philox, and the choice of the device, which on a CPU is Philox.
_ALGORITHMS = (1, 3)
_FLOATS = {"StatelessRandomUniform": "uniform", "StatelessRandomNormal": "normal"}
_INTEGERS = ("StatelessRandomUniformInt", "StatelessRandomUniformFullInt")


def lifted(op: Op) -> Sequence[Tensor]:
    """The commonest draws are made in Rust, and any other by its own kernel for each client."""
    kind, is_keyed = op.node.op.removesuffix("V2"), op.node.op.endswith("V2")
    if not _philox.holds():
        return _one_by_one(op)
    if kind == "StatelessRandomGetKeyCounter":
        return tf.split(_scrambled(op.stacked(0)), [1, 2], axis=1)
    dtype = tf.as_dtype(op.attr("dtype").type) if "dtype" in op.node.attr else None
    is_float = kind in _FLOATS and dtype == tf.float32
    if not is_float and not (kind in _INTEGERS and dtype in (tf.int32, tf.int64)):
        return _one_by_one(op)
    if not is_keyed:
        streams = _scrambled(op.stacked(1))
    elif tf.get_static_value(op.shared(3)) in _ALGORITHMS and op.inputs[2].shape == [2]:
        streams = tf.concat([op.stacked(1), op.stacked(2)], axis=1)
    else:
        return _one_by_one(op)
    shape = op.shared(0)
    drawn = _drawn(_FLOATS.get(kind, "words"), streams, tf.reduce_prod(shape), dtype)
    if kind == "StatelessRandomUniformInt":
        drawn = _between(drawn, *(op.stacked(index)[:, None] for index in (-2, -1)))
    return [tf.reshape(drawn, with_first(op.count, shape))]


def _scrambled(seeds: Tensor) -> Tensor:
    """The key and the counter of each seed."""
    seeds = tf.ensure_shape(tf.bitcast(tf.cast(seeds, tf.int64), tf.uint64), [None, 2])
    zeros = tf.zeros_like(seeds[:, :1])
    fixed = tf.fill(tf.shape(zeros), tf.constant(SCRAMBLING_KEY, tf.uint64))
    mixed = _drawn("words", tf.concat([fixed, seeds], axis=1), 2, tf.uint64)
    return tf.ensure_shape(tf.concat([mixed[:, :1], zeros, mixed[:, 1:]], axis=1), [None, 3])


def _between(words: Tensor, low: Tensor, high: Tensor) -> Tensor:
    check = tf.raw_ops.Assert(condition=tf.reduce_all(low < high), data=["an empty range"])
    unsigned = tf.uint32 if words.dtype == tf.int32 else tf.uint64
    with tf.control_dependencies([check]):
        above = tf.math.floormod(tf.bitcast(words, unsigned), tf.bitcast(high - low, unsigned))
    return low + tf.bitcast(above, words.dtype)


def _drawn(distribution: str, streams: Tensor, count: Tensor | int, dtype: Any) -> Tensor:
    """So many numbers from each stream."""
    token = register_python_function(_kernel(distribution, dtype.as_numpy_dtype))
    given = {"input": [streams, tf.cast(count, tf.int64)], "token": token, "Tout": [dtype]}
    (drawn,) = tf.raw_ops.PyFuncStateless(**given, name=effects.OWN_KERNEL)
    drawn.set_shape([None, None])
    return drawn


@functools.cache
def _kernel(distribution: str, dtype: Any) -> Any:
    def draw(streams: Array, count: Array) -> Array:
        drawn = layouts.aligned(np.empty, (len(streams), int(count)), np.dtype(dtype))
        _core.draw_keyed(distribution, streams.ravel(), drawn.ravel().view(np.uint32))
        return drawn

    return draw


@assumption("the numbers of TensorFlow's stateless random ops")
def _philox() -> bool:
    seed = tf.constant([7, -9], tf.int64)
    streams = _scrambled(seed[None])
    own = [_drawn(name, streams, 5, tf.float32)[0] for name in ("uniform", "normal")]
    own.append(_between(_drawn("words", streams, 5, tf.int32), tf.constant(3), tf.constant(90))[0])
    draws = tf.random.stateless_uniform, tf.random.stateless_normal
    theirs = [*(draw([5], seed) for draw in draws), draws[0]([5], seed, 3, 90, tf.int32)]
    return np.allclose(np.array(own), theirs, rtol=1e-6, atol=1e-6)


def _one_by_one(op: Op) -> list[Tensor]:
    def of_client(index: Tensor | int) -> list[Tensor]:
        return op.again(
            *(tf.gather(x.tensor, index) if x.is_stacked else x.tensor for x in op.inputs)
        )

    pairs = zip(op_definition(op.node.op).input_arg, op.inputs, strict=False)
    if any(x.is_stacked for argument, x in pairs if argument.name in ("shape", "num_samples")):
        raise NeedsLoopError(f"it uses {op.node.op} with a size from the client")
    # This one is never run. It shows the dtypes and the shapes.
    examples = of_client(0)

    def step(index: Tensor, *lists: Tensor) -> list[Tensor]:
        pairs = zip(lists, of_client(index), strict=True)
        put = tf.raw_ops.TensorListSetItem
        return [index + 1, *(put(input_handle=items, index=index, item=x) for items, x in pairs)]

    settings = [{"element_shape": -1, "element_dtype": x.dtype} for x in examples]
    empty = (tf.raw_ops.TensorListReserve(num_elements=op.count, **given) for given in settings)
    _, *lists = tf.while_loop(lambda i, *_: i < op.count, step, [0, *empty], parallel_iterations=1)
    results = []
    for items, given, example in zip(lists, settings, examples, strict=True):
        results.append(tf.raw_ops.TensorListStack(input_handle=items, **given))
        results[-1].set_shape(of_many(example.shape))
    return results
