"""What models need around `tf.function`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

from fedcore import structure
from fedcore.keras.typing import Graph, Nest
from fedcore.tensorflow.internals import graphs
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.typing import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def unconverted(function: _Function) -> _Function:
    """Keeps out the AutoGraph of a user's `tf.function`, which is slow and fails on `structure`."""
    return tf.autograph.experimental.do_not_convert(function)


class InlinedFunction(type(tf.function(lambda: None))):  # type: ignore[misc]
    """A `tf.function`, to trace or to save, whose calls just run its Python.

    A graph of its own would cost a trace, refuse some containers, and hide Keras's masks and
    logits from a loss.
    """

    def __init__(
        self, python_function: Callable[..., Any], name: str = "", **options: object
    ) -> None:
        _subclassed_functions.require()
        super().__init__(python_function, name or python_function.__name__, **options)
        functools.update_wrapper(self, python_function, updated=())

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.python_function(*args, **kwargs)


@assumption("the constructor of a tf.function")
def _subclassed_functions() -> bool:
    return InlinedFunction(lambda x: -x, "probe", autograph=False)(2) == -2


def traceable(function: Callable[..., Any], needs_graph: bool) -> Callable[..., Any]:
    """An `InlinedFunction`, whose eager calls are traced if it cannot run without a graph."""
    if not needs_graph:
        return InlinedFunction(function)
    traced = tf.function(function, reduce_retracing=True)

    @unconverted
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        return (traced if tf.executing_eagerly() else function)(*args, **kwargs)

    return InlinedFunction(call)


class _InlinedMethod:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        functools.update_wrapper(self, method)  # type: ignore[arg-type]

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        if instance is None:
            return self._method
        # Not under the method's name, where it would hide a subclass's method.
        made = vars(instance).setdefault("_inlined_methods", {})
        key = (self._method.__qualname__, id(instance))
        if key not in made:
            made[key] = InlinedFunction(self._method.__get__(instance))
        return made[key]


def inlined_method(method: _Function) -> _Function:
    """Makes a method an `InlinedFunction` of each instance."""
    return cast(_Function, _InlinedMethod(method))


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `tf.function`, for arguments and results in any container that `structure` knows."""

    @unconverted
    def call(*arguments: Nest) -> Nest:
        results = []

        @unconverted
        def pack(leaves: list[Tensor]) -> Nest:
            return structure.pack_sequence_as(arguments, leaves)

        @unconverted
        def unpack(result: Nest) -> list[Tensor]:
            results.append(result)
            return structure.flatten(result)

        @tf.function
        def on_leaves(leaves: list[Tensor]) -> list[Tensor]:
            return unpack(function(*pack(leaves)))

        leaves = on_leaves(structure.flatten(arguments))
        return structure.pack_sequence_as(results[-1], leaves)

    return call


def is_in_function_within(outer: Graph) -> bool:
    """Whether a `tf.function` is being traced inside the graph `outer`."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not outer and hasattr(graph, "outer_graph"):
        if graphs.is_function_graph(graph):
            return True
        graph = graph.outer_graph
    return False
