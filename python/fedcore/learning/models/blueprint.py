"""Learns what the algorithms need to know of a `model_fn`, from a call of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcore.learning.models import visits
from fedcore.learning.models.functional import FunctionalModel
from fedcore.learning.models.keras_model import KerasModel
from fedcore.learning.models.keras_visit import KerasVisit
from fedcore.learning.models.variable import VariableModel
from fedcore.learning.models.weights import ModelWeights, type_of
from fedcore.tensorflow import computation
from fedcore.types import SequenceType
from fedcore.types.nests import Where


@dataclasses.dataclass(frozen=True)
class Blueprint:
    weights_type: Any
    input_spec: Any
    finalizers: Any
    # Both are called while a computation is traced.
    first_weights: Callable[[], ModelWeights]
    visit: Callable[[ModelWeights], visits.Visit]
    is_functional: bool = False
    keras_weights: Sequence[Any] = ()

    @property
    def data_type(self) -> SequenceType:
        return SequenceType(self.input_spec)

    def initializer(self) -> Any:
        @computation
        def initial_model_weights() -> ModelWeights:
            return self.first_weights()

        return initial_model_weights


def blueprint_of(model_fn: Any, argument: str = "model_fn") -> Blueprint:
    with tf.init_scope():
        if isinstance(model_fn, FunctionalModel):
            return _of_functional(model_fn)
        if not callable(model_fn) or isinstance(model_fn, keras.Model):
            raise Where(argument).mismatch(
                "a function that returns a VariableModel, or a FunctionalModel",
                repr(model_fn),
                "For a Keras model, pass lambda: from_keras_model(...).",
            )
        model = model_fn()
        if isinstance(model, KerasModel):
            return _of_keras(model, model_fn)
        if not isinstance(model, VariableModel):
            advice = "Wrap it with from_keras_model." if isinstance(model, keras.Model) else ""
            raise Where(f"{argument}, result").mismatch("a VariableModel", repr(model), advice)
        return Blueprint(
            type_of(ModelWeights.from_model(model)),
            model.input_spec,
            model.metric_finalizers(),
            lambda: ModelWeights.from_model(model_fn()),
            functools.partial(visits.VariableVisit, model_fn),
        )


def _of_functional(model: FunctionalModel) -> Blueprint:
    weights = visits.functional_weights(model)
    return Blueprint(
        type_of(weights),
        model.input_spec,
        tf.function(model.finalize_metrics),
        lambda: weights,
        functools.partial(visits.FunctionalVisit, model),
        is_functional=True,
    )


def _of_keras(model: KerasModel, model_fn: Callable[[], Any]) -> Blueprint:
    weights = tf.nest.map_structure(tf.convert_to_tensor, ModelWeights.from_model(model))
    seed_states = [variable.numpy() for variable in model.network.seeds]

    def new_model() -> Any:
        made = model_fn()
        if made.network.model is model.network.model:
            raise ValueError(
                f"model_fn: expected a new Keras model from each call, found the same one. The "
                f"model {model.network.obstacle}, so each client needs its own. Build it inside "
                "model_fn, or use keras.models.clone_model there."
            )
        return made

    def visit(weights: ModelWeights) -> visits.Visit:
        if model.network.obstacle:
            return visits.VariableVisit(new_model, weights)
        return KerasVisit(model, seed_states, weights)

    return Blueprint(
        type_of(weights),
        model.input_spec,
        model.metric_finalizers(),
        lambda: weights,
        visit,
        keras_weights=model.network.trainable,
    )
