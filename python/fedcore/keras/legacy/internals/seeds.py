"""Where Keras 2's random numbers come from. Misread, all clients would draw the same."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.keras.typing import Layer
from fedcore.tensorflow.internals import patches
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.typing import Tensor

_backend = PrivateModule("tf_keras.src.backend")


@contextlib.contextmanager
def seeds_from(layers: Iterable[Layer], draw: Callable[[int], Tensor]) -> Iterator[None]:
    """For a while, these layers use stateless random ops, seeded by `draw(the layer's seed)`.

    A computation that draws through Keras 2 requires the check.
    """
    with contextlib.ExitStack() as changes:
        for layer in layers:
            generator = vars(layer).get("_random_generator")
            if generator is not None and random_generators.holds():
                seed = functools.partial(draw, getattr(layer, "seed", None) or 0)
                stateless = {"_rng_type": generator.RNG_STATELESS, "_built": True}
                changes.enter_context(
                    patches.attributes_replaced(
                        generator, make_seed_for_stateless_op=seed, **stateless
                    )
                )
        yield


@contextlib.contextmanager
def without_generators(applies: Callable[[], bool]) -> Iterator[None]:
    """Layers that are built while `applies()` get random ops, in place of a `Generator`."""
    with contextlib.ExitStack() as changes:
        if random_generators.holds():
            wrap = functools.partial(_avoiding_generators, applies)
            changes.enter_context(patches.wrapped(_backend.RandomGenerator, "_maybe_init", wrap))
        yield


def _avoiding_generators(
    applies: Callable[[], bool], initialize: Callable[[Any], None]
) -> Callable[[Any], None]:
    @functools.wraps(initialize)
    def wrapper(generator: Any) -> None:
        if not generator._built and generator._rng_type == generator.RNG_STATEFUL and applies():
            generator._rng_type = generator.RNG_LEGACY_STATEFUL
        initialize(generator)

    return wrapper


@assumption("how Keras 2 seeds its random layers")
def random_generators() -> bool:
    layers = importlib.import_module("tf_keras").layers
    layer = layers.Dropout(0.5, seed=1, rng_type="stateful", name="probe", dtype="float32")
    generator, ones, seed = layer._random_generator, tf.ones([64]), tf.constant([7, 0], tf.int64)
    with seeds_from([layer], lambda _: seed):
        is_seeded = np.array_equal(layer.call(ones, True), layer.call(ones, True))
    # On one object, since the class may be in use.
    avoiding = _avoiding_generators(lambda: True, _backend.RandomGenerator._maybe_init)
    with patches.attributes_replaced(generator, _maybe_init=lambda: avoiding(generator)):
        layer.build([64])
        with tf.Graph().as_default() as graph:
            layer.call(tf.ones([64]), True)
    return is_seeded and any(op.type == "RandomUniform" for op in graph.get_operations())
