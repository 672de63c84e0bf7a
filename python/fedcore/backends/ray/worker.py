"""The actor that runs one share of a pass at a time, on the local engine."""

import collections
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from fedcore import _providers
from fedcore.backends.ray import parcels
from fedcore.backends.ray.parcels import Parcel
from fedcore.runtime import optimisations, plain
from fedcore.runtime.plan import plans
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Slot
from fedcore.runtime.values.columns import PackedColumn
from fedcore.runtime.workers import Stopper
from fedcore.types import SequenceType

MAX_PASSES = 64
"""A worker keeps this many compiled passes."""
MAX_DATA_BYTES = 2 << 30
"""It keeps this much client data between rounds."""
_SECONDS_TO_STOP = 10


@dataclasses.dataclass(frozen=True)
class Task:
    # The key of the pass and its constants.
    program: int
    # The clients, as consecutive ranges that are run one by one and merged.
    pieces: Sequence[range]
    # Both by position in the pass's inputs. A shared value is an item of one of the broadcasts.
    columns: Mapping[int, Any]
    shared: Mapping[int, tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Request:
    # Rising. A request ends all earlier ones.
    number: int
    task: Parcel
    needs: Sequence[int]
    # For those of `needs` that the worker may lack.
    references: Mapping[int, Any]
    forget: Sequence[int]
    needs_tensorflow: bool


@dataclasses.dataclass(frozen=True)
class Result:
    # Those of the reductions, after the task's clients before `stop`. It gave the others up.
    states: Parcel
    stop: int


class _Cache:
    """Drops what was used longest ago, but only when it is told to."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._costs: collections.OrderedDict[int, int] = collections.OrderedDict()
        self.items: dict[int, Any] = {}

    def add(self, key: int, item: Any, cost: int) -> None:
        self.items[key], self._costs[key] = item, cost
        self._used += cost

    def touch(self, key: int) -> bool:
        if found := key in self._costs:
            self._costs.move_to_end(key)
        return found

    def discard(self, key: int) -> None:
        self.items.pop(key, None)
        self._used -= self._costs.pop(key, 0)

    def trim(self) -> None:
        while self._used > self._limit:
            self.discard(next(iter(self._costs)))


class _Brake:
    """Lets one thread stop the request that another runs, or is about to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running, self._stopper = 0, Stopper()
        self._stopped = -1

    def is_stopped(self, number: int) -> bool:
        return number <= self._stopped

    def begin(self, number: int) -> Stopper:
        with self._lock:
            self._running, self._stopper = number, Stopper()
            return self._stopper

    def stop(self, number: int) -> None:
        """Stops the requests up to `number`."""
        with self._lock:
            self._stopped = max(self._stopped, number)
            if self.is_stopped(self._running):
                self._stopper.stop()


class _Program:
    def __init__(self, step: Pass, constants: Mapping[Slot, Any]) -> None:
        self.step, self.constants = step, constants
        self.compiled = plans.compile_pass(step)
        is_traced = any(language.name == "TensorFlow" for language in step.block.languages)
        self.returns_datasets = is_traced and any(
            isinstance(slot.type, SequenceType) for slot in step.outputs
        )


class Worker:
    """Its methods run on several threads, so that it answers and stops while it computes."""

    def __init__(
        self, serial: int, threads: int, evaluator: str, has_gpu: bool, needs_tensorflow: bool
    ) -> None:
        _limit_gpus(has_gpu)
        # A restart cannot know how far the streams had come, so it takes unrelated ones.
        is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        settings = threads, has_gpu, None if is_restart else serial
        self._set_up_tensorflow = functools.cache(lambda: _set_up_tensorflow(*settings))
        if needs_tensorflow:
            self._set_up_tensorflow()
        self._threads, self._evaluator = threads, evaluator
        self._programs, self._data = _Cache(MAX_PASSES), _Cache(MAX_DATA_BYTES)
        self._busy = threading.Lock()
        self._brake = _Brake()
        # The pieces that have not been started, under the number of their request.
        self._unstarted: dict[int, collections.deque[range]] = {}

    def ping(self) -> None:
        pass

    def stop(self, number: int) -> None:
        self._brake.stop(number)

    def give_up_piece(self, number: int) -> range | None:
        """The last piece of a running request, unless that piece has been started."""
        try:
            return self._unstarted[number].pop()
        except LookupError:
            return None

    def run(self, request: Request, *broadcasts: Parcel) -> Result | Exception | None:
        """The result or the error; None if it lacks something that it needs."""
        self._brake.stop(request.number - 1)
        if not self._busy.acquire(timeout=_SECONDS_TO_STOP):
            if self._brake.is_stopped(request.number):
                return None
            # An abandoned share is stuck in code that cannot be stopped. Ray restarts the actor.
            os._exit(1)
        try:
            stopper = self._brake.begin(request.number)
            for key in request.forget:
                self._programs.discard(key)
                self._data.discard(key)
            if self._brake.is_stopped(request.number):
                return None
            with stopper.installed():
                return self._run(request, broadcasts)
        except Exception as error:
            # As a value it keeps its class and its message.
            return error
        finally:
            self._unstarted.clear()
            self._programs.trim()
            self._data.trim()
            self._busy.release()

    def _run(self, request: Request, broadcasts: Sequence[Parcel]) -> Result | None:
        if request.needs_tensorflow:
            self._set_up_tensorflow()
        if not self._fetch(request):
            return None
        task: Task = parcels.unwrap(request.task, self._data.items)
        program = self._programs.items[task.program]
        slots = program.step.inputs
        lists = list(map(parcels.unwrap, broadcasts))
        values = dict(program.constants)
        for position, (which, index) in task.shared.items():
            values[slots[position]] = lists[which][index]
        first = task.pieces[0].start
        done: list[range] = []

        def run_piece(clients: range) -> list[Any]:
            done.append(clients)
            for position, column in task.columns.items():
                part = column.chunk(clients.start - first, clients.stop - first)
                values[slots[position]] = _separate(part) if program.returns_datasets else part
            if self._evaluator == "plain":
                with optimisations.disabling(optimisations.EVERY):
                    return plain.run_pass(program.step, values, clients)
            return program.compiled.run(values, clients, self._threads)

        # Without a loop over the clients, their data takes longer to move than to compute on.
        is_whole = self._evaluator != "plain" and not program.compiled.is_looped
        pieces = [range(first, task.pieces[-1].stop)] if is_whole else task.pieces
        states = program.step.merge(values, map(run_piece, self._offer(request.number, pieces)))
        return Result(parcels.wrap(states), done[-1].stop)

    def _offer(self, number: int, pieces: Sequence[range]) -> Iterator[range]:
        """The pieces in order, except those that are given up meanwhile."""
        # Each end of a deque pops atomically, so no piece is both run and given up.
        self._unstarted[number] = later = collections.deque(pieces[1:])
        yield pieces[0]
        with contextlib.suppress(IndexError):
            while True:
                yield later.popleft()

    def _fetch(self, request: Request) -> bool:
        program, *data = request.needs
        missing = [] if self._programs.touch(program) else [program]
        missing += [key for key in data if not self._data.touch(key)]
        if not all(key in request.references for key in missing):
            return False
        fetched = ray.get([request.references[key] for key in missing]) if missing else []
        for key, parcel in zip(missing, fetched, strict=True):
            if key == program:
                self._programs.add(key, _Program(*parcels.unwrap(parcel)), 1)
            else:
                self._data.add(key, parcels.unwrap(parcel, self._data.items), parcel.size)
        return True


def _limit_gpus(has_gpu: bool) -> None:
    # Ray shows a worker the GPUs that it reserved, but may leave all to one that reserved none.
    if not has_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _set_up_tensorflow(threads: int, has_gpu: bool, salt: int | None) -> None:
    import tensorflow as tf

    from fedcore.backends.ray import functions

    _limit_tensorflow_gpus(tf, has_gpu)
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    # A kernel that calls Python or reads a dataset waits for other kernels.
    tf.config.threading.set_inter_op_parallelism_threads(threads + 1)
    functions.salts.seed(salt)


def _limit_tensorflow_gpus(tf: Any, has_gpu: bool) -> None:
    """Must come before TensorFlow first looks for devices, which importing it does not do."""
    if not has_gpu:
        tf.config.set_visible_devices([], "GPU")
    for gpu in tf.config.get_visible_devices("GPU"):
        # Workers may share one, and TensorFlow would give all its memory to the first.
        tf.config.experimental.set_memory_growth(gpu, True)


def _separate(column: Any) -> Any:
    """A dataset made from packed sequences refers to their whole chunk, which would go along."""
    if not isinstance(column, PackedColumn):
        return column
    return _providers.datasets().column(column.kind, list(map(column.item, range(len(column)))))
