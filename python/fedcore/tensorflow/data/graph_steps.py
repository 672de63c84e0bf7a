"""Reads the steps that a traced function applies to a dataset."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore.runtime.sequences import batches, steps
from fedcore.runtime.sequences.chains import Link
from fedcore.tensorflow.data import parsing
from fedcore.tensorflow.data.element_functions import ElementFunction
from fedcore.tensorflow.data.forms import ElementForm
from fedcore.tensorflow.graph import graphs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.datasets import seeded_order
from fedcore.tensorflow.typing import Node


def link_of(node: Node, values: Sequence[Any], graph: Graph) -> Link | None:
    """For a dataset op whose other inputs have these values."""
    try:
        step, numbers = _READERS[node.op](node, values, graph)
    except LookupError:
        return None
    types, shapes = node.attr.get("output_types"), node.attr["output_shapes"].list.shape
    dtypes = (types or node.attr["Toutput_types"]).list.type
    form = ElementForm.of(tuple(map(tf.TensorSpec, map(tf.TensorShape, shapes), dtypes)))
    return Link(step, form, tuple(map(int, numbers))) if form.is_dense else None


def _function(node: Node, closed_over: Sequence[Any], graph: Graph) -> ElementFunction:
    (attr,) = graphs.function_attrs(node)
    whole = graphs.from_definition(graph.library[attr.name], graph.library)
    inputs = whole.inputs[: len(whole.inputs) - len(closed_over)]
    with tf.init_scope():
        captures = tuple(map(tf.constant, closed_over))
    function = ElementFunction(dataclasses.replace(whole, inputs=inputs, captures=captures))
    if not function.is_movable or function.key_rows:
        raise LookupError
    return function


def _shuffle(node: Node, values: Sequence[Any], _: Graph) -> parsing.Read:
    _require(values[0] > 0 or values[0] == tf.data.UNKNOWN_CARDINALITY)
    _require(not any(values[1:3]) or seeded_order.holds())
    flag = node.attr.get("reshuffle_each_iteration")
    return parsing.shuffle(values[:3], flag is None or flag.b)


def _batch(node: Node, values: Sequence[Any], _: Graph) -> parsing.Read:
    _require(values[0] > 0)
    paddings = None
    if node.op == "PaddedBatchDatasetV2":
        count = node.attr["N"].i
        paddings = tuple(map(batches.Padding.of, values[1 : 1 + count], values[1 + count : -1]))
    return batches.Batch(bool(values[-1]), paddings), values[:1]


def _shard(node: Node, values: Sequence[Any], _: Graph) -> parsing.Read:
    _require(0 <= values[1] < values[0])
    return steps.Shard(), values


def _cache(node: Node, values: Sequence[Any], _: Graph) -> parsing.Read:
    _require(not values[0].item())
    return steps.Cache(), ()


def _require(is_valid: object) -> None:
    """A step that tf.data would refuse is left to it."""
    if not is_valid:
        raise LookupError


_READERS: dict[str, Callable[[Node, Sequence[Any], Graph], parsing.Read]] = {
    "RepeatDataset": lambda _, values, __: parsing.repeat(int(values[0])),
    "TakeDataset": lambda _, values, __: (steps.Take(), values),
    "SkipDataset": lambda _, values, __: (steps.Skip(), values),
    "PrefetchDataset": lambda _, values, __: (steps.Prefetch(), values),
    "ShardDataset": _shard,
    "CacheDatasetV2": _cache,
    "ShuffleDatasetV3": _shuffle,
    **dict.fromkeys(("BatchDatasetV2", "ParallelBatchDataset", "PaddedBatchDatasetV2"), _batch),
    "MapDataset": lambda *given: (steps.Map(_function(*given)), ()),
    "ParallelMapDatasetV2": lambda node, x, graph: (steps.Map(_function(node, x[:-1], graph)), ()),
    "FilterDataset": lambda *given: (steps.Filter(_function(*given)), ()),
}
