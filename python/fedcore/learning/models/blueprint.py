"""Learns what the algorithms need to know of a `model_fn`, from one call of it."""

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
            return _of_keras(model)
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


def _of_keras(model: KerasModel) -> Blueprint:
    weights = tf.nest.map_structure(tf.convert_to_tensor, ModelWeights.from_model(model))
    seed_states = [variable.numpy() for variable in model.network.seeds]
    return Blueprint(
        type_of(weights),
        model.input_spec,
        model.metric_finalizers(),
        lambda: weights,
        functools.partial(KerasVisit, model, seed_states),
        keras_weights=model.network.trainable,
    )
