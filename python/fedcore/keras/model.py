"""A `model_fn` or a `FunctionalModel` as the algorithms' `Model`."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore import structure
from fedcore.arrays import stacks
from fedcore.keras import versions
from fedcore.keras.clients import client_models, loops
from fedcore.keras.clients.client_models import ClientModel
from fedcore.keras.clients.pure_network import KerasClientModel
from fedcore.keras.framework import TensorFlow
from fedcore.keras.functions import with_autograph
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.models.functional import FunctionalModel
from fedcore.keras.models.layered import LayeredModel
from fedcore.keras.models.variable import VariableModel
from fedcore.keras.models.weights import assign_weights as assign_weights
from fedcore.keras.models.weights import type_of
from fedcore.keras.models.weights import weights_of as weights_of
from fedcore.keras.networks.model import KerasModel
from fedcore.keras.optimizers import adapting, stepping
from fedcore.keras.optimizers.traits import Traits, by_field, overwritten_among
from fedcore.keras.typing import Weight
from fedcore.learning.metrics.signatures import Finalizers
from fedcore.learning.model import (
    AnyOptimizer,
    Batches,
    ClientOptimizer,
    Hparams,
    Model,
    Tally,
    Tensor,
)
from fedcore.learning.models.weights import ModelWeights
from fedcore.tensorflow import computation
from fedcore.tracing.computation import Computation
from fedcore.types import SequenceType, Type
from fedcore.types.nests import Where


@dataclasses.dataclass(eq=False)
class TensorFlowModel(TensorFlow, Model):
    weights_type: Type
    data_type: SequenceType
    finalizers: Finalizers
    # Both are called while a computation is traced.
    make_weights: Callable[[], ModelWeights]
    at_client: Callable[[ModelWeights], ClientModel]
    traits: Sequence[Traits]
    is_mixed_float16: bool = False
    statistics: Sequence[int] = ()
    possible_statistics: Sequence[int] | None = None
    keeps_hparams: bool = True
    # Those of the non-trainable weights, if they are variables.
    other_paths: Sequence[str] = ()
    label_position = 1

    def __post_init__(self) -> None:
        self.overwritten = overwritten_among(self.traits)
        has_constraints = any(item.constraint is not None for item in self.traits)
        self.constrains_steps = has_constraints or bool(self.overwritten)

    def paths(self) -> list[str]:
        named = [*(item.path for item in self.traits), *self.other_paths]
        return [own or plain for own, plain in itertools.zip_longest(named, super().paths())]

    def first_weights(self) -> ModelWeights:
        return self.make_weights()

    def computation(self, client_fn: Callable[..., Any], *types: object) -> Computation:
        return computation(client_fn, *types)

    def client_optimizer(self, given: object, argument: str) -> ClientOptimizer:
        return adapting.for_clients(given, argument, self.traits)

    def train(
        self,
        weights: ModelWeights,
        data: Batches,
        optimizer: ClientOptimizer,
        hparams: Hparams,
        proximal_strength: float = 0.0,
        correction: Sequence[Tensor] | None = None,
    ) -> tuple[list[Tensor], Tally]:
        client, data = self.begin(weights, data)
        start, terms = structure.flatten(weights.trainable), (proximal_strength, correction)
        last, progress = loops.descend(
            client, start, self.traits, data, optimizer, hparams, self.is_mixed_float16, *terms
        )
        return stacks.map_tensors(operator.sub, start, last), self._tally(client, progress)

    def gradient(
        self, weights: ModelWeights, data: Batches, optimizer: AnyOptimizer
    ) -> tuple[list[Tensor], Tally]:
        (client, data), flat = self.begin(weights, data), structure.flatten(weights.trainable)
        loss_scale = stepping.first_loss_scale(optimizer, self.is_mixed_float16)
        gradient, progress = loops.mean_gradient(client, flat, self.traits, data, loss_scale)
        return gradient, self._tally(client, progress)

    def evaluate(self, weights: ModelWeights, data: Batches) -> Tally:
        client, data = self.begin(weights, data)
        state, examples, batches = loops.evaluate(
            client, structure.flatten(weights.trainable), data
        )
        return Tally(examples, batches, client.report(state, examples), {})

    def begin(self, weights: ModelWeights, data: Batches) -> tuple[ClientModel, Batches]:
        """A client's model, and the data for it to pass over."""
        return self.at_client(weights), data

    def _tally(self, client: ClientModel, progress: loops.Progress) -> Tally:
        state, examples, batches = progress
        places = self.possible_statistics or self.statistics
        fixed = client.non_trainable(state) if places else ()
        metrics = client.report(state, examples)
        return Tally(examples, batches, metrics, {place: fixed[place] for place in places})


