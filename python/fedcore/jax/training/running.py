"""Takes a chunk's clients through their batches."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedcore.jax import windows
from fedcore.jax.training import schedule
from fedcore.jax.training.batches import Part, Parts
from fedcore.jax.training.objective import Forward, Objective, Shapes, with_rows
from fedcore.jax.training.steps import State, Stepper
from fedcore.jax.training.tasks import Given, Task
from fedcore.runtime import workers
from fedcore.runtime.values import frozen, layouts
from fedcore.runtime.values.columns import Column
from fedcore.types.arrays import Array


class Programs:
    """All that has been traced and compiled for an objective. It stays in its process."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._forwards: dict[tuple[Shapes, bool, bool], Forward] = {}
        self._chosen: dict[tuple[Shapes, int, bool], Forward] = {}
        self._zeros: dict[Any, Any] = {}
        self._steppers: dict[tuple[Any, ...], Stepper] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, (self.objective,)

    def forward(self, shapes: Shapes, training: bool, pads: bool) -> Forward:
        if (key := (shapes, training, pads)) not in self._forwards:
            self._forwards[key] = Forward(self.objective, shapes, training, pads)
        return self._forwards[key]

    def forward_for(self, shapes: Shapes, width: int, training: bool) -> Forward:
        """The one of `width` rows if that gives the same result, or else the batch's own."""
        if (key := (shapes, width, training)) not in self._chosen:
            with workers.compiling:
                self._chosen[key] = self._choose(*key)
        return self._chosen[key]

    def _choose(self, shapes: Shapes, width: int, training: bool) -> Forward:
        size = shapes[self.objective.counted][0]
        if width > 2 and self.objective.is_batched and with_rows(shapes, size) == shapes:
            try:
                wide = self.forward(with_rows(shapes, width), training, pads=True)
            except Exception:
                # The model may take only some sizes. If not this batch's, the next trace says so.
                wide = None
            if wide is not None and wide.admits(size):
                return wide
        return self.forward(shapes, training, pads=False)

    def _zeros_like(self, kind: Any) -> Any:
        if kind not in self._zeros:
            self._zeros[kind] = jax.device_put(layouts.aligned(np.zeros, kind.shape, kind.dtype))
        return self._zeros[kind]

    def stepper(self, task: Task, forward: Forward, moved: Sequence[int], given: Given) -> Stepper:
        if (key := (task, forward, len(given.correction), len(given.rank))) not in self._steppers:
            specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), given)
            with workers.compiling:
                if key not in self._steppers:
                    self._steppers[key] = Stepper(task, forward, moved, specs, self._zeros_like)
        return self._steppers[key]


class Outcome(NamedTuple):
    """Each array has the clients on its first axis."""

    result: list[Array]
    moved: list[Array]
    totals: Array
    examples: Array
    batches: Array


