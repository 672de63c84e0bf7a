"""Stands in for a Keras model's variables during one call, and notices where it cannot."""

from collections.abc import Sequence

import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.functions import is_in_function_within
from fedcore.keras.networks import seeds
from fedcore.keras.stateless import StatelessScope
from fedcore.keras.typing import Key, Weight
from fedcore.tensorflow.typing import Tensor


class Scope(StatelessScope):
    """Also seeds generators that the model does not track, such as Keras's global one."""

    def __init__(
        self,
        variables: Sequence[Weight],
        values: Sequence[Tensor],
        key: Key,
        version: versions.Version,
    ) -> None:
        mapping = list(zip(variables, values, strict=True))
        super().__init__(mapping, version=version, collect_losses=True, initialize_variables=False)
        self._key = key
        self._graph = tf.compat.v1.get_default_graph()
        self.untracked_seeds = 0
        self.changed: dict[int, Weight] = {}
        # What the model did that needs real variables, as the end of "The model ...".
        self.impurity: str | None = None

    def get_current_value(self, variable: Weight) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None and seeds.is_seed(variable):
            self.untracked_seeds += 1
            value = self._key - tf.constant([self.untracked_seeds, 0], tf.int64)
            super().add_update((variable, value))
        return value

    def next_seed(self, own_seed: int) -> Tensor:
        """For one stateless random op of a layer that keeps no seed in a variable."""
        if tf.compat.v1.get_default_graph() is not self._graph:
            # In a loop, one seed would give the same numbers in every turn.
            return tf.random.uniform([2], 0, 2**62, tf.int64)
        self.untracked_seeds += 1
        return self._key - tf.constant([self.untracked_seeds, own_seed], tf.int64)

    def add_update(self, update: tuple[Weight, Tensor]) -> None:
        variable, value = update
        path = versions.path_of(variable)
        self.changed[id(variable)] = variable
        if tf.compat.v1.get_default_graph() is not self._graph:
            # The new value cannot leave the graph that it belongs to.
            self.impurity = f"changes {path} inside a loop, a branch or a tf.function"
            return
        if variable.trainable or self.get_current_value(variable) is None:
            self.impurity = f"changes {path} when it is called"
        # The value may be another variable, which stands for its tensor only in this scope.
        super().add_update((variable, tf.convert_to_tensor(value)))


class InnerFunctionError(Exception):
    """A `tf.function` in the model was about to keep a stand-in in its trace for ever."""


class FirstScope(Scope):
    """For the first call of a model, which must be in a `tf.function` of its own."""

    met_function = False

    def get_current_value(self, variable: Weight) -> Tensor | None:
        if is_in_function_within(self._graph):
            self.met_function = True
            raise InnerFunctionError
        return super().get_current_value(variable)
