"""Keras 3's `StatelessScope`, for the plain `tf.Variable`s of Keras 2 as well.

TensorFlow has no hook for this, so the methods that read and assign a variable are wrapped, once,
when Keras 2 first needs it. They act only in a thread that is tracing inside such a scope.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from fedcore.keras import versions
from fedcore.tensorflow.internals import graphs, patches
from fedcore.tensorflow.internals.assumptions import assumption


class _Thread(threading.local):
    scope: "StatelessScope | None" = None


_thread = _Thread()


class StatelessScope(keras.StatelessScope):
    """Inside it, values stand in for variables, and assignments only change those values."""

    def __init__(
        self, pairs: Iterable[tuple[Any, Any]] = (), *, for_keras_2: bool = False, **options: bool
    ) -> None:
        keras_scopes.require()
        pairs = list(pairs)
        super().__init__([pair for pair in pairs if isinstance(pair[0], keras.Variable)], **options)
        self._for_keras_2 = for_keras_2
        for variable, value in pairs:
            if not isinstance(variable, keras.Variable):
                variable = versions.value_of(variable)
                super().add_update((variable, _fitted(value, variable)))

    def __enter__(self) -> "StatelessScope":
        self._exits = contextlib.ExitStack()
        if self._for_keras_2:
            # Eager ops read a variable without calling any of its methods.
            if tf.executing_eagerly():
                raise RuntimeError(
                    "A Keras 2 model or metric is a pure function only inside a tf.function. Turn "
                    "tf.config.run_functions_eagerly off."
                )
            wrapped_variables.require()
            self._exits.enter_context(graphs.autograph_enabled())
            self._exits.callback(setattr, _thread, "scope", _thread.scope)
            _thread.scope = self
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._exits.close()
        super().__exit__(*error)


@assumption("how Keras's variables and layers consult a StatelessScope")
def keras_scopes() -> bool:
    asked: list[Any] = []

    class Watching(StatelessScope):
        def get_current_value(self, variable: Any) -> Any:
            asked.append(variable)
            return super().get_current_value(variable)

        def add_update(self, update: Any) -> None:
            super().add_update((update[0], 10 * update[1]))

    variable, layer = keras.Variable(1, dtype="int64"), keras.layers.Identity()
    with Watching([(variable, 2)], collect_losses=True, initialize_variables=False):
        variable.assign(3 + variable.value)
        inside = int(variable.value)
        layer.add_loss(tf.constant(1.0))
        losses = len(layer.losses)
    return bool(asked) and (inside, losses, int(variable.value), layer.losses) == (50, 1, 1, [])


def _fitted(value: Any, variable: Any) -> Any:
    if not tf.is_tensor(value):
        value = tf.convert_to_tensor(value, variable.dtype)
    tensor = tf.cast(tf.convert_to_tensor(value), variable.dtype)
    if not tensor.shape.is_compatible_with(variable.shape):
        raise ValueError(
            f"{variable.name}: expected the shape {variable.shape}, found {tensor.shape}."
        )
    return tensor if tensor.shape == variable.shape else tf.ensure_shape(tensor, variable.shape)


def _scope() -> StatelessScope | None:
    """None while a layer is built, which Keras 2 does eagerly."""
    return None if _thread.scope is None or tf.executing_eagerly() else _thread.scope


def _reading(read: Callable[..., Any]) -> Callable[[Any], Any]:
    def wrap(own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def method(variable: Any, *args: Any, **kwargs: Any) -> Any:
            scope = _scope()
            value = None if scope is None else scope.get_current_value(variable)
            return own(variable, *args, **kwargs) if value is None else read(value, *args, **kwargs)

        return method

    return wrap


def _assigning(combine: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    def wrap(own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def method(variable: Any, *args: Any, **kwargs: Any) -> Any:
            if (scope := _scope()) is None:
                return own(variable, *args, **kwargs)
            given = args[0] if args else kwargs.get("value", kwargs.get("delta"))
            new = _fitted(combine(variable, tf.convert_to_tensor(given, variable.dtype)), variable)
            scope.add_update((variable, new))
            return new

        return method

    return wrap


# Any other use of a variable reaches the real one, which its graph then shows.
_WRAPPERS = {
    # It is behind every whole read.
    "_read_variable_op": _reading(lambda value, *_, **__: value),
    "sparse_read": _reading(lambda value, indices, name=None: tf.gather(value, indices)),
    "gather_nd": _reading(lambda value, indices, name=None: tf.gather_nd(value, indices)),
    "assign": _assigning(lambda _, value: value),
    "assign_add": _assigning(tf.add),
    "assign_sub": _assigning(tf.subtract),
}


@assumption("the methods that read and assign a tf.Variable")
def wrapped_variables() -> bool:
    """Wraps them too, since nothing else may use a wrapper that has not been tried."""
    variable = tf.Variable([0])
    for name, wrap in _WRAPPERS.items():
        owner = next(kind for kind in type(variable).__mro__ if name in vars(kind))
        patches.wrap_once(owner, name, wrap)

    def use() -> Any:
        with StatelessScope([(variable, [1])], for_keras_2=True, initialize_variables=False):
            variable.assign(variable * 5)
            variable.assign_add([3])
            variable.assign_sub([1])
            return tf.gather(variable, 0) + tf.gather_nd(variable, [0])

    traced = tf.function(use, autograph=False).get_concrete_function()
    return not traced.captured_inputs and int(traced()) == 14
