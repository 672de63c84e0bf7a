"""A model's methods as flat graphs in a SavedModel, and as functions of nests again."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from fedcore import checks
from fedcore.keras.functions import unconverted
from fedcore.keras.typing import Nest, PlainVariable, Specs, TypeSpec
from fedcore.program import saved_models, values
from fedcore.program.saved_models import Outline
from fedcore.tensorflow.internals.graphs import call_with_captures
from fedcore.tensorflow.typing import Concrete, Tensor, Variable
from fedcore.types import to_type, type_to_tf_tensor_specs
from fedcore.types.nests import Where

_T = TypeVar("_T")


class Writer:
    """Collects the functions and variables of a model."""

    def __init__(self, model: object) -> None:
        self._model = model
        self._functions: dict[str, Concrete] = {}
        self._outlines: dict[str, dict[str, Outline]] = {}
        self._variables: list[Variable] = []
        self._groups: dict[str, dict[str, object]] = {}

    def add_function(self, name: str, function: Callable[..., Nest], /, **specs: Specs) -> Specs:
        """Traces `function` on the values of `specs`, and returns the specs of its result."""
        leaves: list[tuple[Any, Where]] = []
        taken = {key: saved_models.take_apart(x, leaves, Where(key)) for key, x in specs.items()}

        @unconverted
        def pack(args: Sequence[Tensor]) -> list[Nest]:
            flat = iter(args)
            return [_fill(like, flat) for like in specs.values()]

        @unconverted
        def unpack(result: Nest) -> list[Tensor]:
            found: list[tuple[Any, Where]] = []
            given = saved_models.take_apart(result, found, Where(f"{name}, result"))
            self._outlines[name] = {"parameters": taken, "result": given}
            results.append(result)
            return [_tensor(*leaf) for leaf in found]

        @tf.function
        def flat(*args: Tensor) -> list[Tensor]:
            return unpack(function(*pack(args)))

        results: list[Nest] = []
        concrete = flat.get_concrete_function(*(_spec_without_name(spec) for spec, _ in leaves))
        self._functions[name] = concrete
        return _fill(results[-1], map(tf.type_spec_from_value, concrete.structured_outputs))

    def add_if_possible(self, name: str, function: Callable[..., Nest], /, **specs: Specs) -> None:
        """For a use that the model need not support. Without it, the loaded model refuses it."""
        with contextlib.suppress(TypeError, ValueError, NotImplementedError, AssertionError):
            self.add_function(name, function, **specs)

    def add_variables(self, name: str, nest: Nest) -> None:
        leaves: list[tuple[Any, Where]] = []
        outline = saved_models.take_apart(nest, leaves, Where(name))
        # Keras's variables wrap TensorFlow's.
        own = [leaf if isinstance(leaf, tf.Variable) else leaf.value for leaf, _ in leaves]
        self._groups[name] = {"outline": outline, "numbers": list(map(self._number, own))}

    def _number(self, variable: Variable) -> int:
        for number, known in enumerate(self._variables):
            if known is variable:
                return number
        self._variables.append(variable)
        return len(self._variables) - 1

    def write(self, folder: Path, kind: str, serving: str | None, **content: object) -> None:
        for function in self._functions.values():
            for variable in function.variables:
                self._number(variable)
        module = tf.Module()
        module.model_variables = self._variables
        module.model_functions = self._functions
        module.model_tables = self._tables()
        content |= {"functions": self._outlines, "variables": self._groups}
        signatures = {} if serving is None else {"serving_default": self._functions[serving]}
        saved_models.write(folder, module, kind, content, signatures)

    def _tables(self) -> list[object]:
        """TensorFlow saves a lookup table only if it is handed the table's Python object."""
        network = getattr(self._model, "network", None)
        found = []
        for root in [*vars(self._model).values(), getattr(network, "model", None)]:
            with contextlib.suppress(AttributeError, TypeError, ValueError):  # Not trackable.
                found += tf.train.TrackableView(root).descendants()
        return [x for x in found if isinstance(x, tf.saved_model.experimental.TrackableResource)]


