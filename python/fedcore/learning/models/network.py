"""A Keras model as a pure function, where it can be one, and on its own variables."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from fedcore.aggregators import checks
from fedcore.learning.models import fitting, graphs, seeds
from fedcore.learning.models.layers import layers_within
from fedcore.learning.models.scope import FirstScope, Scope
from fedcore.learning.models.variable import split_batch
from fedcore.types.nests import Where


class Output(NamedTuple):
    predictions: Any
    non_trainable: list[Any]
    # The losses of regularisers, and those that layers add.
    penalties: list[Any]


class Network:
    """`model`, for batches of `input_spec`. `rehearse` it before any other use."""

    def __init__(self, model: Any, input_spec: Any) -> None:
        checks.instance(model, keras.Model, "keras_model")
        self.model = model
        self.input_spec = fitting.batch_spec(input_spec)
        specs = tf.nest.flatten(inputs := split_batch(self.input_spec)[0])
        # Keras's symbolic calls know no ragged tensors. With those, the rehearsal builds the model.
        if not model.built and all(isinstance(spec, tf.TensorSpec) for spec in specs):
            problem = f"The model cannot be built for the inputs {fitting.describe(inputs)}"
            with fitting.explained(problem):
                model(tf.nest.map_structure(_symbolic, inputs))
        self._list_variables()

    def _list_variables(self) -> None:
        self._inputs = fitting.declared_inputs(self.model)
        self.trainable = list(self.model.trainable_weights)
        self.non_trainable = list(self.model.non_trainable_weights)
        self.seeds = [variable for variable in self.model.variables if seeds.is_seed(variable)]
        self._variables = [*self.trainable, *self.non_trainable, *self.seeds]
        self.is_random = bool(self.seeds)
        # Why the model is no pure function, as the end of "The model ...".
        self.obstacle: str | None = None

    def __call__(
        self,
        trainable: Sequence[Any],
        non_trainable: Sequence[Any],
        seed_states: Sequence[Any],
        key: Any,
        inputs: Any,
        training: Any,
    ) -> Output:
        """The pure function. `key` is added to every seed; it may be None unless `is_random`."""
        values = (*trainable, *non_trainable, *(state + key for state in seed_states))
        with Scope(self._variables, values, key):
            return self._call(inputs, training)

    def on_variables(self, inputs: Any, training: Any) -> Output:
        """A call that reads and changes the model's own variables."""
        trainable, fixed, states = (
            [tf.convert_to_tensor(variable) for variable in group]
            for group in (self.trainable, self.non_trainable, self.seeds)
        )
        # A model made inside a computation has the same seeds for every client and round.
        key = seeds.key_of((trainable, inputs)) if self.is_random else None
        if self.obstacle:
            for variable in self.seeds:
                variable.assign_add(key)
            return self._call(inputs, training)
        output = self(trainable, fixed, states, key, inputs, training)
        for variable, old, new in zip(self.non_trainable, fixed, output.non_trainable, strict=True):
            if new is not old:
                variable.assign(new)
        if training is not False:
            for variable in self.seeds:
                variable.assign_add(tf.constant([1, 0], tf.int64))
        return output

    def _call(self, inputs: Any, training: Any) -> Output:
        predictions = self.model(self._arranged(inputs), training=training)
        penalties = [tf.reduce_sum(tf.cast(x, tf.float32)) for x in self.model.losses]
        return Output(predictions, [variable.value for variable in self.non_trainable], penalties)

    def _arranged(self, inputs: Any) -> Any:
        return fitting.arrange(inputs, self._inputs, Where("input_spec", ("x",)))

    def rehearse(self, use: Callable[[Output, Any], None]) -> Any:
        """Traces a training batch, to find misfits and obstacles early, and gives the graph.

        `use` takes the output and the labels. Layers and metrics that size their variables by the
        first batch have them afterwards.
        """

        def rehearsal(batch: Any) -> None:
            inputs, labels = split_batch(batch)
            inputs = self._arranged(inputs)
            with fitting.explained(f"The model cannot take the inputs {fitting.describe(inputs)}"):
                output = self._first_call(inputs)
            with keras.StatelessScope(initialize_variables=False):
                use(output, labels)

        traced = tf.function(rehearsal, autograph=False).get_concrete_function(self.input_spec)
        with keras.StatelessScope():
            pass  # When it ends, Keras makes the variables that the trace left waiting.
        if len(self.model.weights) != len(self.trainable) + len(self.non_trainable):
            self._list_variables()
            return self.rehearse(use)
        self._check_direct_uses(traced.graph)
        return traced.graph

    def _first_call(self, inputs: Any) -> Output:
        values = [tf.raw_ops.Placeholder(dtype=v.dtype, shape=v.shape) for v in self._variables]
        scope = FirstScope(self._variables, values, tf.zeros([2], tf.int64))
        try:
            with scope:
                output = self._call(inputs, True)
        except Exception:  # Keras and AutoGraph may change the error's class.
            if not scope.met_function:
                raise
            self.obstacle = "uses its weights inside a tf.function"
            return self._call(inputs, True)
        self.is_random |= scope.untracked_seeds > 0
        self.obstacle = scope.obstacle
        if _loses_gradients(output, values[: len(self.trainable)]):
            self.obstacle = "uses its weights inside a function with a custom gradient"
        return output

    def _check_direct_uses(self, graph: Any) -> None:
        """Looks for variables that the rehearsal used behind the scope's back."""
        own = {id(variable.value) for variable in self._variables}
        if not own.isdisjoint(map(id, graph.variables)) or graphs.writes_variables(graph):
            self.obstacle = self.obstacle or "uses TensorFlow's variables directly"
        if untracked := [v.name for v in graph.variables if v.trainable and id(v) not in own]:
            warnings.warn(
                f"The model reads the variables {untracked}, which are not among its weights and "
                "will not be trained. Make them with add_weight, or with trainable=False.",
                stacklevel=2,
            )

    def warn_of_batch_statistics(self) -> None:
        if any(x.trainable for x in layers_within(self.model, keras.layers.BatchNormalization)):
            warnings.warn(
                "Federated training leaves the moving mean and variance of BatchNormalization "
                "as they were, so evaluation will use stale statistics. GroupNormalization has "
                "none; docs/learning.md shows how to refresh them.",
                stacklevel=3,
            )


def _loses_gradients(output: Output, trainable: Sequence[Any]) -> bool:
    """A custom gradient, as of a recomputed block, reaches variables but no captured tensors."""
    if not graphs.has_custom_gradients(tf.compat.v1.get_default_graph()):
        return False
    leaves = tf.nest.flatten((output.predictions, output.penalties), expand_composites=True)
    targets = [leaf for leaf in leaves if leaf is not None and leaf.dtype.is_floating]
    return any(gradient is None for gradient in tf.gradients(targets, trainable))


def _symbolic(spec: Any) -> Any:
    return keras.KerasTensor(tuple(spec.shape), spec.dtype.name)
