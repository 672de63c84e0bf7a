"""Stands in for a Keras model's variables during one call, and notices where it cannot."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcore.learning.models import seeds


class Scope(keras.StatelessScope):
    """Also seeds generators that the model does not track, such as Keras's global one."""

    def __init__(self, variables: Sequence[Any], values: Sequence[Any], key: Any) -> None:
        mapping = list(zip(variables, values, strict=True))
        super().__init__(mapping, collect_losses=True, initialize_variables=False)
        self._key = key
        self._graph = tf.compat.v1.get_default_graph()
        self.untracked_seeds = 0
        # What the model did that needs real variables, as the end of "The model ...".
        self.obstacle: str | None = None

    def get_current_value(self, variable: Any) -> Any:
        value = super().get_current_value(variable)
        if value is None and seeds.is_seed(variable):
            self.untracked_seeds += 1
            value = self._key - tf.constant([self.untracked_seeds, 0], tf.int64)
            super().add_update((variable, value))
        return value

    def add_update(self, update: Any) -> None:
        variable = update[0]
        if tf.compat.v1.get_default_graph() is not self._graph:
            # The new value cannot leave the graph that it belongs to.
            self.obstacle = f"changes {variable.path} inside a loop, a branch or a tf.function"
            return
        if variable.trainable or self.get_current_value(variable) is None:
            self.obstacle = f"changes {variable.path} when it is called"
        super().add_update(update)


class InnerFunctionError(Exception):
    """A `tf.function` in the model was about to keep a stand-in in its trace for ever."""


class FirstScope(Scope):
    """For the first call of a model, which must be in a `tf.function` of its own."""

    met_function = False

    def get_current_value(self, variable: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        while graph is not self._graph and hasattr(graph, "outer_graph"):
            # Loops and branches have graphs of other classes.
            if type(graph) is type(self._graph):
                self.met_function = True
                raise InnerFunctionError
            graph = graph.outer_graph
        return super().get_current_value(variable)
