"""The threads that chunks of clients run on. The languages and the kernels release the GIL."""

import collections
import concurrent.futures
import contextlib
import contextvars
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from fedcore.runtime import optimisations

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_WAITING_PER_THREAD = 4
_WAIT_SECONDS = 0.1

_thread = threading.local()

# Tracing is Python, so threads gain nothing by doing it at once, and would do it twice.
compiling = threading.RLock()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def busy_threads() -> int:
    """On a worker thread: over how many threads its pass is spread."""
    return getattr(_thread, "busy", 1)


# Pools that no pass is using, by their number of threads. Each pass has one to itself, so a
# computation called from inside another, or from another thread, never waits for a busy pool.
_idle_pools: dict[int, list[concurrent.futures.ThreadPoolExecutor]] = collections.defaultdict(list)


class Stopper:
    """Ends the loops of a pass that has failed or been interrupted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[Callable[[], None]] = set()
        self.is_stopped = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Makes this the stopper of the passes that the calling thread runs."""
        token = _installed.set(self)
        try:
            yield
        finally:
            _installed.reset(token)

    def check(self) -> None:
        if self.is_stopped:
            raise concurrent.futures.CancelledError

    @contextlib.contextmanager
    def calling(self, stop: Callable[[], None]) -> Iterator[None]:
        """Within the block, stopping calls `stop` from another thread."""
        with self._lock:
            self.check()
            self._running.add(stop)
        try:
            yield
        finally:
            with self._lock:
                self._running.discard(stop)

    def stop(self) -> None:
        with self._lock:
            self.is_stopped = True
            running = list(self._running)
        for stop in running:
            stop()


_installed: contextvars.ContextVar[Stopper] = contextvars.ContextVar("fedcore_stopper")


def check_stopped() -> None:
    """For long loops in Python: raises if the pass that this thread works on has been stopped."""
    if stopper := _installed.get(None):
        stopper.check()


def result_of(future: concurrent.futures.Future[_Result]) -> _Result:
    """Polars, once imported, keeps Ctrl-C from ending a wait that has no limit. So does Windows."""
    while True:
        with contextlib.suppress(concurrent.futures.TimeoutError):
            future.exception(_WAIT_SECONDS)
            break
    return future.result()


def in_order(
    work: Callable[[_Task, Stopper], _Result], tasks: Iterable[_Task], threads: int
) -> Generator[_Result, None, None]:
    """`work` of each task, on at most `threads` threads, with a bounded number waiting.

    The caller's thread only waits, so Ctrl-C reaches it at once. Close the generator after use.
    """
    try:
        pool = _idle_pools[threads].pop()
    except IndexError:
        pool = concurrent.futures.ThreadPoolExecutor(threads, "fedcore")
    stopper = _installed.get(None) or Stopper()
    submitted: collections.deque[concurrent.futures.Future[_Result]] = collections.deque()
    try:
        tasks = iter(tasks)
        first, disabled = list(itertools.islice(tasks, threads)), optimisations.disabled()

        def work_on_share(task: _Task) -> _Result:
            _thread.busy = len(first)
            with optimisations.disabling(disabled):
                return work(task, stopper)

        for task in itertools.chain(first, tasks):
            stopper.check()
            if len(submitted) == _WAITING_PER_THREAD * threads:
                yield result_of(submitted.popleft())
            submitted.append(pool.submit(work_on_share, task))
        while submitted:
            yield result_of(submitted.popleft())
    except BaseException:
        # Its threads may be stuck in a user's Python, so the pool is given up.
        pool.shutdown(wait=False, cancel_futures=True)
        stopper.stop()
        raise
    _idle_pools[threads].append(pool)


def interruptibly(work: Callable[[Stopper], _Result]) -> _Result:
    (result,) = in_order(lambda _, stopper: work(stopper), [None], threads=1)
    return result
