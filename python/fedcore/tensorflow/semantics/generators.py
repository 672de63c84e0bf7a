"""The variables behind Keras's and TensorFlow's random generators, inside a local computation."""

import contextlib
import weakref
from collections.abc import Callable

import tensorflow as tf

from fedcore.tensorflow.internals.keras_seeds import KERAS_SEED, keras_global_seed
from fedcore.tensorflow.typing import Tensor, Variable

# By the ids of their handles.
_fixed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def keep_seed(variable: Variable) -> None:
    """Makes every call start this generator from its first state, and not from a random one."""
    _fixed[id(variable.handle)] = variable.handle


def is_keras(variable: Variable) -> bool:
    """Whether a TensorFlow variable is the state of one of Keras's generators."""
    return variable.name.rpartition("/")[2].startswith(KERAS_SEED)


def first_state(variable: Variable, is_made_inside: bool) -> Callable[[], Tensor] | None:
    """For the state of a generator that needs one, a function that draws a state for a call."""
    if is_keras(variable):
        is_unseeded = is_made_inside and id(variable.handle) not in _fixed
        if is_unseeded or variable is keras_global_seed():
            return lambda: _draw(variable, 2**30, None)
    elif variable is _global_state(variable):
        # Its user may have seeded it, so the draws follow from it, whatever the global seed.
        with tf.init_scope():
            seed = int(tf.random.get_global_generator().uniform([], 1, 2**31, tf.int64))
        return lambda: _draw(variable, 2**62, seed)
    return None


def _global_state(like: Variable) -> Variable | None:
    # Asking makes the generator, which is refused once ops have to be deterministic.
    if "StateVar" in like.name:
        with contextlib.suppress(RuntimeError):
            return tf.random.get_global_generator().state
    return None


def _draw(variable: Variable, limit: int, seed: int | None) -> Tensor:
    return tf.random.uniform(variable.shape, 0, limit, variable.dtype, seed)
