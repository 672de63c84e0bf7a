"""Makes whatever a user gives as an optimizer, Keras's included, into a pure step."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from fedcore.learning.optimizers import base
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY, Optimizer
from fedcore.learning.optimizers.rules import Rule
from fedcore.tensorflow import private
from fedcore.types.nests import Where

Step: TypeAlias = Callable[[Any, Any, Any], tuple[Any, Any]]


def as_optimizer(
    given: Any, argument: str, keras_weights: Sequence[Any] = ()
) -> Optimizer[Any, Any, Any]:
    """`keras_weights` lend their paths and constraints to a Keras optimizer."""
    made = given
    if callable(given):
        with tf.init_scope():
            made = given()
            if isinstance(made, keras.Optimizer) and given() is not made:
                return _KerasOptimizer(given, argument, keras_weights)
    if isinstance(made, keras.Optimizer):
        return _KerasOptimizer(_copier(made, argument), argument, keras_weights)
    if isinstance(made, Optimizer):
        return made
    expected = "a fedcore or Keras optimizer, or a function that returns one"
    raise Where(argument).mismatch(expected, repr(made))


def step_of(optimizer: Optimizer[Any, Any, Any], specs: Any) -> Step:
    """`optimizer.next` for the computation being traced. Call it outside any loop or branch."""
    if isinstance(optimizer, _KerasOptimizer):
        return optimizer.step_with_new_variables(specs)
    # A user's optimizer may need AutoGraph, which TFF gives it.
    return optimizer.next if isinstance(optimizer, Rule) else tf.function(optimizer.next)


def _copier(original: Any, argument: str) -> Callable[[], Any]:
    """Makes unused optimizers with the settings of `original`, which is left as it is."""
    try:
        with tf.init_scope():
            config = original.get_config()
            type(original).from_config(dict(config))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise TypeError(
            f"{argument}: this {type(original).__name__} cannot be copied through its config. "
            "Pass a function that makes a new one."
        ) from error
    # Keras leaves these out of the config, and offers no other way to read them.
    pattern, _ = private.weight_decay_exclusions(original)
    _refuse_listed_variables(original, argument)

    def copy() -> Any:
        optimizer = type(original).from_config(dict(config))
        if pattern is not None:
            optimizer.exclude_from_weight_decay(var_names=[pattern])
        return optimizer

    return copy


def _refuse_listed_variables(optimizer: Any, argument: str) -> None:
    if private.weight_decay_exclusions(optimizer)[1]:
        raise ValueError(
            f"{argument}: exclude_from_weight_decay(var_list=...) names the variables of one "
            "model, but each client trains a copy. Use var_names."
        )


class _KerasOptimizer(Optimizer[Any, Any, Any]):
    """Keras's optimizers have no stateless step on TensorFlow, so each step loads variables.

    The state is the optimizer's variables, with a constant learning rate under its own name.
    """

    def __init__(self, make: Callable[[], Any], argument: str, weights: Sequence[Any]) -> None:
        self._make = make
        self._argument = argument
        self._traits = [(weight.path, weight.constraint) for weight in weights]

    def _built(self, specs: Any) -> tuple[Any, list[Any], Any]:
        """A new optimizer, the variables that it trains, and its own in the form of a state."""
        flat = tf.nest.flatten(specs)
        traits = self._traits or [(f"weight_{index}", None) for index in range(len(flat))]
        weights = [_variable(spec, *trait) for spec, trait in zip(flat, traits, strict=True)]
        optimizer = self._make()
        _refuse_listed_variables(optimizer, self._argument)
        optimizer.build(weights)
        rate = optimizer.learning_rate
        state: Any = collections.OrderedDict()
        if any(variable is rate for variable in optimizer.variables):
            state[LEARNING_RATE_KEY] = rate
        state["variables"] = [variable for variable in optimizer.variables if variable is not rate]
        return optimizer, weights, state

    def initialize(self, specs: Any) -> Any:
        with tf.init_scope():
            return _read(self._built(specs)[2])

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        return self.step_with_new_variables(weights)(state, weights, gradients)

    def step_with_new_variables(self, specs: Any) -> Step:
        optimizer, variables, own = self._built(specs)

        def step(state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
            targets, values = tf.nest.flatten((own, variables)), tf.nest.flatten((state, weights))
            for variable, value in zip(targets, values, strict=True):
                variable.assign(value)
            dense = tf.nest.flatten(base.handle_indexed_slices_gradients(gradients))
            # `apply` divides by the loss scale, if the optimizer has one.
            scaled = [None if g is None else optimizer.scale_loss(g) for g in dense]
            optimizer.apply(scaled, variables)
            return _read(own), tf.nest.pack_sequence_as(weights, _read(variables))

        return step

    def get_hparams(self, state: Any) -> Any:
        return collections.OrderedDict(item for item in state.items() if item[0] != "variables")

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return collections.OrderedDict({**state, **hparams})


def _variable(spec: Any, path: str, constraint: Any) -> Any:
    *layers, name = path.split("/")
    with contextlib.ExitStack() as scopes:
        for layer in layers:
            scopes.enter_context(keras.name_scope(layer))
        variable = keras.Variable("zeros", tuple(spec.shape), spec.dtype.name, name=name)
    variable.constraint = constraint
    return variable


def _read(variables: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, variables)
