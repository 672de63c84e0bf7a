"""Gives the random ops of a traced function streams of their own, after `tf.random.set_seed`.

In a graph, TensorFlow numbers the ops that have no `seed=` from 0 in every function, so different
functions draw the same numbers. A shuffle takes that number for its seed in every call.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.graph import effects, graphs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import (
    NO_GLOBAL_SEED,
    global_seed,
    seeds_numbered,
    set_flag,
    watching_traced_ops,
)
from fedcore.tensorflow.typing import Definition, Node, Tensor

# The attribute that says whether an op was given a seed of its own.
_HAS_OWN_SEED = "_fedcore_has_own_seed"
_LARGEST_SEED = 2**31 - 1


def noting_own_seeds() -> contextlib.AbstractContextManager[None]:
    """Marks the random ops that this thread traces; a graph alone does not tell the two apart."""
    graph_seed = tf.compat.v1.get_default_graph().seed
    if graph_seed is None:
        return contextlib.nullcontext()
    numbered: dict[object, int] = {}

    def note(kind: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if kind not in effects.SEED_INPUTS and not effects.takes_seed_attrs(kind):
            return
        op = outputs[0].op
        count = seeds_numbered(op.graph)
        is_new, numbered[op.graph] = count > numbered.get(op.graph, 0), count
        if kind in effects.SEED_INPUTS:
            seed = _constant_seed(inputs[effects.SEED_INPUTS[kind]][1])
        else:
            seed = op.get_attr("seed2")
        # A function that sets the global seed itself asks for the numbers that follow from it.
        is_last = seed is not None and seed % _LARGEST_SEED == count - 1
        is_numbered = is_new and is_last and op.graph.seed == graph_seed
        set_flag(op, _HAS_OWN_SEED, not is_numbered)

    return watching_traced_ops(note)


def _constant_seed(seed: Any) -> Any:
    # tf.data replaces a pair of zeros, which would mean no seed.
    return tf.get_static_value(seed.op.inputs[2] if seed.op.type == "SelectV2" else seed)


def _follows_global_seed(node: Node) -> bool:
    if _HAS_OWN_SEED in node.attr:
        is_seeded = node.op in effects.SEED_INPUTS or effects.is_seeded(node)
        return is_seeded and not node.attr[_HAS_OWN_SEED].b
    return effects.is_seeded(node) and node.attr["seed"].i != NO_GLOBAL_SEED


def separated(graph: Graph, name: str) -> Graph:
    """`graph` with a new stream for each op that follows the global seed, wherever it is called.

    The streams follow from that seed, `name`, and what has been drawn since the seed was set.
    """
    drawing = graph.reaching(_follows_global_seed)
    if not drawing:
        return graph
    with tf.init_scope():
        origin = tf.compat.v1.random.get_seed(None) if global_seed() is not None else ()
    streams = (seeds_from(origin, name, number) for number in itertools.count())
    library = dict(graph.library)

    def copy(function: str) -> str:
        made = graphs.copy_of(graph.definitions[function], graphs.unique_name(function))
        for node in list(made.node_def):
            for attr in graphs.function_attrs(node):
                attr.name = copy(attr.name) if attr.name in drawing else attr.name
            if not _follows_global_seed(node):
                continue
            if node.op in effects.SEED_INPUTS:
                drawn = add_draw(made, f"{node.name}/own_seed", next(streams), [])
                node.input[effects.SEED_INPUTS[node.op].stop - 1] = drawn
            else:
                node.attr["seed"].i, node.attr["seed2"].i = next(streams)
        library[made.signature.name] = made
        return made.signature.name

    main = copy(graph.main.signature.name)
    return graphs.replace_library(graph, library, main)


def seeds_from(*origin: object) -> tuple[int, int]:
    """The two seeds of a stream, neither of them 0."""
    digest = hashlib.sha256(repr(origin).encode()).digest()
    return int.from_bytes(digest[:7], "little") | 1, int.from_bytes(digest[7:14], "little") | 1


def add_draw(function: Definition, name: str, seeds: Sequence[int], shape: Sequence[int]) -> str:
    """Adds an op that draws positive int64s from a seeded stream. Gives its output's name."""
    given = (("shape", shape), ("least", 1), ("most", 2**62))
    inputs = [add_constant(function, f"{name}/{part}", value) for part, value in given]
    draw = tf.compat.v1.NodeDef(name=name, op="RandomUniformInt", input=inputs)
    draw.attr["T"].type = draw.attr["Tout"].type = tf.int64.as_datatype_enum
    draw.attr["seed"].i, draw.attr["seed2"].i = seeds
    function.node_def.insert(len(inputs), draw)
    function.signature.is_stateful = True
    return f"{name}:output:0"


def add_constant(function: Definition, name: str, value: int | Sequence[int]) -> str:
    """Adds an int64 constant. Gives its output's name."""
    constant = tf.compat.v1.NodeDef(name=name, op="Const")
    constant.attr["dtype"].type = tf.int64.as_datatype_enum
    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
    function.node_def.insert(0, constant)
    return f"{name}:output:0"
