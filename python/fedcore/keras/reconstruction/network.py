"""A Keras model as a `ReconstructionModel`."""

import warnings
from collections.abc import Iterable

import keras
import tensorflow as tf

from fedcore import checks, structure
from fedcore.keras import versions
from fedcore.keras.functions import unconverted
from fedcore.keras.metrics.keras_metrics import rows_of
from fedcore.keras.models.variable import split_batch
from fedcore.keras.networks import overrides, seeds
from fedcore.keras.networks.network import Network, network_of
from fedcore.keras.reconstruction.model import ReconstructionBatchOutput, ReconstructionModel
from fedcore.keras.typing import Layer, Model, Nest, PlainVariable, Specs, Weight
from fedcore.learning.models.weights import ModelWeights

_VARIABLES = (keras.Variable, tf.Variable)


def _traced_network(model: Model, input_spec: Specs) -> Network:
    network = network_of(model, input_spec)
    overrides.refuse_uncalled_methods(model)
    if split_batch(network.input_spec).sample_weight is not None:
        raise checks.invalid("input_spec", "(x, y), as FedRecon takes", "sample weights too")
    network.trace_trial_batch(lambda *_: None)
    if versions.of(model).is_compiled(model):
        warnings.warn(
            "keras_model is compiled. The optimizer, loss and metrics of compile() are ignored.",
            stacklevel=4,
        )
    return network


class KerasReconstructionModel(ReconstructionModel):
    def __init__(self, network: Network, shared: ModelWeights, local: ModelWeights) -> None:
        self.network = network
        self._shared = ModelWeights(*map(stores_of, shared))
        self._local = ModelWeights(*map(stores_of, local))
        _check_partition(network.model, structure.flatten((self._shared, self._local)))

    @property
    def global_trainable_variables(self) -> list[PlainVariable]:
        return list(self._shared.trainable)

    @property
    def global_non_trainable_variables(self) -> list[PlainVariable]:
        return list(self._shared.non_trainable)

    @property
    def local_trainable_variables(self) -> list[PlainVariable]:
        return list(self._local.trainable)

    @property
    def local_non_trainable_variables(self) -> list[PlainVariable]:
        return list(self._local.non_trainable)

    @property
    def input_spec(self) -> Specs:
        return self.network.input_spec

    @unconverted
    def forward_pass(self, batch_input: Nest, training: bool = True) -> ReconstructionBatchOutput:
        inputs, labels, _ = tf.nest.map_structure(
            lambda x: x if x is None or tf.is_tensor(x) else tf.convert_to_tensor(x),
            split_batch(batch_input),
        )
        rows = tf.cast(rows_of(inputs), tf.int32)
        predictions = self.network.on_variables(inputs, training).predictions
        return ReconstructionBatchOutput(predictions, labels, rows)


def of_layers(
    model: Model, global_layers: Iterable[Layer], local_layers: Iterable[Layer], input_spec: Specs
) -> KerasReconstructionModel:
    # The layers have no weights before the network has built the model.
    network = _traced_network(model, input_spec)
    shared = _weights_of(global_layers, "global_layers")
    return KerasReconstructionModel(network, shared, _weights_of(local_layers, "local_layers"))


def of_variables(
    model: Model, shared: ModelWeights, local: ModelWeights, input_spec: Specs
) -> KerasReconstructionModel:
    if not getattr(model, "built", True):
        raise checks.invalid("keras_model", "a built model", "one without weights yet")
    return KerasReconstructionModel(_traced_network(model, input_spec), shared, local)


def _weights_of(layers: Iterable[Layer], argument: str) -> ModelWeights:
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


def _check_partition(model: Model, listed: list[Weight]) -> None:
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
