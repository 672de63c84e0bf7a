"""One view of every kind of model, for the algorithms: a step from a state to the next."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import tensorflow as tf

from fedcore import structure
from fedcore.arrays import stacks
from fedcore.keras.clients import loss_scales
from fedcore.keras.clients.loss_scales import LossScale
from fedcore.keras.functions import unconverted, with_autograph
from fedcore.keras.metrics.keras_metrics import rows_of, weighting
from fedcore.keras.models.functional import FunctionalModel
from fedcore.keras.models.layered import Forward, LayeredModel
from fedcore.keras.models.variable import Batch, BatchOutput, VariableModel, split_batch
from fedcore.keras.typing import Gradient, Nest
from fedcore.learning.metrics.undefined import Counted
from fedcore.learning.models.weights import ModelWeights
from fedcore.tensorflow.optimise import endless
from fedcore.tensorflow.typing import Dataset, Tensor

_Carried = TypeVar("_Carried")


@dataclasses.dataclass(frozen=True)
class StepResult:
    """What one batch gives. `gradients` has None where the loss does not depend on a weight."""

    gradients: list[Gradient]
    state: Nest
    # The number of examples, as an int64 tensor.
    rows: Tensor
    # The weights to step from, which a layer may have changed.
    trainable: Sequence[Tensor]


class ClientModel(abc.ABC):
    """A model's pass over one client's data, within the computation that is being traced."""

    # The nest of tensors that goes from batch to batch.
    first_state: Nest

    @abc.abstractmethod
    def step(
        self,
        trainable: Sequence[Tensor],
        state: Nest,
        batch: Nest,
        training: bool,
        loss_scale: LossScale = None,
    ) -> StepResult:
        """Takes a batch with these flat trainable weights. Gradients come only in `training`.

        They are those of the loss times `loss_scale`, unless that is None or a `TentativeScale`.
        """

    @abc.abstractmethod
    def report(self, state: Nest, examples: Tensor) -> Nest:
        """The unfinalized metrics so far."""

    def non_trainable(self, state: Nest) -> Sequence[Tensor]:
        """The flat non-trainable weights by now, for a model that has `statistics`."""
        raise NotImplementedError

    def scale_gradients(self, factor: Tensor | float) -> bool:
        """Asks for gradients times `factor`, if that comes for free. Says whether it does."""
        return False


class VariableClientModel(ClientModel):
    """A user's `VariableModel` keeps its own state, in variables that are new for each client."""

    def __init__(self, model_fn: Callable[[], VariableModel], weights: ModelWeights) -> None:
        self._model = model_fn()
        weights.assign_weights_to(self._model)
        self.first_state = ()

    def step(
        self,
        trainable: Sequence[Tensor],
        state: Nest,
        batch: Nest,
        training: bool,
        loss_scale: LossScale = None,
    ) -> StepResult:
        model = self._model
        variables = structure.flatten(model.trainable_variables)

        @tf.function  # for AutoGraph in the user's code
        def forward_and_back() -> tuple[list[Gradient], Tensor]:
            with loss_scales.tape_for(loss_scale, training) as tape:
                output = model.forward_pass(batch, training=training)
            gradients = (
                loss_scales.gradients_of(tape, output.loss, variables, loss_scale)
                if training
                else []
            )
            rows = output.num_examples
            return gradients, rows_of(output.predictions) if rows is None else rows

        if training:
            for variable, value in zip(variables, trainable, strict=True):
                variable.assign(value)
        gradients, rows = forward_and_back()
        rows = tf.reshape(tf.cast(rows, tf.int64), [])
        return StepResult(gradients, state, rows, list(map(tf.convert_to_tensor, variables)))

    def non_trainable(self, state: Nest) -> Sequence[Tensor]:
        variables = structure.flatten(self._model.non_trainable_variables)
        return list(map(tf.convert_to_tensor, variables))

    def report(self, state: Nest, examples: Tensor) -> Nest:
        metrics = self._model.report_local_unfinalized_metrics()
        return structure.map_structure(tf.convert_to_tensor, metrics)


