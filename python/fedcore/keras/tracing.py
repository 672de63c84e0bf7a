"""Lets Keras code in a local computation start its variables from the computation's tensors.

Keras 3 wants a Python float for a learning rate, and makes many variables outside any graph.
Keras 2's random layers may seed themselves once for all clients. A constructor gives no notice
before it runs, so one of each Keras is wrapped for the length of a trace, and then put back.
"""

import contextlib
import contextvars
import functools
import importlib
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from fedcore.keras.internals import callers
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.legacy.internals import seeds as legacy_seeds
from fedcore.keras.typing import Graph, StatefulOptimizer, Weight
from fedcore.tensorflow.internals import graphs, keras_seeds, patches
from fedcore.tensorflow.internals.assumptions import Assumption, assumption
from fedcore.tensorflow.typing import Tensor

_computation_graph: contextvars.ContextVar[Graph | None] = contextvars.ContextVar(
    "graph", default=None
)
_GENERATORS = {"keras": keras_seeds.seed_generators, "tf_keras": legacy_seeds.random_generators}


def backend_problem() -> str | None:
    """Why Keras cannot run in a computation, if it cannot."""
    # Keras loads only its settings if the backend that they ask for is not installed.
    config = getattr(sys.modules.get("keras"), "config", None)
    config = config or sys.modules.get("keras.src.backend.config")
    backend = config.backend() if config else os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend == "tensorflow":
        return None
    return (
        f"fedcore runs Keras on TensorFlow, but Keras's backend is {backend!r}. Set the "
        "environment variable KERAS_BACKEND=tensorflow before TensorFlow or Keras is imported."
    )


def import_keras() -> None:
    try:
        importlib.import_module("keras")
    except ImportError as error:
        if problem := backend_problem():
            raise ImportError(problem) from error
        raise


def require_backend() -> None:
    if problem := backend_problem():
        raise RuntimeError(problem)


@contextlib.contextmanager
def surrounded() -> Iterator[None]:
    """Surrounds the user's function, in the graph of its computation."""
    problem = backend_problem()
    graph = tf.compat.v1.get_default_graph()
    token = _computation_graph.set(graph)
    starting = tf.variable_creator_scope(functools.partial(_starting_from_tensors, graph))
    try:
        with pointing_to_keras_2(), starting, _wrapping_constructors(), _checking_draws():
            yield
    except Exception as error:
        if problem and _passed_through_keras(error):
            raise RuntimeError(problem) from error
        raise
    finally:
        _computation_graph.reset(token)


@contextlib.contextmanager
def _wrapping_constructors() -> Iterator[None]:
    with contextlib.ExitStack() as wrappers:
        if "keras" in sys.modules and not backend_problem():
            wrappers.enter_context(_taking_tensor_rates())
        if "tf_keras" in sys.modules:
            # A generator is seeded while it is traced, so all clients would draw the same numbers.
            wrappers.enter_context(legacy_seeds.without_generators(_is_tracing))
        yield


def _is_tracing() -> bool:
    return _computation_graph.get() is not None


@contextlib.contextmanager
def _checking_draws() -> Iterator[None]:
    """Refuses a function that draws from a generator which fedcore would not recognise."""
    needed: set[Assumption] = set()

    def wants(op: str) -> bool:
        if op == "RngReadAndSkip":
            needed.add(graphs.named_generator_state)
        return "Random" in op or op in ("RngReadAndSkip", "AssignVariableOp")

    def note(op: str, modules: set[str]) -> None:
        is_draw = op != "AssignVariableOp" or any("seed" in name for name in modules)
        for name in modules if is_draw and not any("initializers" in m for m in modules) else ():
            needed.add(_GENERATORS[name.partition(".")[0]])

    if not graphs.op_callbacks.holds():
        needed.add(graphs.named_generator_state)
        needed.update(check for name, check in _GENERATORS.items() if name in sys.modules)
    try:
        with callers.watching_keras(note, wants):
            yield
    finally:
        # Not from within Keras, which may catch the error or change its class.
        for check in needed:
            check.require()


def _starting_from_tensors(
    graph: Graph, create: Callable[..., Weight], **options: object
) -> Weight:
    """Keras makes variables eagerly, even those that start from the computation's tensors."""
    value: Any = options.get("initial_value")
    if not tf.executing_eagerly():
        return create(**options)
    if tf.is_symbolic_tensor(value) and value.graph is graph:
        options["initial_value"] = lambda: value
    else:
        # Eager code gives these errors when an initializer meets a tensor of a graph.
        with contextlib.suppress(*(TypeError, NotImplementedError) if callable(value) else ()):
            # If lifted, those of a model that is being wired up are refused by `tf.function`.
            return _create_unlifted(create, **options)
    with graph.as_default():
        return _create_unlifted(create, **options)


def _passed_through_keras(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("keras.") for frame, _ in frames)


class _Rate(float):
    """Passes Keras's check for a float, and then converts to the tensor."""

    tensor: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "_Rate":
        rate = cls(math.nan)
        rate.tensor = tensor
        return rate

    def __tf_tensor__(self, dtype: object = None, name: str | None = None) -> Tensor:
        return self.tensor if dtype is None else tf.cast(self.tensor, dtype)


def _taking_tensor_rates() -> contextlib.AbstractContextManager[None]:
    return patches.wrapped(sys.modules["keras"].Optimizer, "__init__", _with_tensor_rates)


def _with_tensor_rates(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def wrapper(optimizer: StatefulOptimizer, *args: object, **kwargs: object) -> None:
        if args:
            args = (_as_rate(args[0]), *args[1:])
        elif "learning_rate" in kwargs:
            kwargs["learning_rate"] = _as_rate(kwargs["learning_rate"])
        initialize(optimizer, *args, **kwargs)

    return tf.autograph.experimental.do_not_convert(wrapper)


def _as_rate(given: object) -> object:
    if not _is_tracing() or not isinstance(given, tf.Tensor):
        return given
    if not given.shape.is_compatible_with([]):
        raise ValueError(f"learning_rate: expected a scalar, found the shape {given.shape}.")
    tensor_rates.require()
    return _Rate.of(tf.ensure_shape(given, []))


@assumption("how a Keras optimizer keeps its learning rate")
def tensor_rates() -> bool:
    optimizer = sys.modules["keras"].optimizers.SGD(_Rate.of(tf.constant(0.25)))
    return float(optimizer.learning_rate.numpy()) == 0.25


def _create_unlifted(create: Callable[..., Weight], **options: object) -> Weight:
    return create(**{**options, "experimental_enable_variable_lifting": False})
