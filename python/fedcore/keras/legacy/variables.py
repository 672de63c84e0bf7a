"""Makes the plain `tf.Variable`s of Keras 2 consult a `StatelessScope`.

TensorFlow has no hook for this, so the methods that read and assign a variable are wrapped, once,
when Keras 2 first needs it. They act only in a thread that is tracing inside such a scope.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import tensorflow as tf

from fedcore.keras.stateless import StatelessScope, fitted
from fedcore.keras.typing import PlainVariable
from fedcore.learning.frameworks import Function
from fedcore.tensorflow.internals import graphs, patches
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.typing import Tensor


class _Thread(threading.local):
    scope: StatelessScope | None = None


_thread = _Thread()


@contextlib.contextmanager
def consulting(scope: StatelessScope) -> Iterator[None]:
    # Eager ops read a variable without calling any of its methods.
    if tf.executing_eagerly():
        raise RuntimeError(
            "A Keras 2 model or metric is a pure function only inside a tf.function. Turn "
            "tf.config.run_functions_eagerly off."
        )
    wrapped_variables.require()
    outer, _thread.scope = _thread.scope, scope
    try:
        with graphs.autograph_enabled():
            yield
    finally:
        _thread.scope = outer


def _scope() -> StatelessScope | None:
    """None while a layer is built, which Keras 2 does eagerly."""
    return None if _thread.scope is None or tf.executing_eagerly() else _thread.scope


def _read_wrapper(read: Callable[..., Tensor]) -> Callable[[Function], Function]:
    def wrap(own: Function) -> Function:
        @functools.wraps(own)
        def method(variable: PlainVariable, *args: object, **kwargs: object) -> object:
            scope = _scope()
            value = None if scope is None else scope.get_current_value(variable)
            return own(variable, *args, **kwargs) if value is None else read(value, *args, **kwargs)

        return method

    return wrap


def _assign_wrapper(
    combine: Callable[[PlainVariable, Tensor], Tensor],
) -> Callable[[Function], Function]:
    def wrap(own: Function) -> Function:
        @functools.wraps(own)
        def method(variable: PlainVariable, *args: object, **kwargs: object) -> object:
            if (scope := _scope()) is None:
                return own(variable, *args, **kwargs)
            given = args[0] if args else kwargs.get("value", kwargs.get("delta"))
            new = fitted(combine(variable, tf.convert_to_tensor(given, variable.dtype)), variable)
            scope.add_update((variable, new))
            return new

        return method

    return wrap


# Any other use of a variable reaches the real one, which its graph then shows.
_WRAPPERS = {
    # It is behind every whole read.
    "_read_variable_op": _read_wrapper(lambda value, *_, **__: value),
    "sparse_read": _read_wrapper(lambda value, indices, name=None: tf.gather(value, indices)),
    "gather_nd": _read_wrapper(lambda value, indices, name=None: tf.gather_nd(value, indices)),
    "assign": _assign_wrapper(lambda _, value: value),
    "assign_add": _assign_wrapper(tf.add),
    "assign_sub": _assign_wrapper(tf.subtract),
}


@assumption("the methods that read and assign a tf.Variable")
def wrapped_variables() -> bool:
    """Wraps them too, since nothing else may use a wrapper that has not been tried."""
    variable = tf.Variable([0])
    for name, wrap in _WRAPPERS.items():
        owner = next(kind for kind in type(variable).__mro__ if name in vars(kind))
        patches.wrap_once(owner, name, wrap)

    def use() -> Tensor:
        scope = StatelessScope([(variable, [1])], initialize_variables=False)
        with consulting(scope), scope:
            variable.assign(variable * 5)
            variable.assign_add([3])
            variable.assign_sub([1])
            return tf.gather(variable, 0) + tf.gather_nd(variable, [0])

    traced = tf.function(use, autograph=False).get_concrete_function()
    return not traced.captured_inputs and int(traced()) == 14
