"""Evaluates `federated_aggregate` with the user's own functions."""

from collections.abc import Sequence
from typing import Any

from fedcore.runtime import workers
from fedcore.runtime.looping import BlockLoop
from fedcore.runtime.program import Block
from fedcore.runtime.reducers import Reducer


class Fold(Reducer):
    """Accumulates the clients one after another, so that no result depends on the chunking.

    The step's parameters are the zero and then `captured`.
    """

    def __init__(self, accumulate: Block, merge: Block) -> None:
        self.name = f"federated_aggregate with {accumulate.name or 'no function'}"
        self.captured = accumulate.captured + merge.captured
        self._accumulate = accumulate
        self._merge = merge
        self._size = len(accumulate.outputs)
        self.loop = BlockLoop(accumulate, carried=self._size)

    def start(self, parameters: Sequence[Any]) -> list[Any]:
        return list(parameters[: self._size])

    def absorb(
        self, parameters: Sequence[Any], state: Any, digest: Any, clients: range, plain: bool
    ) -> list[Any]:
        shared = parameters[self._size :][: len(self._accumulate.captured)]
        if not plain:
            return workers.interruptibly(
                lambda stopper: self.loop.run(state, digest, shared, clients, stopper)[0]
            )
        for index, client in enumerate(clients):
            member = [column.tensor(index) for column in digest]
            state = self._accumulate.run([*state, *member, *shared], client)
        return state

    def merge(self, parameters: Sequence[Any], earlier: Any, later: Any) -> list[Any]:
        shared = parameters[self._size + len(self._accumulate.captured) :]
        return self._merge.run([*earlier, *later, *shared])

    def finish(self, state: Any) -> list[Any]:
        return state
