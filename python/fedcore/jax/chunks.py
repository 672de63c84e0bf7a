"""A pass in JAX: `vmap` over a few clients at a time, in a compiled loop over a chunk of them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcore.jax import totals, vectorising, windows
from fedcore.jax.local import call_block, hold, spec_of, wide_numbers
from fedcore.runtime import passes, plain, workers
from fedcore.runtime.language import CompiledPass, Values
from fedcore.runtime.plan.scheduling import Pass, bytes_of
from fedcore.runtime.plan.steps import Reduce, Slot, unique
from fedcore.runtime.reducers.integer_sum import MAX_CARRIED_CLIENTS
from fedcore.runtime.values.columns import TensorColumn, host_array
from fedcore.types.core import known_shape

# What a chunk's inputs and stacked outputs may take.
_HOST_CHUNK_BYTES = 8 << 20
_DEVICE_CHUNK_BYTES = 1 << 30
_MOST_CLIENTS = 1 << 18


class JaxPass(CompiledPass):
    def __init__(self, step: Pass, carries: bool = True) -> None:
        super().__init__(step)
        made = set(step.block.outputs)
        fused = (item for item in step.reductions if carries and made.issuperset(item.members))
        found = {item: totals.carried_total(item) for item in fused}
        self._totals: dict[Reduce, totals.Total] = {k: v for k, v in found.items() if v}
        others = (item for item in step.reductions if item not in self._totals)
        self._stacked = unique(slot for item in others for slot in item.members if slot in made)
        self._only_carries = len(self._totals) == len(step.reductions)
        self._compiled = jax.jit(self._chunk, static_argnums=0)

    @functools.cached_property
    def _path(self) -> tuple[int, str]:
        """How many clients go through one `vmap`, and why."""
        block = self.step.block
        specs = [spec_of(slot.type) for slot in block.inputs]
        with wide_numbers():
            traced = jax.make_jaxpr(functools.partial(call_block, block))(specs)
            return vectorising.lanes_for(traced)

    @functools.cached_property
    def _without_totals(self) -> "JaxPass":
        return JaxPass(self.step, carries=False)

    def describe(self, values: Values, clients: int | None) -> Iterator[str]:
        yield f"map {self.step.block.name}: {self._path[1]}, in JAX on the {jax.default_backend()}"

    def run(self, values: Values, clients: range, threads: int) -> list[Any]:
        block, count = self.step.block, len(clients)
        shared = [hold(values[slot]) for slot in block.captured]
        is_pure = all(step.function.is_pure for step in block.steps)
        threads = threads if windows.is_on_host() and is_pure else 1
        share = min(max(-(-count // threads), 1), MAX_CARRIED_CLIENTS)
        budget = _HOST_CHUNK_BYTES if windows.is_on_host() else _DEVICE_CHUNK_BYTES
        held = sum(map(bytes_of, (*block.parameters, *self._stacked)))
        size = windows.size_for(share, _power_of_two(budget // max(held, 1)))
        lanes = min(_power_of_two(self._path[0]), size)

        def work(rows: range, stopper: workers.Stopper) -> list[passes.Digested]:
            carried, stacks = [total.start() for total in self._totals.values()], []
            with wide_numbers():
                for window in windows.covering(rows, size, count):
                    stopper.check()
                    inputs = [window.of(values[slot]) for slot in block.parameters]
                    # One chunk is under way while the next is put together, and no more.
                    jax.block_until_ready(carried)
                    bounds = window.first, window.stop
                    carried, stacks = self._compiled(
                        (size, lanes), *bounds, carried, inputs, shared
                    )
            kept = (host_array(stack)[window.first : window.stop] for stack in stacks)
            made = {
                s: TensorColumn(s.tensor_type, x) for s, x in zip(self._stacked, kept, strict=True)
            }
            return [self._digested(values, rows, clients, carried, made)]

        # Totals alone can go on from chunk to chunk.
        step = share if self._only_carries else size
        tasks = (range(count)[start : start + step] for start in range(0, count, step))
        try:
            return passes.run_chunks(self.step, values, work, tasks, threads)
        except totals.OutOfRangeError:
            pass
        return self._without_totals.run(values, clients, threads)

    def _digested(
        self, values: Values, rows: range, clients: range, carried: Any, made: dict[Slot, Any]
    ) -> passes.Digested:
        chunk = clients[rows.start : rows.stop]
        found = dict(zip(self._totals, carried, strict=True))
        pairs = zip(self.step.reductions, passes.parameters(self.step, values), strict=True)
        digests = [
            self._totals[item].digest(found[item], given)
            if item in found
            else item.reducer.digest(
                given, plain.member_columns(item, made, values, rows), chunk.start
            )
            for item, given in pairs
        ]
        return passes.Digested(chunk, digests)

    def _chunk(
        self, sizes: tuple[int, int], first: Any, stop: Any, carried: Any, inputs: Any, shared: Any
    ) -> tuple[Any, list[Any]]:
        """The totals after the rows from `first` up to `stop`, and the other outputs of those."""
        (size, lanes), block = sizes, self.step.block

        def one(*own: Any) -> list[Any]:
            return call_block(block, [*own, *shared])

        def several(rows: Sequence[Any]) -> list[Any]:
            if lanes == 1:
                return [jnp.asarray(output)[None] for output in one(*(row[0] for row in rows))]
            return jax.vmap(one, axis_size=lanes)(*rows)

        def step(number: Any, state: Any) -> Any:
            start = number * lanes
            rows = [jax.lax.dynamic_slice_in_dim(array, start, lanes) for array in inputs]
            made = dict(zip(block.outputs, several(rows), strict=True))
            places = start + np.arange(lanes)
            is_wanted = (places >= first) & (places < stop) if lanes > 1 else np.ones(1, bool)
            added = [
                total.add(old, [made[slot] for slot in item.members], is_wanted)
                for (item, total), old in zip(self._totals.items(), state[0], strict=True)
            ]
            written = [
                jax.lax.dynamic_update_slice_in_dim(stack, made[slot], start, 0)
                for slot, stack in zip(self._stacked, state[1], strict=True)
            ]
            return added, written

        stacks = [
            jnp.zeros((size, *known_shape(slot.tensor_type)), slot.tensor_type.dtype)
            for slot in self._stacked
        ]
        return jax.lax.fori_loop(first // lanes, -(-stop // lanes), step, (carried, stacks))


def _power_of_two(most: int) -> int:
    return min(1 << max(most.bit_length() - 1, 0), _MOST_CLIENTS)
