"""A Keras model's weights, divided between the server and the clients."""

import warnings
from collections.abc import Iterable

import keras
import tensorflow as tf

from fedcore import checks
from fedcore.keras import versions
from fedcore.keras.models.variable import split_batch
from fedcore.keras.networks import overrides, seeds
from fedcore.keras.networks.network import Network, network_of
from fedcore.keras.typing import Layer, Model, Specs, Weight
from fedcore.learning.models.weights import ModelWeights

_VARIABLES = (keras.Variable, tf.Variable)


def traced_network(model: Model, input_spec: Specs) -> Network:
    network = network_of(model, input_spec)
    overrides.refuse_uncalled_methods(model)
    if split_batch(network.input_spec).sample_weight is not None:
        raise checks.invalid("input_spec", "(x, y), as FedRecon takes", "sample weights too")
    network.trace_trial_batch(lambda *_: None)
    if versions.of(model).is_compiled(model):
        warnings.warn(
            "keras_model is compiled. The optimizer, loss and metrics of compile() are ignored.",
            stacklevel=3,
        )
    return network


def weights_of(layers: Iterable[Layer], argument: str) -> ModelWeights:
    weights = ModelWeights([], [])
    for layer in layers:
        if not hasattr(layer, "trainable_weights"):
            raise checks.mismatch(argument, "Keras layers", checks.brief(layer))
        weights.trainable.extend(layer.trainable_weights)
        weights.non_trainable.extend(layer.non_trainable_weights)
    return weights


def stores_of(variables: Iterable[Weight]) -> list[Weight]:
    """The `tf.Variable`s behind these, each once. Keras 3's random seeds are no weights."""
    stores = (
        versions.value_of(variable) if isinstance(variable, _VARIABLES) else variable
        for variable in variables
        if not (isinstance(variable, keras.Variable) and seeds.is_seed(variable))
    )
    return list({id(store): store for store in stores}.values())


def check_partition(model: Model, listed: list[Weight]) -> None:
    weights = {id(store): store for store in stores_of(model.weights)}
    expected, unseen = "each of its weights to be either global or local", dict(weights)
    for variable in listed:
        if unseen.pop(id(variable), None) is None:
            problem = "is listed twice" if id(variable) in weights else "is not among them"
            raise checks.invalid("keras_model", expected, f"that {_name(variable)} {problem}")
    if unseen:
        missing = ", ".join(map(_name, unseen.values()))
        raise checks.invalid("keras_model", expected, f"no place for {missing}")


def _name(variable: object) -> str:
    return getattr(variable, "path", None) or getattr(variable, "name", checks.brief(variable))
