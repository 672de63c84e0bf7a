"""Where Keras's random numbers come from. Misread, they would be the same for every client."""

import importlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.typing import Variable

_state = PrivateModule("keras.src.backend.common.global_state")

KERAS_SEED = "seed_generator_state"
"""The name of the variable of a `keras.random.SeedGenerator`."""


def keras_global_seed() -> Any:
    """The TensorFlow variable behind `keras.random` in this thread, once there is one."""
    seed_generators.require()
    generator = _state.get_global_attribute("global_seed_generator")
    return None if generator is None else generator.state._value


def keras_is_making_seeded_generator() -> bool:
    """Whether the variable being made is that of a `SeedGenerator` which was given a seed."""
    seed_generators.require()
    scopes = _state.get_global_attribute("name_scope_stack")
    return bool(scopes) and getattr(scopes[-1].caller, "_initial_seed", None) is not None


@assumption("how Keras keeps the state of its random generators")
def seed_generators() -> bool:
    keras, made = importlib.import_module("keras"), []

    def note(create: Callable[..., Any], **options: Any) -> Any:
        made.append((options.get("name"), keras_is_making_seeded_generator()))
        return create(**options)

    # An unseeded generator takes its seed from Python's.
    before = random.getstate()
    try:
        with tf.variable_creator_scope(note):
            layer = keras.layers.Dropout(0.5, seed=1, dtype="float32")
            keras.random.uniform([1])
    finally:
        random.setstate(before)
    (state,) = layer.variables
    return (
        made == [(KERAS_SEED, True), (KERAS_SEED, False)]
        and state.name == KERAS_SEED
        and state.value.name.rpartition("/")[2].startswith(KERAS_SEED)
        and _follows(state.value, lambda: layer.call(tf.ones([64]), training=True))
        and _follows(keras_global_seed(), lambda: keras.random.uniform([64]))
    )


def _follows(state: Variable, draw: Callable[[], Any]) -> bool:
    """Whether the draws depend on this variable alone, and advance it."""
    state.assign(tf.constant([7, 0], tf.int64))
    first, second = draw(), draw()
    state.assign(tf.constant([7, 0], tf.int64))
    return np.array_equal(first, draw()) and not np.array_equal(first, second)
