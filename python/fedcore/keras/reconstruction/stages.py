"""A `ReconstructionModel` at a client, in which either the local or the global weights train."""

import abc
import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import tensorflow as tf

from fedcore import structure
from fedcore.keras.clients import loss_scales
from fedcore.keras.clients.client_models import ClientModel, StepResult
from fedcore.keras.clients.loss_scales import LossScale
from fedcore.keras.functions import unconverted
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.models.variable import Batch, split_batch
from fedcore.keras.networks import objectives, seeds
from fedcore.keras.networks.losses import Losses
from fedcore.keras.networks.network import Network, Output, OwnLoss
from fedcore.keras.reconstruction.model import KerasReconstructionModel, ReconstructionModel
from fedcore.keras.reconstruction.network import stores_of
from fedcore.keras.typing import Gradient, Key, LossFunction, Metric, Nest, Training, Weight
from fedcore.learning.models.weights import ModelWeights
from fedcore.tensorflow.typing import Tensor


class Parts(NamedTuple):
    """A model, with its loss and its metrics by name."""

    model: ReconstructionModel
    loss: LossFunction
    metrics: dict[str, Metric]

    def own_loss_of(self, batch: Batch, training: Training) -> OwnLoss:
        """For a Keras model."""
        network = cast(KerasReconstructionModel, self.model).network
        return objectives.own_loss_of(network.model, cast(Losses, self.loss), batch, training)

    def loss_of(self, output: Output, labels: Nest) -> Tensor:
        """Without the penalties."""
        loss = output.own_loss
        return self.loss(labels, output.predictions) if loss is None else loss

    def on_variables(self, element: Nest, training: bool) -> tuple[Output, Nest, Tensor]:
        """The model's output, the labels and the number of examples."""
        if not isinstance(self.model, KerasReconstructionModel):
            found = self.model.forward_pass(element, training=training)
            return Output(found.predictions, [], []), found.labels, found.num_examples
        batch = split_batch(element)
        own_loss = self.own_loss_of(batch, training)
        output = unconverted(self.model.network.on_variables)(batch.x, training, own_loss)
        return output, batch.y, keras_metrics.rows_of(batch.x)


class _State(NamedTuple):
    # These three are empty where variables hold them.
    non_trainable: Sequence[Tensor] = ()
    key: Key = ()
    metrics: Sequence[Sequence[Tensor]] = ()
    loss_total: Tensor | float = 0.0
    batches: Tensor | float = 0.0


class Stages(ClientModel):
    """Trains the local weights and measures nothing until `fix_local`; then the global ones."""

    def __init__(self, parts: Parts, weights: ModelWeights) -> None:
        self._parts = parts
        local = ReconstructionModel.get_local_variables(parts.model)
        shared = ReconstructionModel.get_global_variables(parts.model)
        self._is_reconstructing = True
        self._trained = structure.flatten(local.trainable)
        self._fixed = structure.flatten(shared.trainable)
        self._fixed_values = structure.flatten(weights.trainable)

    @abc.abstractmethod
    def first_local(self) -> list[Tensor]:
        """The flat local trainable weights before reconstruction."""

    def fix_local(self, values: Sequence[Tensor], state: _State) -> None:
        self._is_reconstructing = False
        self._trained, self._fixed, self._fixed_values = self._fixed, self._trained, list(values)
        self.first_state = self.first_state._replace(
            non_trainable=state.non_trainable, key=state.key
        )

    def _count_loss(self, state: _State, loss: Tensor) -> _State:
        if self._is_reconstructing:
            return state
        total = state.loss_total + objectives.reported(loss)
        return state._replace(loss_total=total, batches=state.batches + 1)

    def _metrics_by_name(
        self, values: Sequence[Sequence[Tensor | float]], state: _State
    ) -> Mapping[str, Sequence[Tensor | float]]:
        metrics = collections.OrderedDict(zip(self._parts.metrics, values, strict=True))
        metrics["loss"] = [state.loss_total, state.batches]
        return metrics


