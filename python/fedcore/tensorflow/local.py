"""A local computation as the runtime sees it: a function from leaves to leaves."""

import functools
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from fedcore.runtime import optimisations, workers
from fedcore.runtime.language import Buffer, Function
from fedcore.tensorflow import compile, failures, specs, stopping
from fedcore.tensorflow.executable import Executable
from fedcore.tensorflow.graph import effects, graphs
from fedcore.tensorflow.semantics import fresh_state
from fedcore.tensorflow.typing import Concrete, Tensor
from fedcore.types import Type

_LONG_OPS = ("While", "Dataset", "Iterator", "PyFunc")


class LocalFunction(Function):
    """`function`, which maps one tensor for each of `parameters` to a list of tensors.

    It is traced when it is first needed. Its `language` is built on this class, and sets itself.
    """

    def __init__(
        self, name: str, function: Callable[..., Sequence[Tensor]], parameters: Sequence[Type]
    ) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self._function = function
        self._copies = itertools.count()
        self._executables: dict[frozenset[str], Executable] = {}

    @classmethod
    def from_graph(
        cls, name: str, graph: graphs.Graph, parameters: Sequence[Type]
    ) -> "LocalFunction":
        """A function that another process traced. It can be run and embedded, but not called."""
        function = cls(name, graph, parameters)
        function.graph = graph
        return function

    @functools.cached_property
    def concrete(self) -> Concrete:
        """The function as TensorFlow code calls it."""
        inputs = specs.leaf_specs(self.parameters)
        return fresh_state.trace_with_fresh_state(self._function, inputs, self.name)

    @functools.cached_property
    def graph(self) -> graphs.Graph:
        return compile.with_meaning(self.concrete, self.name)

    @functools.cached_property
    def is_pure(self) -> bool:  # type: ignore[override]
        return effects.is_pure(self.graph)

    def graph_to_compile(self) -> graphs.Graph:
        """The graph, with random numbers that no other compiled copy of it draws."""
        return effects.with_own_random_streams(self.graph, next(self._copies))

    @property
    def _executable(self) -> Executable:
        if (key := optimisations.disabled()) not in self._executables:
            self._executables[key] = Executable(self.graph_to_compile())
        return self._executables[key]

    @functools.cached_property
    def _may_take_long(self) -> bool:
        """Whether it has a loop, or an op that reads a dataset or calls Python."""
        nodes = self._executable.graph.nodes()
        return any(part in node.op for node in nodes for part in _LONG_OPS)

    def run(self, arguments: Sequence[Buffer], client: int | None = None) -> list[Tensor]:
        tensors = list(map(specs.held, arguments))

        def stoppably(stopper: workers.Stopper) -> list[Tensor]:
            with stopping.progress(stopper) as progress:
                return self._executable(tensors, progress.cancellation)

        try:
            if self._may_take_long:
                return workers.interruptibly(stoppably)
            return self._executable(tensors)
        except tf.errors.OpError as error:
            raise failures.explain(error, self.name, client) from None