class Reader:
    """What a `Writer` wrote."""

    def __init__(self, folder: Path, kind: str) -> None:
        with tf.init_scope():
            self._module, manifest = saved_models.read(folder, kind)
            if manifest is None:
                found = "a SavedModel that another program wrote"
                raise checks.invalid(folder, f"a {kind}", found, "TFF's own cannot be read.")
            self._variables = list(self._module.model_variables)
            self._values = [variable.numpy() for variable in self._variables]
        self.manifest: Mapping[str, Any] = manifest
        self._stand_ins: dict[int, PlainVariable] = {}

    def make_own_variables(self) -> None:
        """In a computation these are each client's own, unlike those that TensorFlow loaded."""
        loaded, self._variables = self._variables, []
        for old, value in zip(loaded, self._values, strict=True):
            name = old.name.rpartition(":")[0]
            new = tf.Variable(value, old.trainable, name=name, dtype=old.dtype, shape=old.shape)
            self._stand_ins[id(old.handle)] = new
            self._variables.append(new)

    def variables(self, name: str) -> Nest:
        return self._group(name, self._variables)

    def values(self, name: str) -> Nest:
        return self._group(name, self._values)

    def _group(self, name: str, items: Sequence[object]) -> Nest:
        group = self.manifest["variables"][name]
        return saved_models.put_together(group["outline"], (items[n] for n in group["numbers"]))

    def first_parameter_spec(self, name: str) -> Specs:
        outline = next(iter(self.manifest["functions"][name]["parameters"].values()))
        return saved_models.put_together(outline, map(_spec_without_name, self._specs(name)))

    def _specs(self, name: str) -> list[TypeSpec]:
        return tf.nest.flatten(self._module.model_functions[name].structured_input_signature)

    @unconverted
    def call(self, name: str, *arguments: Nest) -> Nest:
        if name not in self._module.model_functions:
            raise NotImplementedError(f"The model that was saved did not support {name}.")
        outlines, function = self.manifest["functions"][name], self._module.model_functions[name]
        leaves = [
            leaf
            for (key, outline), given in zip(outlines["parameters"].items(), arguments, strict=True)
            for leaf in saved_models.leaves_like(outline, given, Where(key))
        ]
        tensors = [
            _tensor_for_spec(*x, spec) for x, spec in zip(leaves, self._specs(name), strict=True)
        ]
        captures = []
        for capture in function.captured_inputs:
            if (variable := self._stand_ins.get(id(capture))) is not None:
                variable.value()  # A gradient tape watches the variables that it has seen read.
            captures.append(capture if variable is None else variable.handle)
        flat = tf.nest.flatten(tensors, expand_composites=True)
        results = call_with_captures(function, flat, captures)
        return saved_models.put_together(outlines["result"], iter(results or ()))


def as_specs(spec: Specs) -> Specs:
    """A nest of TensorFlow's specs, from that or from a type."""
    is_specs = all(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(spec))
    return spec if is_specs else type_to_tf_tensor_specs(to_type(spec))


def _fill(like: Nest, leaves: Iterator[object]) -> Nest:
    """`like`, in its own containers, with other leaves in the order of `take_apart`."""
    items = None if like is None or tf.is_tensor(like) else values.children(like, ())
    if items is None:
        return None if like is None else next(leaves)
    return values.rebuild(like, [(key, _fill(child, leaves)) for key, child in items])


def _spec_without_name(spec: _T) -> _T:
    return tf.TensorSpec(spec.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _tensor(leaf: object, where: Where, dtype: object = None) -> Tensor:
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        return leaf
    try:
        return tf.convert_to_tensor(leaf, dtype_hint=dtype)
    except (TypeError, ValueError):
        raise where.mismatch("a tensor", checks.brief(leaf)) from None


def _tensor_for_spec(leaf: object, where: Where, spec: TypeSpec) -> Tensor:
    tensor = _tensor(leaf, where, spec.dtype)
    if not spec.is_compatible_with(tensor):
        raise where.mismatch(_spec_without_name(spec), tf.type_spec_from_value(tensor))
    return tensor
