"""The threads that chunks of clients run on. TensorFlow and the kernels release the GIL."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from fedcore.tensorflow.across_clients import Progress

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_thread = threading.local()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    # Threads start on demand. The spare ones serve folds and calls from users' other threads.
    return concurrent.futures.ThreadPoolExecutor(
        4 * available_cores() + 4, "fedcore", lambda: setattr(_thread, "is_worker", True)
    )


class Stopper:
    """Ends the loops of a pass that has failed or been interrupted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[Progress] = set()
        self._is_stopped = False

    @contextlib.contextmanager
    def progress(self) -> Iterator[Progress]:
        # Taken from the thread, so that only a loop that ends well gives it back.
        progress = vars(_thread).pop("progress", None) or Progress()
        with self._lock:
            if self._is_stopped:
                raise concurrent.futures.CancelledError
            self._running.add(progress)
        try:
            yield progress
        finally:
            with self._lock:
                self._running.discard(progress)
                is_reusable = not self._is_stopped
        if is_reusable:
            _thread.progress = progress

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            running = list(self._running)
        for progress in running:
            progress.stop()


def in_order(
    work: Callable[[_Task, Stopper], _Result], tasks: Iterable[_Task], threads: int
) -> Generator[_Result, None, None]:
    """`work` of each task, on at most `threads` threads, with a bounded number waiting.

    The caller's thread only waits, so Ctrl-C reaches it at once. Close the generator after use.
    """
    stopper = Stopper()
    if getattr(_thread, "is_worker", False):
        # A numpy_function has called a computation; waiting for the pool here could deadlock.
        yield from (work(task, stopper) for task in tasks)
        return
    waiting: collections.deque[concurrent.futures.Future[_Result]] = collections.deque()
    try:
        for task in tasks:
            while True:
                while waiting and waiting[0].done():
                    yield waiting.popleft().result()
                running = [future for future in waiting if not future.done()]
                if len(running) < threads and len(waiting) < 4 * threads:
                    break
                concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED)
            waiting.append(_pool().submit(work, task, stopper))
        while waiting:
            yield waiting.popleft().result()
    finally:
        stopper.stop()


def interruptibly(work: Callable[[Stopper], _Result]) -> _Result:
    (result,) = in_order(lambda _, stopper: work(stopper), [None], threads=1)
    return result
