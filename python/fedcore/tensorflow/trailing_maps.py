"""Splits the `map` steps at the end of a dataset from the data that they read.

tf.data compiles a map's function again for every iterator. When all clients end in the same maps,
as after `ClientData.preprocess`, those can run as part of the computation and be compiled once.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow import effects, graphs, private, specs
from fedcore.tensorflow.dataset_cache import TRANSPARENT_STEPS
from fedcore.tensorflow.local import LocalFunction
from fedcore.types import SequenceType

_MAPS = ("MapDataset", "ParallelMapDataset")


@dataclasses.dataclass(frozen=True, eq=False)
class Maps:
    """`function` applies the maps to a sequence of type `source`. Equal maps are one object."""

    source: SequenceType
    function: LocalFunction


_known: weakref.WeakValueDictionary[Any, Maps] = weakref.WeakValueDictionary()


def split(dataset: Any) -> tuple[Any, Maps] | None:
    """The dataset that the last pure maps read, and those maps; None if there are none."""
    source, step = dataset, dataset
    functions: list[Any] = []
    texts = []
    while (name := private.dataset_class(step)) in (*_MAPS, *TRANSPARENT_STEPS):
        (inner,) = private.dataset_inputs(step)
        if name in _MAPS:
            (function,) = private.dataset_functions(step)
            text = _text_if_self_contained(function)
            if text is None or not _is_dense(step) or not _is_dense(inner):
                break
            source = inner
            functions.insert(0, function)
            texts.append(text)
        step = inner
    if not functions:
        return None
    try:
        kind = SequenceType(source.element_spec)
    except TypeError:
        # Only the map's results need a type; what it reads may have none, as with integer keys.
        return None
    key = (kind, *texts)
    maps = _known.get(key) or _known.setdefault(key, Maps(kind, _as_local(functions, kind)))
    return source, maps


def _is_dense(dataset: Any) -> bool:
    return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec))


def _text_if_self_contained(function: Any) -> bytes | None:
    """The function's definition without its name, if that alone decides its results."""
    definition = graphs.copy_of(function.function_def, "")
    if function.captured_inputs or any(any(graphs.function_attrs(n)) for n in definition.node_def):
        return None
    is_pure = effects.is_pure(graphs.Graph(definition, {}, (), ()))
    return definition.SerializeToString(deterministic=True) if is_pure else None


def _as_local(functions: Sequence[Any], source: SequenceType) -> LocalFunction:
    @tf.autograph.experimental.do_not_convert
    def apply_all(*element: Any) -> tuple[Any, ...]:
        for function in functions:
            element = private.call_with_captures(function, tf.nest.flatten(element), [])
        return tuple(tf.nest.flatten(element))

    def body(variant: Any) -> list[Any]:
        return [specs.to_variant(specs.to_dataset(variant, source).map(apply_all))]

    return LocalFunction("dataset.map", body, [source])
