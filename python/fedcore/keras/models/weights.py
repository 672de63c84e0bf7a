"""The weights of a `VariableModel` or a Keras model."""

import tensorflow as tf

from fedcore import structure
from fedcore.keras import tracing, versions
from fedcore.keras.functions import unconverted
from fedcore.keras.models.variable import VariableModel
from fedcore.keras.networks.layers import normalizations
from fedcore.keras.typing import Nest, Specs
from fedcore.learning.models.weights import ModelWeights
from fedcore.types import Type, nests, to_type
from fedcore.types.nests import Where


def weights_of(model: object) -> ModelWeights:
    """Its variables, without Keras's random seeds."""
    if versions.is_model(model):
        tracing.require_backend()
        both = (model.trainable_weights, model.non_trainable_weights)
        return ModelWeights(*(list(map(versions.value_of, weights)) for weights in both))
    if not isinstance(model, VariableModel):
        raise Where("model").mismatch("a VariableModel or a keras.Model", repr(model))
    return ModelWeights(model.trainable_variables, model.non_trainable_variables)


def assign_weights(weights: ModelWeights, model: object) -> None:
    variables = weights_of(model)
    kind, where = type_of(variables), Where("assign_weights_to")
    pairs = []
    for (variable, _, _), (value, leaf, place) in zip(
        nests.flatten(variables, kind, where), nests.flatten(weights, kind, where), strict=True
    ):
        tensor = tf.convert_to_tensor(value, dtype_hint=variable.dtype)
        nests.check_assignable(leaf, type_of(tensor), place)
        pairs.append((variable, tensor))
    for variable, tensor in pairs:
        variable.assign(tensor)
    if tf.executing_eagerly():
        for layer in normalizations(model):
            layer.finalize_state()


@unconverted
def specs_of(tensors: Nest) -> Specs:
    return structure.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), tensors)


def type_of(tensors: Nest) -> Type:
    return to_type(specs_of(tensors))
