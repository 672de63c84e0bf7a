"""Gives a map's seeded ops and generators a key for each element, in place of their own streams.

tf.data starts a seeded op's stream again for each iterator, so every client would get the same
numbers in every round. With keys they differ, and do not depend on the order in which clients run.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedcore.tensorflow.graph import effects, graphs, resources
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import global_seed, living_variables
from fedcore.tensorflow.semantics import dataset_draws, generators, streams
from fedcore.tensorflow.typing import Concrete, Tensor, Variable
from fedcore.types.arrays import Array

GENERATOR_OPS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "RngReadAndSkip"})

_calls = itertools.count()


class Generator(NamedTuple):
    """The variable behind one, and its position among a function's captures."""

    position: int
    variable: Variable


def generators_of(graph: Graph, concrete: Concrete) -> list[Generator]:
    """Those that a traced function draws from; none if it also writes to any other variable."""
    if not any(node.op in GENERATOR_OPS for node in graph.nodes()):
        return []
    variables = {id(variable.handle): variable for variable in living_variables(concrete)}
    found = []
    for position, uses in resources.uses(graph).items():
        if isinstance(position, int) and (ops := {use.op for use in uses} & GENERATOR_OPS):
            variable = variables.get(id(graph.captures[position]))
            if variable is None or not (ops == {"RngReadAndSkip"} or generators.is_keras(variable)):
                return []
            found.append(Generator(position, variable))
    return found


def keyed(graph: Graph, drawn_from: Sequence[Generator]) -> Graph | None:
    """`graph` with a last input that has a row for its seeded ops, and one for each generator.

    It is `graph` itself if that has neither, and None if one of its ops cannot take a key.
    """
    has_seeds = effects.has_seeded_randomness(graph)
    if not has_seeds and not drawn_from:
        return graph
    inner = dataset_draws.with_key(graph) if has_seeds else graph
    if inner is None:
        return None
    bare = dataclasses.replace(inner, captures=())

    def with_keys(*arguments: Tensor) -> list[Tensor]:
        *element, keys = arguments
        captures = list(graph.captures)
        for row, (position, variable) in enumerate(drawn_from, start=1):
            captures[position] = _new_state(variable, keys[row])
        return bare(*element, *captures, *([keys[0]] if has_seeds else []))

    keys = tf.TensorSpec([1 + len(drawn_from), 2], tf.int64)
    return graphs.trace(with_keys, [*graph.inputs, keys], "with_keys")


def _new_state(variable: Variable, key: Tensor) -> Tensor:
    words = tf.gather(key, np.arange(variable.shape[0]) % 2)
    # Keras counts on from its seed, and passes it to ops that take 32 bits.
    words = tf.bitwise.bitwise_and(words, tf.constant(2**30 - 1, tf.int64))
    handle = tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape)
    tf.raw_ops.AssignVariableOp(resource=handle, value=tf.cast(words, variable.dtype))
    return handle


def call_seed() -> object:
    """Differs for each call of a computation, and starts again with the global seed."""
    return tf.compat.v1.random.get_seed(None) if global_seed() is not None else next(_calls)


def draw_words(functions: Iterable[Any]) -> dict[Any, Array]:
    """One call's words for each function that takes keys. Their generators move on.

    Ops or generators that have equal seeds, as for images and their masks, stay alike.
    """
    taking = [function for function in dict.fromkeys(functions) if function.key_rows]
    of_ops = streams.seeds_from(call_seed()) if taking else None
    return {
        function: np.array([of_ops, *(_advanced(x.variable) for x in function.generators)])
        for function in taking
    }


def _advanced(variable: Variable) -> tuple[int, int]:
    state = variable.numpy()
    variable.assign_add(np.arange(len(state), dtype=state.dtype).clip(max=1))
    return streams.seeds_from(*state.tolist())
