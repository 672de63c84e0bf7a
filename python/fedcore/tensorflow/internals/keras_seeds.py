"""Where Keras's random numbers come from. Misread, they would be the same for every client."""

import contextlib
import functools
import importlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.tensorflow.internals import patches
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption

_state = PrivateModule("keras.src.backend.common.global_state")
_backend_2 = PrivateModule("tf_keras.src.backend")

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


def _follows(state: Any, draw: Callable[[], Any]) -> bool:
    """Whether the draws depend on this variable alone, and advance it."""
    state.assign(tf.constant([7, 0], tf.int64))
    first, second = draw(), draw()
    state.assign(tf.constant([7, 0], tf.int64))
    return np.array_equal(first, draw()) and not np.array_equal(first, second)


@contextlib.contextmanager
def keras_2_seeds_from(layers: Iterable[Any], draw: Callable[[int], Any]) -> Iterator[None]:
    """For a while, these layers use stateless random ops, seeded by `draw(the layer's seed)`.

    A computation that draws through Keras 2 requires the check.
    """
    with contextlib.ExitStack() as changes:
        for layer in layers:
            generator = vars(layer).get("_random_generator")
            if generator is not None and keras_2_generators.holds():
                seed = functools.partial(draw, getattr(layer, "seed", None) or 0)
                stateless = {"_rng_type": generator.RNG_STATELESS, "_built": True}
                changes.enter_context(
                    patches.attributes_replaced(
                        generator, make_seed_for_stateless_op=seed, **stateless
                    )
                )
        yield


@contextlib.contextmanager
def avoiding_keras_2_generators(applies: Callable[[], bool]) -> Iterator[None]:
    """Layers that are built while `applies()` get random ops, in place of a `Generator`."""
    with contextlib.ExitStack() as changes:
        if keras_2_generators.holds():
            wrap = functools.partial(_avoiding_generators, applies)
            changes.enter_context(patches.wrapped(_backend_2.RandomGenerator, "_maybe_init", wrap))
        yield


def _avoiding_generators(applies: Callable[[], bool], initialize: Any) -> Callable[[Any], None]:
    @functools.wraps(initialize)
    def wrapper(generator: Any) -> None:
        if not generator._built and generator._rng_type == generator.RNG_STATEFUL and applies():
            generator._rng_type = generator.RNG_LEGACY_STATEFUL
        initialize(generator)

    return wrapper


@assumption("how Keras 2 seeds its random layers")
def keras_2_generators() -> bool:
    layers = importlib.import_module("tf_keras").layers
    layer = layers.Dropout(0.5, seed=1, rng_type="stateful", name="probe", dtype="float32")
    generator, ones, seed = layer._random_generator, tf.ones([64]), tf.constant([7, 0], tf.int64)
    with keras_2_seeds_from([layer], lambda _: seed):
        is_seeded = np.array_equal(layer.call(ones, True), layer.call(ones, True))
    # On one object, since the class may be in use.
    avoiding = _avoiding_generators(lambda: True, _backend_2.RandomGenerator._maybe_init)
    with patches.attributes_replaced(generator, _maybe_init=lambda: avoiding(generator)):
        layer.build([64])
        with tf.Graph().as_default() as graph:
            layer.call(tf.ones([64]), True)
    return is_seeded and any(op.type == "RandomUniform" for op in graph.get_operations())