class Run:
    """One pass of `count` clients. Each array of `given` has a row for each, or one for all.

    `first` is the result of a client without batches, in the same form.
    """

    def __init__(
        self, programs: Programs, task: Task, given: Given, moved: Sequence[int], first: Outcome
    ) -> None:
        self._programs, self._task, self._moved, self._first = programs, task, moved, first
        self._given = given
        # 0 for a client's own arrays. A correction and a rank are, even in a chunk of one.
        axes = jax.tree.map(lambda x: None if len(x) == 1 else 0, given)
        self._axes = axes._replace(
            correction=[0] * len(given.correction), rank=[0] * len(given.rank)
        )
        self._count = len(first.examples)
        self._shared: Any = None
        # The clients' states. The slots and words are kept only of those that go on.
        blank = jax.tree.map(lambda x: np.empty((self._count, *x.shape[1:]), x.dtype), first[:3])
        self._state = State._make([*blank, None, None])
        self._examples, self._batches = first.examples.copy(), first.batches.copy()

    def over(self, column: Column) -> Outcome:
        parts = Parts(column)
        for part in parts.parts():
            self._take(part, parts.batch_size())
        if len(idle := np.flatnonzero(self._batches == 0)):
            for own, first in _pairs(self._state[:3], self._first[:3]):
                own[idle] = first if len(first) == 1 else first[idle]
        return Outcome(*self._state[:3], self._examples, self._batches)

    def _take(self, part: Part, batch_size: int) -> None:
        if not part.counts.any():
            return
        distinct, numbers = part.shapes()
        rows = [shapes[self._programs.objective.counted][0] for shapes in distinct]
        sizes = np.array(rows, np.int32)[numbers]
        if 0 in rows:
            self._take(part.only(sizes > 0), batch_size)
            return
        full = schedule.full_width(batch_size, max(rows), bool(part.counts.max() > 1))
        training = self._task.is_training
        forwards = [
            self._programs.forward_for(shapes, schedule.width_for(size, full), training)
            for shapes, size in zip(distinct, rows, strict=True)
        ]
        forms = np.array(list(map(forwards.index, forwards)))[numbers]
        has_begun = bool(self._batches[part.start])
        for runs in schedule.runs_of(part.counts, forms):
            runs = runs._replace(
                clients=runs.clients + part.start,
                are_first=runs.are_first and not has_begun,
                go_on=runs.go_on or part.may_go_on,
            )
            stepper = self._programs.stepper(
                self._task, forwards[runs.form], self._moved, self._given
            )
            # One group is under way while the next is put together.
            started: collections.deque[tuple[schedule.Runs, State]] = collections.deque()
            for lanes, group in schedule.groups(runs, stepper.lanes):
                started.append((group, self._steps(stepper, lanes, group, part, sizes)))
                if len(started) > 1:
                    self._keep(*started.popleft())
            self._keep(*started.popleft())
        clients = slice(part.start, part.start + len(part.counts))
        self._batches[clients] += part.counts
        self._examples[clients] += part.totals(sizes)

    def _steps(
        self, stepper: Stepper, lanes: int, runs: schedule.Runs, part: Part, sizes: Array
    ) -> State:
        # A lane without a batch goes through one that it has had, or another lane's, to no effect.
        own = np.minimum(np.arange(lanes), len(runs.clients) - 1)
        clients, firsts, counts = runs.clients[own], runs.firsts[own], runs.counts[own]
        given = self._given_to(clients)
        program, forward = stepper.program(lanes, self._axes), stepper.forward
        state = program.blank if runs.are_first else jax.tree.map(lambda x: x[clients], self._state)
        constants, dtypes = forward.constants, forward.objective.dtypes
        longest, earlier = int(counts[0]), state.totals
        for start in range(0, longest, program.depth):
            workers.check_stopped()
            steps = np.arange(start, min(start + program.depth, longest))[:, None]
            chosen = firsts + np.minimum(steps, counts - 1)
            rows, taken = sizes[chosen], np.zeros((program.depth, lanes), np.int32)
            taken[: len(steps)] = rows * ((steps < counts) & (own == np.arange(lanes)))
            short = rows.ravel() if rows.min() < forward.width else None
            batch = part.gathered(chosen, short, program.depth, forward.shapes, dtypes)
            # One call is under way while the next is put together, and no more.
            if start > program.depth:
                earlier.block_until_ready()
            earlier, is_first = state.totals, np.bool_(runs.are_first and not start)
            state = program.run(given, constants, state, is_first, taken, batch)
        return state

    def _given_to(self, clients: Array) -> Given:
        def own(array: Array, shared: Any) -> Any:
            return array.take(clients, 0, mode="clip") if shared is None else shared

        if self._shared is None:
            self._shared = jax.tree.map(
                lambda x, axis: _on_device(x) if axis is None else None, self._given, self._axes
            )
        return jax.tree.map(own, self._given, self._shared)

    def _keep(self, runs: schedule.Runs, state: State) -> None:
        if runs.go_on and self._state.words is None:
            slots, words = jax.tree.map(
                lambda x: np.empty((self._count, *x.shape[1:]), x.dtype), state[3:]
            )
            self._state = self._state._replace(slots=slots, words=words)
        fields = len(state) if runs.go_on else 3
        for kept, new in _pairs(self._state[:fields], state[:fields]):
            kept[runs.clients] = np.asarray(new)[: len(runs.clients)]


def _pairs(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    return zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)


def _on_device(shared: Array) -> Any:
    """On a CPU, JAX reads a frozen array where it is. Any other device gets it once."""
    whole: Any = shared.base
    if windows.is_on_host() or not frozen.is_frozen(whole):
        return jax.device_put(shared[0])
    return frozen.once(whole, "jax", lambda: jax.device_put(shared[0]))