class VariableStages(Stages):
    """For `parts` that were made in the computation being traced."""

    def __init__(self, parts: Parts, weights: ModelWeights) -> None:
        super().__init__(parts, weights)
        shared = ReconstructionModel.get_global_variables(parts.model)
        _assign(structure.flatten(shared), structure.flatten(weights))
        self.first_state = _State()

    def first_local(self) -> list[Tensor]:
        return list(map(tf.convert_to_tensor, self._trained))

    def fix_local(self, values: Sequence[Tensor], state: _State) -> None:
        _assign(self._trained, values)
        super().fix_local(values, state)

    def step(
        self,
        trainable: Sequence[Tensor],
        state: _State,
        batch: Nest,
        training: bool,
        loss_scale: LossScale = None,
    ) -> StepResult:
        parts, variables = self._parts, self._trained
        metrics = [] if self._is_reconstructing else list(parts.metrics.values())

        @tf.function  # for AutoGraph in the user's code
        def forward_and_back() -> tuple[list[Gradient], Tensor, Tensor]:
            with loss_scales.tape_for(loss_scale, watch_accessed_variables=False) as tape:
                tape.watch(variables if training else [])
                output, labels, rows = parts.on_variables(batch, training)
                loss = parts.loss_of(output, labels)
                total = objectives.minimised(loss, output.penalties)
            for metric in metrics:
                keras_metrics.feed(metric, labels, output.predictions)
            gradients = []
            if training and variables:
                gradients = loss_scales.gradients_of(tape, total, variables, loss_scale)
            return gradients, loss, rows

        if training:
            _assign(variables, trainable)
        gradients, loss, rows = forward_and_back()
        rows = tf.reshape(tf.cast(rows, tf.int64), [])
        stepped = list(map(tf.convert_to_tensor, variables))
        return StepResult(gradients, self._count_loss(state, loss), rows, stepped)

    def non_trainable(self, state: _State) -> Sequence[Tensor]:
        variables = structure.flatten(self._parts.model.global_non_trainable_variables)
        return list(map(tf.convert_to_tensor, variables))

    def report(self, state: _State, examples: Tensor) -> Mapping[str, Sequence[Tensor | float]]:
        metrics = self._parts.metrics.values()
        return self._metrics_by_name(
            [list(map(tf.convert_to_tensor, m.variables)) for m in metrics], state
        )


def _assign(variables: Sequence[Weight], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class PureStages(Stages):
    """For a Keras model that is a pure function. Its variables only name the weights."""

    def __init__(self, parts: Parts, network: Network, weights: ModelWeights) -> None:
        super().__init__(parts, weights)
        self._network = network
        model = parts.model
        self._others = model.global_non_trainable_variables + model.local_non_trainable_variables
        self._seed_states = _constants(network.seeds)
        self.first_state = _State(
            [*weights.non_trainable, *_constants(model.local_non_trainable_variables)],
            seeds.key_of(weights.trainable) if network.is_random else (),
            list(map(keras_metrics.first_state, parts.metrics.values())),
        )

    def first_local(self) -> list[Tensor]:
        return _constants(self._trained)

    def step(
        self,
        trainable: Sequence[Tensor],
        state: _State,
        batch: Nest,
        training: bool,
        loss_scale: LossScale = None,
    ) -> StepResult:
        network, (inputs, labels, _) = self._network, split_batch(batch)
        variables = (*self._trained, *self._fixed, *self._others)
        tensors = (*trainable, *self._fixed_values, *state.non_trainable)
        values = dict(zip(map(id, variables), tensors, strict=True))
        groups = stores_of(network.trainable), stores_of(network.non_trainable)
        changing, constant = ([values[id(variable)] for variable in group] for group in groups)
        key = seeds.key_of((state.key, batch)) if network.is_random else ()
        own_loss = self._parts.own_loss_of(Batch(inputs, labels), training)
        with loss_scales.tape_for(loss_scale, watch_accessed_variables=False) as tape:
            tape.watch(trainable if training else [])
            output = network(changing, constant, self._seed_states, key, inputs, training, own_loss)
            loss = self._parts.loss_of(output, labels)
            total = objectives.minimised(loss, output.penalties)
        gradients = []
        if training and trainable:
            gradients = loss_scales.gradients_of(tape, total, list(trainable), loss_scale)

        metrics = state.metrics
        if not self._is_reconstructing:
            pairs = zip(self._parts.metrics.values(), metrics, strict=True)
            metrics = [keras_metrics.next_state(*p, labels, output.predictions) for p in pairs]
        values.update(zip(map(id, groups[1]), output.non_trainable, strict=True))
        others = [values[id(variable)] for variable in self._others]
        state = self._count_loss(
            state._replace(non_trainable=others, key=key, metrics=metrics), loss
        )
        return StepResult(gradients, state, keras_metrics.rows_of(inputs), trainable)

    def non_trainable(self, state: _State) -> Sequence[Tensor]:
        """The global ones come first."""
        return state.non_trainable

    def report(self, state: _State, examples: Tensor) -> Mapping[str, Sequence[Tensor | float]]:
        return self._metrics_by_name(state.metrics, state)


def _constants(variables: Sequence[Weight]) -> list[Tensor]:
    with tf.init_scope():
        arrays = [variable.numpy() for variable in variables]
    return list(map(tf.constant, arrays))
