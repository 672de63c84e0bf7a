"""Checks that batches fit a Keras model, and arranges them as the model expects."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcore import checks
from fedcore.keras import versions
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.models.variable import BATCH_FORMS, is_absent
from fedcore.keras.models.weights import type_of
from fedcore.keras.typing import Model, Nest, Specs
from fedcore.tensorflow import absent_parts
from fedcore.tensorflow.typing import Spec, Tensor
from fedcore.types import Type, to_type, type_to_tf_tensor_specs
from fedcore.types.nests import Where

_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


def batch_spec(input_spec: Specs) -> Specs:
    """`input_spec` as TensorFlow specs of inputs, labels and maybe sample weights."""
    spec = type_to_tf_tensor_specs(input_spec) if isinstance(input_spec, Type) else input_spec
    spec = absent_parts.emptied(spec)
    for leaf in tf.nest.flatten(spec):
        if not isinstance(leaf, _SPECS):
            advice = "Pass the element_spec of a client's dataset."
            raise Where("input_spec").mismatch("tf.TensorSpecs", repr(leaf), advice)
    is_listed = isinstance(spec, Sequence) and len(spec) in (2, 3)
    is_named = isinstance(spec, Mapping) and set(spec) - {"sample_weight"} == {"x", "y"}
    if not is_listed and not is_named:
        raise checks.invalid("input_spec", BATCH_FORMS, to_type(spec))
    return spec


def with_absent_inputs(inputs: Nest, optional: Sequence[str]) -> Nest:
    """`inputs` with None for each empty struct, and for each `optional` key that it lacks."""

    def restore(part: object) -> object:
        return keras.tree.MAP_TO_NONE if is_absent(part) else None

    if any(map(is_absent, _parts(inputs))):
        inputs = keras.tree.traverse(restore, inputs)
    if optional and isinstance(inputs, Mapping):
        return {**dict.fromkeys(optional), **inputs}
    return inputs


def _parts(nest: Nest) -> Iterator[Nest]:
    yield nest
    if isinstance(nest, Mapping | list | tuple):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _parts(item)


def optional_inputs(model: Model, declared: Nest) -> list[str]:
    """The keys of the `declared` inputs that a mapping may leave out."""
    if declared is None:
        return []
    optional = {id(x.output) for x in model.layers if getattr(x, "optional", False) is True}
    if isinstance(declared, Mapping):
        return [key for key, item in declared.items() if id(item) in optional]
    return [item.name for item in tf.nest.flatten(declared) if id(item) in optional]


def declared_inputs(model: Model) -> Nest:
    """The nest of `keras.Input`s of a model; None for a subclassed one."""
    inputs = getattr(model, "inputs", None)
    if inputs and isinstance(model, versions.classes("Sequential")):
        return inputs[0] if len(inputs) == 1 else None
    return model.input if inputs else None


def arrange(given: Nest, declared: Nest, where: Where) -> Nest:
    """`given` in the containers of `declared`. Keras itself may pair mappings by position."""
    if declared is None or given is None:
        return given
    if not tf.nest.is_nested(declared):
        leaves = tf.nest.flatten(given)
        if len(leaves) != 1:
            raise _misfit(where, "one tensor", describe(given))
        return _fit_to_input(leaves[0], declared, where)
    if isinstance(declared, Mapping):
        items = in_order(given, list(declared), where)
        pairs = zip(declared.items(), items, strict=True)
        container: Any = type(declared)
        return container({k: arrange(x, d, where.field(k)) for (k, d), x in pairs})
    names = [getattr(item, "name", None) for item in declared]
    items = in_order(given, names, where)
    keys: Any = names if isinstance(given, Mapping) else range(len(names))
    arranged = [
        arrange(x, d, where.field(k)) for x, d, k in zip(items, declared, keys, strict=True)
    ]
    return tuple(arranged) if isinstance(declared, tuple) else arranged


def in_order(given: Nest, names: Sequence[Hashable], where: Where) -> list[Nest]:
    """One part of `given` for each name: by name from a mapping, and otherwise by position."""
    if hasattr(given, "_asdict") and set(given._fields) == set(names):
        given = given._asdict()
    if isinstance(given, Mapping):
        if all(name in given for name in names):
            return [given[name] for name in names]
    else:
        items = list(given) if tf.nest.is_nested(given) else [given]
        if len(items) == len(names):
            return items
    raise _misfit(where, f"one value for each of {list(names)}", describe(given))


def _fit_to_input(tensor: Tensor, declared: Spec, where: Where) -> Tensor:
    if (tensor.dtype == tf.string) != (declared.dtype == "string"):
        raise _misfit(where, f"the dtype {declared.dtype}", tensor.dtype.name)
    if tensor.shape.rank is None:
        return _with_shape(tensor, list(declared.shape))
    expected, found = tuple(declared.shape), tuple(tensor.shape)
    # Keras adds or drops a last dimension of 1.
    padded = [
        shape + (1,) * (len(shape) < len(other))
        for shape, other in ((expected, found), (found, expected))
    ]
    if not found or not tf.TensorShape(padded[0]).is_compatible_with(padded[1]):
        is_one_example = tensor.shape.is_compatible_with(expected[1:])
        advice = " Batch the dataset first." if is_one_example else ""
        raise _misfit(where, f"the shape {expected}", str(found), advice)
    return tensor


def _with_shape(tensor: Tensor, shape: list[int | None]) -> Tensor:
    """Keras needs to know a rank. As it does, this adds a missing last dimension of 1."""
    if len(shape) > 1 and shape[-1] == 1:
        sizes = tf.concat([tf.shape(tensor), [1]], 0)
        tensor = tf.reshape(tensor, sizes[: len(shape)])
    return tf.ensure_shape(tensor, shape)


def describe(tensors: Nest) -> str:
    return str(type_of(absent_parts.emptied(tensors)))


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Puts `problem` before the message of an error from Keras or TensorFlow."""
    try:
        with pointing_to_keras_2():
            yield
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        raise ValueError(f"{problem}: {error}") from error


def _misfit(where: Where, expected: str, found: str, advice: str = "") -> ValueError:
    return ValueError(f"{where}: the model expects {expected}, found {found}.{advice}")
