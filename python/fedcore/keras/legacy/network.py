"""A Keras 2 model as a `Network`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.internals.keras_models import restore_keras_2_classes
from fedcore.keras.networks import batches
from fedcore.keras.networks.layers import layers_within
from fedcore.keras.networks.network import Network, Output, OwnLoss
from fedcore.keras.networks.scope import Scope
from fedcore.tensorflow.internals.graphs import autograph_enabled
from fedcore.tensorflow.internals.keras_seeds import keras_2_seeds_from


def network_of(model: Any, input_spec: Any) -> Network:
    return (Keras2Network if versions.is_keras_2(model) else Network)(model, input_spec)


class Keras2Network(Network):
    """Its weights are plain `tf.Variable`s, and its random layers have no variables."""

    def _build(self, inputs: Any) -> None:
        with batches.explained(f"The model cannot take the inputs {batches.describe(inputs)}"):
            call = tf.function(lambda x: self.model(x, training=False))
            call.get_concrete_function(batches.with_absent_inputs(inputs, ()))

    def _weights(self) -> tuple[list[Any], list[Any], list[Any]]:
        trainable, fixed = (
            list(map(versions.value_of, weights))
            for weights in (self.model.trainable_weights, self.model.non_trainable_weights)
        )
        return trainable, fixed, []

    def _states(self) -> Sequence[Any]:
        layers = layers_within(self.model, versions.classes("layers.RNN"))
        return tf.nest.flatten([layer.states for layer in layers if layer.stateful])

    def on_variables(self, inputs: Any, training: Any, own_loss: OwnLoss = None) -> Output:
        with autograph_enabled():
            return self._call(inputs, training, own_loss)

    def _call_within(self, scope: Scope, inputs: Any, training: Any, own_loss: OwnLoss) -> Output:
        layers = layers_within(self.model, versions.classes("layers.Layer"))
        restore_keras_2_classes(layers)
        with keras_2_seeds_from(layers, scope.next_seed):
            return super()._call_within(scope, inputs, training, own_loss)
