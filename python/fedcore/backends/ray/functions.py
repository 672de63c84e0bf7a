"""Local functions between processes: their graphs, and what those refer to."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcore.backends.ray.tensors import StaticTable, dataset_recipe, tensor_recipe
from fedcore.backends.ray.travel import Recipe
from fedcore.tensorflow.graph import effects
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import FunctionDef
from fedcore.tensorflow.internals.running import python_function, register_python_function
from fedcore.tensorflow.local import LocalFunction
from fedcore.types import Type

salts = random.Random()
"""Chooses the random streams of each function that arrives. A worker seeds it when it starts."""


def recipe_of(item: Any) -> tuple[Recipe, list[bytes], bool] | None:
    """For what is TensorFlow's: also its `python_tokens`, and whether it has seeded streams."""
    if isinstance(item, tf.Tensor) and item.dtype == tf.variant:
        recipe, is_seeded = dataset_recipe(item)
        return recipe, [], is_seeded
    if isinstance(item, tf.Tensor):
        return tensor_recipe(item), [], False
    if isinstance(item, LocalFunction):
        is_seeded = effects.has_seeded_randomness(item.graph)
        return _function_recipe(item), python_tokens(item.graph), is_seeded
    return None


def _function_recipe(function: LocalFunction) -> Recipe:
    graph = function.graph
    captures = [
        StaticTable(tensor, _table_dtypes(graph)) if tensor.dtype == tf.resource else tensor
        for tensor in graph.captures
    ]
    # `main` comes first.
    definitions = [definition.SerializeToString() for definition in graph.definitions.values()]
    callables = python_functions(python_tokens(graph))
    parts = (definitions, graph.inputs, graph.outputs, captures, callables)
    return _rebuild, (function.name, function.parameters, *parts)


def python_tokens(graph: Graph) -> list[bytes]:
    """TensorFlow's names for the callables behind `tf.numpy_function` and `tf.py_function`."""
    return [node.attr["token"].s for node in graph.nodes() if "PyFunc" in node.op]


def python_functions(tokens: Sequence[bytes]) -> dict[bytes, Any]:
    return {token: python_function(token.decode()) for token in tokens}


def _table_dtypes(graph: Graph) -> Iterator[tuple[Any, Any]]:
    for node in graph.nodes():
        if node.op in ("LookupTableFindV2", "LookupTableImportV2"):
            yield tf.as_dtype(node.attr["Tin"].type), tf.as_dtype(node.attr["Tout"].type)


def _rebuild(
    name: str,
    parameters: Sequence[Type],
    definitions: Sequence[bytes],
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    captures: Sequence[Any],
    callables: Mapping[bytes, Any],
) -> LocalFunction:
    tokens = {old: register_python_function(item) for old, item in callables.items()}

    def use_new_tokens(definition: Any) -> None:
        for node in definition.node_def:
            if "PyFunc" in node.op:
                node.attr["token"].s = tokens[node.attr["token"].s].encode()

    parsed = list(map(FunctionDef.FromString, definitions))
    library = {definition.signature.name: definition for definition in parsed}
    # Rewriting also renames the functions, whose names were unique only in the driver.
    graph = Graph(parsed[0], library, inputs, outputs, tuple(captures)).rewritten(use_new_tokens)
    graph = dataclasses.replace(graph, owners=tuple(callables.values()))
    graph = effects.with_own_random_streams(graph, salts.getrandbits(62))
    return LocalFunction.from_graph(name, graph, parameters)
