"""A Keras model as a pure function, where it can be one, and on its own variables."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from fedcore import checks
from fedcore.keras import tracing, versions
from fedcore.keras.internals.keras_models import set_constraint
from fedcore.keras.models.variable import Batch, split_batch
from fedcore.keras.networks import batches, graphs, layers, seeds
from fedcore.keras.networks.scope import FirstScope, Scope
from fedcore.keras.typing import Graph, Key, Metric, Model, Nest, Specs, Training, Weight
from fedcore.keras.versions import value_of
from fedcore.tensorflow.semantics import generators
from fedcore.tensorflow.typing import Spec, Tensor
from fedcore.types.nests import Where

# From the predictions to the whole loss, while the model's weights and penalties are in place.
OwnLoss: TypeAlias = Callable[[Nest], Tensor] | None
_VARIABLES = (keras.Variable, tf.Variable)


class Output(NamedTuple):
    predictions: Nest
    non_trainable: list[Tensor]
    # The losses of regularisers, and those that layers add.
    penalties: list[Tensor]
    # What `own_loss` gave. It stands in place of the losses and the penalties.
    own_loss: Tensor | None = None


class Network:
    """`model`, for batches of `input_spec`. Call `trace_trial_batch` before any other use."""

    def __init__(self, model: Model, input_spec: Specs) -> None:
        if not versions.is_model(model):
            checks.instance(model, keras.Model, "keras_model")
        tracing.require_backend()
        self.model = model
        self.version = versions.of(model)
        # This is what makes `compile` scale the loss.
        self.is_mixed_float16 = model.dtype_policy.name == "mixed_float16"
        self.input_spec = batches.batch_spec(input_spec)
        if not model.built:
            self._build(split_batch(self.input_spec)[0])
        self._list_variables()

    def _build(self, inputs: Specs) -> None:
        # Keras's symbolic calls know no ragged tensors. There, the trial batch builds the model.
        if all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(inputs)):
            problem = f"The model cannot be built for the inputs {batches.describe(inputs)}"
            with batches.explained(problem):
                self.model(
                    batches.with_absent_inputs(tf.nest.map_structure(_symbolic_tensor, inputs), ())
                )

    def _weights(self) -> tuple[Sequence[Weight], Sequence[Weight], Sequence[Weight]]:
        """The trainable weights, the others, and the states of random generators."""
        trainable = list(self.model.trainable_weights)
        for weight in trainable:
            _lend_traits(weight)
        states = [variable for variable in self.model.variables if seeds.is_seed(variable)]
        return trainable, list(self.model.non_trainable_weights), states

    def _states(self) -> Sequence[Weight]:
        """The variables that are marked as trainable, and are rightly no weights."""
        return ()

    def _list_variables(self) -> None:
        self._inputs = batches.declared_inputs(self.model)
        self._optional = batches.optional_inputs(self.model, self._inputs)
        self.trainable, self.non_trainable, self.seeds = self._weights()
        self._variables = [*self.trainable, *self.non_trainable, *self.seeds]
        self._normalizations = layers.normalizations(self.model)
        self.is_random = bool(self.seeds)
        # Why the model is no pure function, as the end of "The model ...".
        self.impurity: str | None = None
        # The Keras variables that a training call was seen to change.
        self.changed: list[Weight] = []
        self._captured: set[int] = set()
        # Their numbers come from a key, so that a resumed run draws the same.
        for seed in (seed.value for seed in self.seeds if isinstance(seed.value, tf.Variable)):
            generators.keep_seed(seed)

    def __call__(
        self,
        trainable: Sequence[Tensor],
        non_trainable: Sequence[Tensor],
        seed_states: Sequence[Any],
        key: Key,
        inputs: Nest,
        training: Training,
        own_loss: OwnLoss = None,
    ) -> Output:
        """The pure function. `key` is added to every seed; it may be None unless `is_random`."""
        values = (*trainable, *non_trainable, *(state + key for state in seed_states))
        scope = Scope(self._variables, values, key, self.version)
        return self._call_within(scope, inputs, training, own_loss)

    def _call_within(
        self, scope: Scope, inputs: Nest, training: Training, own_loss: OwnLoss
    ) -> Output:
        with scope:
            return self._call(inputs, training, own_loss)

    def on_variables(self, inputs: Nest, training: Training, own_loss: OwnLoss = None) -> Output:
        """A call that reads and changes the model's own variables."""
        trainable, fixed, states = (
            [tf.convert_to_tensor(variable) for variable in group]
            for group in (self.trainable, self.non_trainable, self.seeds)
        )
        # A model made inside a computation has the same seeds for every client and round.
        key = seeds.key_of((trainable, inputs)) if self.is_random else None
        if self.impurity:
            for variable in self.seeds:
                variable.assign_add(key)
            return self._call(inputs, training, own_loss)
        output = self(trainable, fixed, states, key, inputs, training, own_loss)
        for variable, old, new in zip(self.non_trainable, fixed, output.non_trainable, strict=True):
            if new is not old:
                variable.assign(new)
        if training is not False:
            for variable in self.seeds:
                variable.assign_add(tf.constant([1, 0], tf.int64))
        return output

    def _predict(self, inputs: Nest, training: Training) -> Nest:
        with layers.reading_their_weights(self._normalizations):
            predictions = self.model(self._arrange_inputs(inputs), training=training)
        # A variable stands for its present value only until the scope ends.
        if any(isinstance(x, _VARIABLES) for x in tf.nest.flatten(predictions)):
            predictions = tf.nest.map_structure(_read, predictions)
        return predictions

    def _call(self, inputs: Nest, training: Training, own_loss: OwnLoss = None) -> Output:
        predictions = self._predict(inputs, training)
        loss = None if own_loss is None else own_loss(predictions)
        added = self.model.losses if own_loss is None else ()
        penalties = [tf.reduce_sum(tf.cast(x, tf.float32)) for x in added]
        fixed = list(map(self._present_value, self.non_trainable))
        return Output(predictions, fixed, penalties, loss)

    def _present_value(self, weight: Weight) -> Tensor:
        return weight.value

    def updates(self, metric: Metric) -> bool:
        """Whether the model itself feeds this metric when it is called."""
        changed = set(map(id, self.changed))
        return any(id(v) in changed or _handle_id(v) in self._captured for v in metric.variables)

    @property
    def statistics(self) -> list[int]:
        """The places of the non-trainable floats that training moves."""
        moving = set(map(id, self.changed))
        if self.impurity:
            # Its trial batch may not have shown every change.
            kind = versions.classes("layers.BatchNormalization")
            live = (x for x in layers.layers_within(self.model, kind) if x.trainable)
            moving.update(id(value_of(w)) for x in live for w in x.non_trainable_weights)
        return [
            place
            for place, weight in enumerate(self.non_trainable)
            if tf.as_dtype(weight.dtype).is_floating and {id(weight), id(value_of(weight))} & moving
        ]

    def _arrange_inputs(self, inputs: Nest) -> Nest:
        inputs = batches.with_absent_inputs(inputs, self._optional)
        return batches.arrange(inputs, self._inputs, Where("input_spec", ("x",)))

    def trace_trial_batch(
        self,
        use: Callable[[Output, Batch], None],
        own_loss_of: Callable[[Batch, Training], OwnLoss] = lambda *_: None,
    ) -> Graph:
        """Traces a training batch, to find misfits and impurities early, and gives the graph.

        `use` takes the output and the batch, and `own_loss_of` the batch and `training`.
        Layers and metrics that size their variables by the first batch have them afterwards.
        """

        def trial(element: Nest) -> None:
            batch = split_batch(element)
            own_loss, inputs = own_loss_of(batch, True), self._arrange_inputs(batch.x)
            problem = f"The model cannot take the inputs {batches.describe(inputs)}"
            if own_loss:
                problem += f", or its compute_loss the labels {batches.describe(batch.y)}"
            with batches.explained(problem):
                output = self._first_call(inputs, own_loss)
            self._captured = set(map(id, tf.compat.v1.get_default_graph().external_captures))
            with keras.StatelessScope(initialize_variables=False):
                use(output, batch)

        traced = tf.function(trial, autograph=False).get_concrete_function(self.input_spec)
        with keras.StatelessScope():
            pass  # When it ends, Keras makes the variables that the trace left waiting.
        if len(self.model.weights) != len(self.trainable) + len(self.non_trainable):
            self._list_variables()
            return self.trace_trial_batch(use, own_loss_of)
        self._check_direct_uses(traced.graph)
        return traced.graph

    def _first_call(self, inputs: Nest, own_loss: OwnLoss) -> Output:
        values = [tf.raw_ops.Placeholder(dtype=v.dtype, shape=v.shape) for v in self._variables]
        scope = FirstScope(self._variables, values, tf.zeros([2], tf.int64), self.version)
        try:
            output = self._call_within(scope, inputs, True, own_loss)
        except Exception:  # Keras and AutoGraph may change the error's class.
            if not scope.met_function:
                raise
            self.impurity = "uses its weights inside a tf.function"
            return self._call(inputs, True, own_loss)
        self.is_random |= scope.untracked_seeds > 0
        self.impurity = scope.impurity
        self.changed = list(scope.changed.values())
        if _loses_gradients(output, values[: len(self.trainable)]):
            self.impurity = "uses its weights inside a function with a custom gradient"
        return output

    def _check_direct_uses(self, graph: Graph) -> None:
        """Looks for variables that the trial batch used behind the scope's back."""
        own = {id(value_of(variable)) for variable in (*self._variables, *self._states())}
        if not own.isdisjoint(map(id, graph.variables)) or graphs.writes_variables(graph):
            self.impurity = self.impurity or "uses TensorFlow's variables directly"
        if untracked := [v.name for v in graph.variables if v.trainable and id(v) not in own]:
            warnings.warn(
                f"The model reads the variables {untracked}, which are not among its weights and "
                "will not be trained. Make them with add_weight, or with trainable=False.",
                stacklevel=2,
            )