class FunctionalClientModel(ClientModel):
    def __init__(self, model: FunctionalModel, weights: ModelWeights) -> None:
        self._model = model
        self._weights = weights
        # The metrics, and the flat non-trainable weights if they can change.
        moving = structure.flatten(weights.non_trainable) if isinstance(model, LayeredModel) else []
        self.first_state = model.initialize_metrics_state(), moving

    def step(
        self,
        trainable: Sequence[Tensor],
        state: Nest,
        batch: Nest,
        training: bool,
        loss_scale: LossScale = None,
    ) -> StepResult:
        model = self._model
        (metrics, moving), fixed = state, self._weights.non_trainable
        batch = split_batch(batch)
        weighted = weighting(batch.sample_weight)
        packed = structure.pack_sequence_as(self._weights.trainable, trainable)
        fixed = structure.pack_sequence_as(fixed, moving) if moving else fixed
        weights = as_initial_weights(model, (packed, fixed))

        flatten = unconverted(structure.flatten)

        def forward_and_back(weights: Nest, state: Nest) -> tuple[list[Gradient], Nest, Tensor]:
            sources = flatten(weights[0]) if training else []
            with loss_scales.tape_for(loss_scale, True) as tape:
                tape.watch(sources)
                predictions, loss, moved, reported = forward(model, weights, batch, training)
            rows = rows_of(predictions)
            output = BatchOutput(reported, predictions, tf.cast(rows, tf.int32))
            gradients = (
                loss_scales.gradients_of(tape, loss, sources, loss_scale) if training else []
            )
            state = model.update_metrics_state(state, batch.y, output, **weighted)
            return gradients, (state, moved), rows

        gradients, state, rows = with_autograph(forward_and_back)(weights, metrics)
        return StepResult(gradients, state, rows, trainable)

    def non_trainable(self, state: Nest) -> Sequence[Tensor]:
        return state[1]

    def report(self, state: Nest, examples: Tensor) -> Nest:
        return Counted(state[0], examples) if structure.flatten(state[0]) else state[0]


def forward(model: FunctionalModel, weights: Nest, batch: Batch, training: bool) -> Forward:
    """Only a `LayeredModel` gives its non-trainable weights."""
    if isinstance(model, LayeredModel):
        return model.forward(weights, batch, training)
    predictions = model.predict_on_batch(weights, batch.x, training)
    loss = model.loss(predictions, batch.y, **weighting(batch.sample_weight))
    return Forward(predictions, loss, [], loss)


def as_initial_weights(model: FunctionalModel, weights: Iterable[Nest]) -> tuple[Nest, ...]:
    """Weights in the form of `functional_weights`, as the model's functions expect them."""
    return tuple(_with_names_of(*pair) for pair in zip(model.initial_weights, weights, strict=True))


def _with_names_of(original: object, weights: Nest) -> Nest:
    """The tuple that stands for a `Struct` or a named tuple, as that again."""
    if isinstance(original, structure.Struct) or hasattr(original, "_fields"):
        return structure.pack_sequence_as(original, structure.flatten(weights))
    return weights


def functional_weights(model: FunctionalModel) -> ModelWeights:
    """As in TFF, weights in any container that can be unpacked are in a tuple."""
    parts = (
        tuple(part) if isinstance(part, Iterable) and not isinstance(part, Mapping) else part
        for part in model.initial_weights
    )
    return structure.map_structure(tf.convert_to_tensor, ModelWeights(*parts))


def fold(dataset: Dataset, first: _Carried, step: Callable[[_Carried, Nest], _Carried]) -> _Carried:
    """`dataset.reduce` for any nest of tensors that keep their shapes, and without AutoGraph."""
    start = [tf.convert_to_tensor(leaf) for leaf in structure.flatten(first)]
    groups = stacks.groups(start)

    def state_of(joined: Sequence[Tensor]) -> _Carried:
        return structure.pack_sequence_as(first, stacks.split(joined, groups))

    @unconverted
    def flat_step(joined: Sequence[Tensor], batch: Nest) -> tuple[Tensor, ...]:
        leaves = structure.flatten(step(state_of(joined), batch))
        return tuple(stacks.join(list(map(tf.convert_to_tensor, leaves)), groups))

    with tf.control_dependencies([endless.require_end(dataset)]):
        return state_of(dataset.reduce(tuple(stacks.join(start, groups)), flat_step))
