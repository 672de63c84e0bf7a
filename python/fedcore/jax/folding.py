"""`federated_aggregate` with a JAX function, as a loop over each chunk."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from fedcore.jax import windows
from fedcore.jax.local import call_block, hold, wide_numbers
from fedcore.runtime.language import Buffer
from fedcore.runtime.plan.steps import Block
from fedcore.runtime.values.columns import Column
from fedcore.runtime.workers import Stopper

_MOST_CLIENTS = 4096


class JaxFold:
    def __init__(self, block: Block) -> None:
        def fold(first: Any, stop: Any, state: Any, members: Any, shared: Any) -> Any:
            def add(client: Any, state: Any) -> list[Any]:
                return call_block(block, [*state, *(rows[client] for rows in members), *shared])

            return jax.lax.fori_loop(first, stop, add, state)

        self._block = block
        self._compiled = jax.jit(fold)

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxFold, (self._block,)

    def fold(
        self,
        state: Sequence[Buffer],
        members: Sequence[Column],
        shared: Sequence[Buffer],
        clients: range,
        stopper: Stopper,
    ) -> list[Buffer]:
        count, held = len(clients), list(map(hold, shared))
        folded = list(map(hold, state))
        size = windows.size_for(count, _MOST_CLIENTS)
        with wide_numbers():
            for window in windows.covering(range(count), size, count):
                stopper.check()
                rows = [window.of(column) for column in members]
                folded = self._compiled(window.first, window.stop, folded, rows, held)
            return jax.block_until_ready(folded)

    def describe(self, members: Sequence[Column | None]) -> Iterator[str]:
        return iter(())