def network_of(model: Model, input_spec: Specs) -> Network:
    return versions.of(model).subclass_of(Network)(model, input_spec)


def _loses_gradients(output: Output, trainable: Sequence[Tensor]) -> bool:
    """A custom gradient, as of a recomputed block, reaches variables but no captured tensors."""
    if not graphs.has_custom_gradients(tf.compat.v1.get_default_graph()):
        return False
    results = (output.predictions, output.penalties, output.own_loss)
    leaves = tf.nest.flatten(results, expand_composites=True)
    targets = [leaf for leaf in leaves if leaf is not None and leaf.dtype.is_floating]
    return any(gradient is None for gradient in tf.gradients(targets, trainable))


def _lend_traits(weight: Weight) -> None:
    """A `VariableModel` gives out TensorFlow's variable, in which an optimizer looks for these."""
    variable = weight.value
    if isinstance(variable, tf.Variable):
        variable.path = weight.path
        variable.overwrite_with_gradient = weight.overwrite_with_gradient
        set_constraint(variable, weight.constraint)


def _handle_id(variable: Weight) -> int | None:
    """None for a variable that Keras has yet to make."""
    value = value_of(variable)
    return id(value.handle) if isinstance(value, tf.Variable) else None


def _read(value: object) -> object:
    return tf.convert_to_tensor(value) if isinstance(value, _VARIABLES) else value


def _symbolic_tensor(spec: Spec) -> Spec:
    if spec.shape.rank is None:
        raise ValueError("their rank is unknown. Give the model a keras.Input, or build it first.")
    return keras.KerasTensor(tuple(spec.shape), spec.dtype.name)
