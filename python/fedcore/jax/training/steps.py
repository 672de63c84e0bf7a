"""Compiled programs in which some clients each take some steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedcore.jax import vectorising, windows
from fedcore.jax.training import keys
from fedcore.jax.training.objective import Forward
from fedcore.jax.training.tasks import Given, Task
from fedcore.runtime import workers

# What the batches of one call may take, unless one step's take more.
_HOST_CALL_BYTES = 1 << 20
_DEVICE_CALL_BYTES = 64 << 20
_MOST_STEPS = 64
_MOST_LANES = 4096
# A call from Python costs more than a turn of a compiled loop, so it takes more clients.
_LANES_FACTOR = 4
# Clients that go one after another share a call, for its cost, while their states take this much.
_LOOPED_STATES_BYTES = 2 << 20
_MOST_LOOPED = 8
# Between the numbers of clients that programs are compiled for.
_LANES_RATIO = 16
_LANES_CHOICES = 3


class State(NamedTuple):
    """A client's between two steps."""

    result: list[Any]
    # The non-trainable weights that move.
    moved: list[Any]
    totals: Any
    slots: list[Any]
    words: Any


class Program(NamedTuple):
    """`run(given, constants, state, is_first, sizes, batch)` gives the next `State`.

    A state has the lanes on its first axis. `sizes` and the batch have `depth` steps before that.
    A lane's steps end at its first size of 0.
    """

    run: Any
    depth: int
    # Of the right types, for a call that is the first.
    blank: State


class Stepper:
    """One task on the batches of one `Forward`. `given` has the types of a client's arrays."""

    def __init__(
        self,
        task: Task,
        forward: Forward,
        moved: Sequence[int],
        given: Given,
        zeros_like: Callable[[Any], Any],
    ) -> None:
        self._task, self.forward, self._moved, self._given = task, forward, moved, given
        self._zeros_like = zeros_like
        self._batch = list(map(jax.ShapeDtypeStruct, forward.shapes, forward.objective.dtypes))
        self._programs: dict[Any, Program] = {}
        first = jax.eval_shape(self._begin, given)
        size = jax.ShapeDtypeStruct((), np.int32)
        trace = jax.make_jaxpr(self._step, return_shape=True)
        # An optimizer's state may take its dtypes from the first step.
        program, self._state = trace(given, forward.constants, first, size, self._batch)
        together, self.path = vectorising.lanes_for(program, _LANES_FACTOR, is_guarded=True)
        self.is_looped = together == 1
        # The numbers of clients that a call may take.
        if self.is_looped:
            state_bytes = _bytes_of(jax.tree.leaves(self._state))
            self.lanes = [min(max(_LOOPED_STATES_BYTES // state_bytes, 1), _MOST_LOOPED)]
        else:
            most = min(1 << (together.bit_length() - 1), _MOST_LANES)
            self.lanes = [x for n in range(_LANES_CHOICES) if (x := most // _LANES_RATIO**n)]

    def _begin(self, given: Given) -> State:
        result, slots = self._task.begin(given)
        totals = jnp.zeros(len(self.forward.objective.measures), float)
        words = keys.after(keys.first(), given.trainable + given.rank if self.forward.draws else [])
        return State(result, [given.others[x] for x in self._moved], totals, slots, words)

    def _step(self, given: Given, constants: Any, state: State, size: Any, batch: Any) -> State:
        forward, others, words = self.forward, list(given.others), state.words
        for place, array in zip(self._moved, state.moved, strict=True):
            others[place] = array
        if forward.draws:
            words = keys.after(words, batch, size if forward.is_padded else None)

        def measure(weights: Any) -> Any:
            return forward.call(constants, size, weights, others, words, batch)

        own, measured = self._task.step(given, (state.result, state.slots), measure, size)
        moved = [measured.others[place] for place in self._moved]
        return State(own[0], moved, state.totals + measured.totals, own[1], words)

    def program(self, lanes: int, axes: Given) -> Program:
        """`axes` has 0 for each of the given arrays that has the lanes on its first axis."""
        key = lanes, *map(tuple, axes)
        if key not in self._programs:
            with workers.compiling:
                if key not in self._programs:
                    self._programs[key] = self._compile(lanes, axes)
        return self._programs[key]

    def _compile(self, lanes: int, axes: Given) -> Program:
        budget = _HOST_CALL_BYTES if windows.is_on_host() else _DEVICE_CALL_BYTES
        step_bytes = _bytes_of(self._batch) * (1 if self.is_looped else lanes)
        depth = min(max(budget // max(step_bytes, 1), 1), _MOST_STEPS)

        def stacked(*sizes: int) -> Any:
            return lambda x: jax.ShapeDtypeStruct((*sizes, *x.shape), x.dtype)

        given = jax.tree.map(lambda x, a: x if a is None else stacked(lanes)(x), self._given, axes)
        state = jax.tree.map(stacked(lanes), self._state)
        sizes = jax.ShapeDtypeStruct((depth, lanes), np.int32)
        batch = list(map(stacked(depth, lanes), self._batch))
        arguments = given, self.forward.constants, state, np.True_, sizes, batch
        function = functools.partial(self._looped if self.is_looped else self._together, axes)
        run = jax.jit(function).lower(*arguments).compile()
        return Program(run, depth, jax.tree.map(self._zeros_like, state))

    def _typed(self, state: State) -> State:
        return jax.tree.map(lambda x, kind: jnp.asarray(x, kind.dtype), state, self._state)

    def _together(
        self, axes: Given, given: Given, constants: Any, state: State, *rest: Any
    ) -> State:
        is_first, sizes, batch = rest

        def step(given: Given, old: State, size: Any, batch: Any) -> State:
            new = self._typed(self._step(given, constants, old, jnp.maximum(size, 1), batch))
            return jax.tree.map(functools.partial(jnp.where, size > 0), new, old)

        def turn(number: Any, state: State) -> State:
            own = [array[number] for array in batch]
            return jax.vmap(step, (axes, 0, 0, 0))(given, state, sizes[number], own)

        begin = jax.vmap(lambda given, _: self._typed(self._begin(given)), (axes, 0))
        state = jax.lax.cond(is_first, lambda: begin(given, sizes[0]), lambda: state)
        steps = jnp.count_nonzero(sizes[:, 0])
        return turn(0, state) if len(sizes) == 1 else jax.lax.fori_loop(0, steps, turn, state)

    def _looped(self, axes: Given, given: Given, constants: Any, state: State, *rest: Any) -> State:
        is_first, sizes, batch = rest

        def client(lane: Any) -> State:
            own = jax.tree.map(lambda x, axis: x if axis is None else x[lane], given, axes)

            def step(number: Any, old: State) -> State:
                arrays = [array[number, lane] for array in batch]
                return self._typed(self._step(own, constants, old, sizes[number, lane], arrays))

            first = jax.lax.cond(
                is_first,
                lambda: self._typed(self._begin(own)),
                lambda: jax.tree.map(lambda x: x[lane], state),
            )
            return jax.lax.fori_loop(0, jnp.count_nonzero(sizes[:, lane]), step, first)

        return jax.lax.map(client, jnp.arange(sizes.shape[1]))


def _bytes_of(kinds: Sequence[Any]) -> int:
    return sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in kinds)
