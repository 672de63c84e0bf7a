"""A Keras 2 model as a `Network`."""

from collections.abc import Sequence

import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.legacy.internals import models, seeds
from fedcore.keras.networks import batches
from fedcore.keras.networks.layers import layers_within
from fedcore.keras.networks.network import Network, Output, OwnLoss
from fedcore.keras.networks.scope import Scope
from fedcore.keras.typing import Nest, Specs, Training, Weight
from fedcore.tensorflow.internals.graphs import autograph_enabled
from fedcore.tensorflow.typing import Tensor


class Keras2Network(Network):
    """Its weights are plain `tf.Variable`s, and its random layers have no variables."""

    def _build(self, inputs: Specs) -> None:
        with batches.explained(f"The model cannot take the inputs {batches.describe(inputs)}"):
            call = tf.function(lambda x: self.model(x, training=False))
            call.get_concrete_function(batches.with_absent_inputs(inputs, ()))

    def _weights(self) -> tuple[Sequence[Weight], Sequence[Weight], Sequence[Weight]]:
        trainable, fixed = (
            list(map(versions.value_of, weights))
            for weights in (self.model.trainable_weights, self.model.non_trainable_weights)
        )
        return trainable, fixed, []

    def _states(self) -> Sequence[Weight]:
        layers = layers_within(self.model, versions.classes("layers.RNN"))
        return tf.nest.flatten([layer.states for layer in layers if layer.stateful])

    def _present_value(self, weight: Weight) -> Tensor:
        return tf.convert_to_tensor(weight)

    def on_variables(self, inputs: Nest, training: Training, own_loss: OwnLoss = None) -> Output:
        with autograph_enabled():
            return self._call(inputs, training, own_loss)

    def _call_within(
        self, scope: Scope, inputs: Nest, training: Training, own_loss: OwnLoss
    ) -> Output:
        layers = layers_within(self.model, versions.classes("layers.Layer"))
        models.restore_classes(layers)
        with seeds.seeds_from(layers, scope.next_seed):
            return super()._call_within(scope, inputs, training, own_loss)
