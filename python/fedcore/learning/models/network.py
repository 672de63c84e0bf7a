"""A Keras model as a pure function. The model's own variables are never written."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from fedcore.learning.models import fitting, seeds
from fedcore.learning.models.variable import split_batch
from fedcore.learning.options import require
from fedcore.types.nests import Where


class Output(NamedTuple):
    predictions: Any
    non_trainable: list[Any]
    # The losses of regularisers, and those that layers add.
    penalties: list[Any]


class _Scope(keras.StatelessScope):
    """Also seeds generators that the model does not track, such as Keras's global one."""

    def __init__(self, mapping: Any, key: Any) -> None:
        super().__init__(mapping, collect_losses=True)
        self._key = key
        self.untracked_seeds = 0

    def get_current_value(self, variable: Any) -> Any:
        value = super().get_current_value(variable)
        if value is None and seeds.is_seed(variable):
            self.untracked_seeds += 1
            value = self._key - tf.constant([self.untracked_seeds, 0], tf.int64)
            self.add_update((variable, value))
        return value


class Network:
    """`model`, for batches of `input_spec`."""

    def __init__(self, model: Any, input_spec: Any) -> None:
        require(model, keras.Model, "keras_model")
        self.model = model
        self.input_spec = fitting.batch_spec(input_spec)
        if not model.built:
            inputs = tf.nest.map_structure(_symbolic, split_batch(self.input_spec)[0])
            with explained(f"The model cannot be built for the inputs {fitting.describe(inputs)}"):
                model(inputs)
        self._inputs = fitting.declared_inputs(model)
        self.trainable = list(model.trainable_weights)
        self.non_trainable = list(model.non_trainable_weights)
        self.seeds = [variable for variable in model.variables if seeds.is_seed(variable)]
        self.is_random = bool(self.seeds)

    def __call__(
        self,
        trainable: Sequence[Any],
        non_trainable: Sequence[Any],
        seed_states: Sequence[Any],
        key: Any,
        inputs: Any,
        training: Any,
    ) -> Output:
        """`key` is added to every seed. It may be None unless the network `is_random`."""
        inputs = fitting.arrange(inputs, self._inputs, Where("input_spec", ("x",)))
        variables = (*self.trainable, *self.non_trainable, *self.seeds)
        values = (*trainable, *non_trainable, *(state + key for state in seed_states))
        scope = _Scope(list(zip(variables, values, strict=True)), key)
        with scope:
            predictions = self.model(inputs, training=training)
            penalties = [tf.reduce_sum(tf.cast(x, tf.float32)) for x in self.model.losses]
        self.is_random |= scope.untracked_seeds > 0
        return Output(
            predictions, list(map(scope.get_current_value, self.non_trainable)), penalties
        )

    def rehearse(self, use: Callable[[Output, Any], None]) -> Any:
        """Traces a training batch, to find misfits early, and gives the graph.

        `use` takes the output and the labels. Metrics that size their variables by the first
        batch have them afterwards.
        """

        def rehearsal(batch: Any) -> None:
            inputs, labels = split_batch(batch)
            inputs = fitting.arrange(inputs, self._inputs, Where("input_spec", ("x",)))
            groups = (self.trainable, self.non_trainable, self.seeds)
            trainable, fixed, states = ([_placeholder(v) for v in group] for group in groups)
            key = tf.zeros([2], tf.int64)
            with explained(f"The model cannot take the inputs {fitting.describe(inputs)}"):
                output = self(trainable, fixed, states, key, inputs, True)
            use(output, labels)

        # Keras makes the variables that appear within this scope when it ends, outside the trace.
        with keras.StatelessScope():
            traced = tf.function(rehearsal, autograph=False).get_concrete_function(self.input_spec)
        if len(self.model.weights) != len(self.trainable) + len(self.non_trainable):
            self.trainable = list(self.model.trainable_weights)
            self.non_trainable = list(self.model.non_trainable_weights)
        return traced.graph

    def warn_of_batch_statistics(self) -> None:
        if any(
            isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for layer in _layers_within(self.model)
        ):
            warnings.warn(
                "Federated training leaves the moving mean and variance of BatchNormalization "
                "as they were, so evaluation will use stale statistics. GroupNormalization has "
                "none; docs/learning.md shows how to refresh them.",
                stacklevel=3,
            )


def _layers_within(model: Any) -> Iterator[Any]:
    for layer in getattr(model, "layers", ()):
        yield layer
        yield from _layers_within(layer)


def _symbolic(spec: Any) -> Any:
    return keras.KerasTensor(tuple(spec.shape), spec.dtype.name)


def _placeholder(variable: Any) -> Any:
    return tf.raw_ops.Placeholder(dtype=variable.dtype, shape=variable.shape)


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Puts `problem` before the message of an error from Keras or TensorFlow."""
    try:
        yield
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        raise ValueError(f"{problem}: {error}") from error
