"""Learns what the algorithms need to know of a `model_fn`, from a call of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore import structure
from fedcore.learning.functions import with_autograph
from fedcore.learning.metrics import keras_metrics
from fedcore.learning.models import client_models
from fedcore.learning.models.functional import FunctionalModel
from fedcore.learning.models.keras.client_model import KerasClientModel
from fedcore.learning.models.keras.model import KerasModel
from fedcore.learning.models.layered import LayeredModel
from fedcore.learning.models.variable import VariableModel
from fedcore.learning.models.weights import ModelWeights, traits_by_field, type_of
from fedcore.learning.optimizers.traits import Traits
from fedcore.tensorflow import computation, keras_versions
from fedcore.types import SequenceType
from fedcore.types.nests import Where


@dataclasses.dataclass(frozen=True)
class ModelDescription:
    weights_type: Any
    input_spec: Any
    finalizers: Any
    # Both are called while a computation is traced.
    first_weights: Callable[[], ModelWeights]
    at_client: Callable[[ModelWeights], client_models.ClientModel]
    # What a Keras optimizer would see of each of the flat trainable weights.
    keras_weights: Sequence[Traits]
    is_functional: bool = False
    is_mixed_float16: bool = False
    # The places, among the flat non-trainable weights, of those that training moves.
    statistics: Sequence[int] = ()
    # Those that a user may ask to have averaged, where fedcore cannot see which ones move.
    possible_statistics: Sequence[int] | None = None

    @property
    def data_type(self) -> SequenceType:
        return SequenceType(self.input_spec)

    def initializer(self) -> Any:
        @computation
        def initial_model_weights() -> ModelWeights:
            return self.first_weights()

        return initial_model_weights


def describe(model_fn: Any, argument: str = "model_fn") -> ModelDescription:
    with tf.init_scope(), keras_versions.pointing_to_keras_2():
        if isinstance(model_fn, FunctionalModel):
            return _of_functional(model_fn)
        if not callable(model_fn) or keras_versions.is_model(model_fn):
            raise Where(argument).mismatch(
                "a function that returns a VariableModel, or a FunctionalModel",
                repr(model_fn),
                "For a Keras model, pass lambda: from_keras_model(...).",
            )
        model = model_fn()
        if isinstance(model, KerasModel):
            return _of_keras(model, model_fn)
        if not isinstance(model, VariableModel):
            advice = "Wrap it with from_keras_model." if keras_versions.is_model(model) else ""
            raise Where(f"{argument}, result").mismatch("a VariableModel", repr(model), advice)
        fixed = structure.flatten(model.non_trainable_variables)
        return ModelDescription(
            type_of(ModelWeights.from_model(model)),
            model.input_spec,
            model.metric_finalizers(),
            lambda: ModelWeights.from_model(model_fn()),
            functools.partial(client_models.VariableClientModel, model_fn),
            [Traits.of(variable) for variable in structure.flatten(model.trainable_variables)],
            statistics=named_statistics(fixed),
            possible_statistics=floats_among(fixed),
        )


def floats_among(variables: Sequence[Any]) -> list[int]:
    return [i for i, variable in enumerate(variables) if tf.as_dtype(variable.dtype).is_floating]


def named_statistics(variables: Sequence[Any]) -> list[int]:
    """The places of those that are named as BatchNormalization's are, such as `moving_mean`."""
    names = (keras_versions.path_of(variable).rpartition("/")[2] for variable in variables)
    moving = {i for i, name in enumerate(names) if name.startswith(("moving_", "renorm_"))}
    return [place for place in floats_among(variables) if place in moving]


def _of_functional(model: FunctionalModel) -> ModelDescription:
    weights = client_models.functional_weights(model)
    description = ModelDescription(
        type_of(weights),
        model.input_spec,
        with_autograph(model.finalize_metrics),
        lambda: weights,
        functools.partial(client_models.FunctionalClientModel, model),
        traits_by_field(type_of(weights.trainable)),
        is_functional=True,
    )
    if not isinstance(model, LayeredModel):
        return description
    return dataclasses.replace(
        description,
        keras_weights=model.traits,
        is_mixed_float16=model.is_mixed_float16,
        statistics=model.statistics,
    )


def _of_keras(model: KerasModel, model_fn: Callable[[], Any]) -> ModelDescription:
    weights = structure.map_structure(tf.convert_to_tensor, ModelWeights.from_model(model))
    seed_states = [variable.numpy() for variable in model.network.seeds]

    def new_model() -> Any:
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

    def at_client(weights: ModelWeights) -> client_models.ClientModel:
        if model.network.impurity:
            return client_models.VariableClientModel(new_model, weights)
        return KerasClientModel(model, seed_states, weights)

    return ModelDescription(
        type_of(weights),
        model.input_spec,
        model.metric_finalizers(),
        lambda: weights,
        at_client,
        list(map(Traits.of, model.network.trainable)),
        is_mixed_float16=model.network.is_mixed_float16,
        statistics=model.network.statistics,
    )
