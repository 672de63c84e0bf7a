"""A model's weights, apart from the model."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedcore import checks, structure
from fedcore.learning.functions import unconverted
from fedcore.learning.models.keras.layers import normalizations
from fedcore.learning.models.variable import VariableModel
from fedcore.learning.optimizers.traits import Traits
from fedcore.tensorflow import keras_support, keras_versions
from fedcore.types import nests, to_type
from fedcore.types.nests import Where

# By a model's library, the module with `weights_of(model)` and `assign_weights(weights, model)`.
_BRIDGES = {"torch": "fedcore.torch.model", "flax": "fedcore.jax.model"}


def _bridge_of(model: object) -> Any:
    libraries = (base.__module__.partition(".")[0] for base in type(model).__mro__)
    return next((importlib.import_module(_BRIDGES[x]) for x in libraries if x in _BRIDGES), None)


class ModelWeights(NamedTuple):
    """The weights that training changes, and the rest."""

    trainable: Any
    non_trainable: Any

    @classmethod
    def from_model(cls, model: Any) -> ModelWeights:
        """The variables of a `VariableModel` or a Keras model, without Keras's random seeds."""
        if not keras_versions.is_model(model) and (bridge := _bridge_of(model)):
            return cls(*bridge.weights_of(model))
        if keras_versions.is_model(model):
            keras_support.require_backend()
            both = (model.trainable_weights, model.non_trainable_weights)
            return cls(*(list(map(keras_versions.value_of, weights)) for weights in both))
        if not isinstance(model, VariableModel):
            raise Where("model").mismatch("a VariableModel or a keras.Model", repr(model))
        return cls(model.trainable_variables, model.non_trainable_variables)

    @classmethod
    def from_tff_result(cls, struct: structure.Struct) -> ModelWeights:
        """The weights in a `Struct` with the fields `trainable` and `non_trainable`, as lists."""
        checks.instance(struct, structure.Struct, "struct")
        return cls(list(struct.trainable), list(struct.non_trainable))

    @unconverted
    def assign_weights_to(self, model: Any) -> None:
        """Copies these weights into a `VariableModel` or a Keras model: all of them, or none."""
        if not keras_versions.is_model(model) and (bridge := _bridge_of(model)):
            bridge.assign_weights(self, model)
            return
        variables = ModelWeights.from_model(model)
        kind, where = type_of(variables), Where("assign_weights_to")
        pairs = []
        for (variable, _, _), (value, leaf, place) in zip(
            nests.flatten(variables, kind, where), nests.flatten(self, kind, where), strict=True
        ):
            tensor = tf.convert_to_tensor(value, dtype_hint=variable.dtype)
            nests.check_assignable(leaf, type_of(tensor), place)
            pairs.append((variable, tensor))
        for variable, tensor in pairs:
            variable.assign(tensor)
        if tf.executing_eagerly():
            for layer in normalizations(model):
                layer.finalize_state()

    def convert_variables_to_arrays(self) -> ModelWeights:
        """A copy in NumPy arrays."""
        return structure.map_structure(lambda x: np.array(tf.convert_to_tensor(x)), self)


@unconverted
def specs_of(tensors: Any) -> Any:
    return structure.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), tensors)


def type_of(tensors: Any) -> Any:
    return to_type(specs_of(tensors))


def traits_by_field(kind: Any) -> list[Traits]:
    """For weights of this type that are no variables, in the order of `structure.flatten`."""
    paths = [path for path, _ in nests.leaves(kind)]
    order = structure.flatten(nests.pack(kind, iter(range(len(paths)))))
    return [Traits.at(paths[index]) for index in order]


def weights_type_from_model(model: Any) -> Any:
    """The type of the `ModelWeights` of a model, or of the one that a function returns."""
    if callable(model) and not keras_versions.is_model(model):
        with tf.init_scope(), keras_versions.pointing_to_keras_2():
            model = model()
    return type_of(ModelWeights.from_model(model))
