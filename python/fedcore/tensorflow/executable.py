"""Runs graphs, with as little overhead for each call as TensorFlow allows."""

import weakref
from collections.abc import Sequence

from fedcore.tensorflow import compile
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.running import (
    Cancellation,
    register_function,
    run_op,
    unregister_function,
)
from fedcore.tensorflow.typing import Tensor


class Executable:
    """A graph registered with TensorFlow for as long as this object lives.

    With `prefer_sequential`, its kernels run one after another on the caller's thread. That saves
    most of the cost of a small kernel, and leaves the other cores to other chunks of clients.
    """

    def __init__(self, graph: Graph, *, prefer_sequential: bool = False) -> None:
        self.graph, self._attrs, self._inline = compile.for_running(graph, prefer_sequential)
        for definition in self.graph.definitions.values():
            register_function(definition)
        weakref.finalize(self, _unregister, list(self.graph.definitions)).atexit = False
        self._name = self.graph.main.signature.name

    def __call__(
        self, arguments: Sequence[Tensor], cancel: Cancellation | None = None
    ) -> list[Tensor]:
        inputs = [*arguments, *self.graph.captures]
        if self._inline is not None:
            return self._inline(inputs, self._attrs, cancel)
        return run_op(self._name, len(self.graph.outputs), inputs, self._attrs, cancel)


def _unregister(names: Sequence[str]) -> None:
    for name in names:
        unregister_function(name)
