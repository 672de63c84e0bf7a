"""Keeps seeded random ops in a dataset's functions from repeating for every client.

tf.data starts their streams again for each iterator. So whoever makes the dataset draws a key, the
function closes over it, and each op becomes a stateless one, seeded by the key and its own stream.
"""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.graph import calls, effects, graphs, inlining
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import op_definition
from fedcore.tensorflow.semantics import streams
from fedcore.tensorflow.typing import Definition, Node, Tensor

_KEY = "fedcore_key"
_KEY_SPEC = tf.TensorSpec([2], tf.int64)


def _with_parameters(shape: Tensor, parameters: Tensor) -> Tensor:
    return tf.concat([shape, tf.shape(parameters, shape.dtype)], 0)


_ops = tf.raw_ops
# Each takes the seed, a function that gives the op's dtype attributes, and the op's inputs.
_STATELESS: dict[str, Callable[..., Tensor]] = {
    "RandomUniform": lambda seed, attr, shape: _ops.StatelessRandomUniform(
        shape=shape, seed=seed, dtype=attr("dtype")
    ),
    "RandomStandardNormal": lambda seed, attr, shape: _ops.StatelessRandomNormal(
        shape=shape, seed=seed, dtype=attr("dtype")
    ),
    "TruncatedNormal": lambda seed, attr, shape: _ops.StatelessTruncatedNormal(
        shape=shape, seed=seed, dtype=attr("dtype")
    ),
    "RandomUniformInt": lambda seed, attr, shape, low, high: _ops.StatelessRandomUniformInt(
        shape=shape, seed=seed, minval=low, maxval=high
    ),
    "Multinomial": lambda seed, attr, logits, count: _ops.StatelessMultinomial(
        logits=logits, num_samples=count, seed=seed, output_dtype=attr("output_dtype")
    ),
    "RandomGamma": lambda seed, attr, shape, alpha: _ops.StatelessRandomGammaV2(
        shape=_with_parameters(shape, alpha), seed=seed, alpha=alpha
    ),
    "RandomPoissonV2": lambda seed, attr, shape, rate: _ops.StatelessRandomPoisson(
        shape=_with_parameters(shape, rate), seed=seed, lam=rate, dtype=attr("dtype")
    ),
    "RandomShuffle": lambda seed, attr, value: tf.random.experimental.stateless_shuffle(
        value, seed, "philox"
    ),
}


def keyed(graph: Graph) -> Graph:
    """`graph`, with new random numbers in each dataset that it makes."""
    drawing = graph.reaching(effects.is_seeded)
    if not any(_is_drawing_dataset(node, drawing) for node in graph.nodes()):
        return graph
    rewrite = _Rewrite(graph, drawing)
    main = rewrite.function(graph.main.signature.name, has_key=False)
    return graphs.replace_library(graph, rewrite.library, main)


def with_key(graph: Graph) -> Graph | None:
    """`graph` with a last argument, after its captures, that all its seeded numbers follow from.

    None if an op cannot take a key, or would draw from the same one in each step of a loop.
    """
    drawing = graph.reaching(effects.is_seeded)
    for node in graph.nodes():
        is_repeated = node.op in inlining.LOOPS and any(
            f.name in drawing for f in calls.callees(node)
        )
        if is_repeated or (effects.is_seeded(node) and node.op not in _STATELESS):
            return None
    rewrite = _Rewrite(graph, drawing, is_drawn_once=True)
    main = rewrite.function(graph.main.signature.name, has_key=True)
    return graphs.replace_library(graph, rewrite.library, main)


def _is_drawing_dataset(node: Node, drawing: Collection[str]) -> bool:
    return not calls.is_control_flow(node) and any(f.name in drawing for f in calls.callees(node))