def framework_for(trainable_type: Type | None) -> TensorFlow:
    """For weights of which no more than a type is known."""
    return TensorFlow(() if trainable_type is None else by_field(trainable_type))


def model_of(model_fn: Any, model: object) -> TensorFlowModel:
    """`model` is what `model_fn` returned, or else is `model_fn` itself."""
    with tf.init_scope(), pointing_to_keras_2():
        if isinstance(model, FunctionalModel):
            return _of_functional(model)
        if model is model_fn:
            raise Where("model_fn").mismatch(
                "a function that returns a VariableModel, or a FunctionalModel",
                repr(model_fn),
                "For a Keras model, pass lambda: from_keras_model(...).",
            )
        if isinstance(model, KerasModel):
            return _of_keras(model, model_fn)
        if not isinstance(model, VariableModel):
            advice = "Wrap it with from_keras_model." if versions.is_model(model) else ""
            raise Where("model_fn, result").mismatch("a VariableModel", repr(model), advice)
        fixed = structure.flatten(model.non_trainable_variables)
        return TensorFlowModel(
            type_of(weights_of(model)),
            SequenceType(model.input_spec),
            model.metric_finalizers(),
            lambda: weights_of(model_fn()),
            functools.partial(client_models.VariableClientModel, model_fn),
            [Traits.of(variable) for variable in structure.flatten(model.trainable_variables)],
            statistics=named_statistics(fixed),
            possible_statistics=floats_among(fixed),
            other_paths=list(map(versions.path_of, fixed)),
        )


def floats_among(variables: Sequence[Weight]) -> list[int]:
    return [i for i, variable in enumerate(variables) if tf.as_dtype(variable.dtype).is_floating]


def named_statistics(variables: Sequence[Weight]) -> list[int]:
    """The places of those that are named as BatchNormalization's are, such as `moving_mean`."""
    names = (versions.path_of(variable).rpartition("/")[2] for variable in variables)
    moving = {i for i, name in enumerate(names) if name.startswith(("moving_", "renorm_"))}
    return [place for place in floats_among(variables) if place in moving]


def _of_functional(model: FunctionalModel) -> TensorFlowModel:
    weights = client_models.functional_weights(model)
    plain = TensorFlowModel(
        type_of(weights),
        SequenceType(model.input_spec),
        with_autograph(model.finalize_metrics),
        lambda: weights,
        functools.partial(client_models.FunctionalClientModel, model),
        by_field(type_of(weights.trainable)),
        # As in TFF.
        keeps_hparams=False,
    )
    if not isinstance(model, LayeredModel):
        return plain
    return dataclasses.replace(
        plain,
        traits=model.traits,
        is_mixed_float16=model.is_mixed_float16,
        statistics=model.statistics,
    )


def _of_keras(model: KerasModel, model_fn: Callable[[], KerasModel]) -> TensorFlowModel:
    weights = structure.map_structure(tf.convert_to_tensor, ModelWeights.from_model(model))
    seed_states = [variable.numpy() for variable in model.network.seeds]

    def new_model() -> KerasModel:
        made = model_fn()
        if made.network.model is model.network.model:
            raise ValueError(
                f"model_fn: expected a new Keras model from each call, found the same one. The "
                f"model {model.network.impurity}, so each client needs its own. Build it inside "
                "model_fn, or use keras.models.clone_model there."
            )
        for metric in made.own_metrics.values():
            keras_metrics.restart(metric)
        return made

    def at_client(weights: ModelWeights) -> ClientModel:
        if model.network.impurity:
            return client_models.VariableClientModel(new_model, weights)
        return KerasClientModel(model, seed_states, weights)

    return TensorFlowModel(
        type_of(weights),
        SequenceType(model.input_spec),
        model.metric_finalizers(),
        lambda: weights,
        at_client,
        list(map(Traits.of, model.network.trainable)),
        is_mixed_float16=model.network.is_mixed_float16,
        statistics=model.network.statistics,
        other_paths=list(map(versions.path_of, model.network.non_trainable)),
    )