class _Rewrite:
    def __init__(self, graph: Graph, drawing: Collection[str], is_drawn_once: bool = False) -> None:
        self._is_drawn_once = is_drawn_once
        self._graph = graph
        self._drawing = drawing
        self.library = dict(graph.library)

    def function(self, name: str, has_key: bool, returns_key: bool = False) -> str:
        """The name of a rewritten copy, whose last argument is the key if it `has_key`."""
        made = graphs.copy_of(self._graph.definitions[name], graphs.unique_name(name))
        if has_key:
            made.signature.input_arg.add(name=_KEY, type=tf.int64.as_datatype_enum)
        if returns_key:
            made.signature.output_arg.add(name=f"{_KEY}_out", type=tf.int64.as_datatype_enum)
            made.ret[f"{_KEY}_out"] = _KEY
        for node in list(made.node_def):
            if calls.is_control_flow(node):
                self._pass_on(node, has_key)
            elif _is_drawing_dataset(node, self._drawing):
                self._give_key(made, node)
        for node in list(filter(effects.is_seeded, made.node_def)) if has_key else ():
            self._make_stateless(made, node)
        self.library[made.signature.name] = made
        return made.signature.name

    def _pass_on(self, node: Node, has_key: bool) -> None:
        callees = calls.callees(node)
        if not any(callee.name in self._drawing for callee in callees):
            return
        body = node.attr["body"].func.name if node.op in inlining.LOOPS else None
        for attr in graphs.function_attrs(node):
            attr.name = self.function(attr.name, has_key, has_key and attr.name == body)
        if has_key:
            calls.add_input(node, callees[0], _KEY, tf.int64)

    def _give_key(self, function: Definition, node: Node) -> None:
        # From the last, since a new input moves those after it.
        for index, callee in reversed(list(enumerate(calls.callees(node)))):
            if callee.name not in self._drawing:
                continue
            # Datasets whose ops have the same seeds, as for images and their masks, stay alike.
            inner = graphs.from_definition(self.library[callee.name], self.library)
            first = next(filter(effects.is_seeded, inner.nodes()))
            seeds = streams.seeds_from(first.attr["seed"].i, first.attr["seed2"].i)
            key = streams.add_draw(function, f"{node.name}/key{index}", seeds, [2])
            calls.add_input(node, callee, key, tf.int64)
            attr = next(attr for attr in graphs.function_attrs(node) if attr.name == callee.name)
            attr.name = self.function(callee.name, has_key=True)

    def _make_stateless(self, function: Definition, node: Node) -> None:
        seeds = node.attr["seed"].i, node.attr["seed2"].i
        if node.op not in _STATELESS:
            warnings.warn(
                f"{node.op} ignores its seed inside a dataset's function, where the seed would "
                "give every client the same numbers. Use a stateless op for a run that repeats.",
                stacklevel=2,
            )
            node.attr["seed"].i = node.attr["seed2"].i = 0
            return

        def dtype(attr: str) -> Any:
            return tf.as_dtype(node.attr[attr].type)

        def draw(key: Tensor, own: Tensor, *inputs: Tensor) -> list[Tensor]:
            return [_STATELESS[node.op](tf.bitwise.bitwise_xor(key, own), dtype, *inputs)]

        given = [
            tf.TensorSpec(None, dtype(item.type_attr) if item.type_attr else item.type)
            for item in op_definition(node.op).input_arg
        ]
        stateless = graphs.trace(draw, [_KEY_SPEC, _KEY_SPEC, *given], "stateless_draw")
        self.library.update(stateless.definitions)
        if self._is_drawn_once:
            own = streams.add_constant(function, f"{node.name}/own_key", streams.seeds_from(*seeds))
        else:
            own = streams.add_draw(function, f"{node.name}/own_key", seeds, [2])
        node.op = "PartitionedCall"
        node.input[:] = [_KEY, own, *node.input]
        node.ClearField("attr")
        node.attr["f"].func.name = stateless.main.signature.name
        node.attr["Tin"].list.type[:] = [item.type for item in stateless.main.signature.input_arg]
        node.attr["Tout"].list.type[:] = [item.type for item in stateless.main.signature.output_arg]
