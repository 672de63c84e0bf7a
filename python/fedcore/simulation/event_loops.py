"""Awaits managers' coroutines from plain code, whether or not an event loop is running."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

from fedcore.runtime import workers

Wait: TypeAlias = Callable[[Awaitable[Any]], Any]


@contextlib.contextmanager
def private_loop() -> Iterator[Wait]:
    """Gives `wait(awaitable)`. One loop serves every call, so managers may keep locks and tasks.

    It runs in the caller's thread unless, as in Jupyter, another loop already does.
    """
    loop = asyncio.new_event_loop()
    with contextlib.closing(loop), concurrent.futures.ThreadPoolExecutor(1) as thread:

        def wait(awaitable: Awaitable[Any]) -> Any:
            if not _is_loop_running():
                return loop.run_until_complete(awaitable)
            # Made here, the task has the caller's context variables.
            task = asyncio.ensure_future(awaitable, loop=loop)
            running = thread.submit(loop.run_until_complete, task)
            try:
                return workers.result_of(running)
            finally:
                if not running.done():  # The caller was interrupted.
                    loop.call_soon_threadsafe(task.cancel)
                    concurrent.futures.wait([running])

        try:
            yield wait
        finally:
            wait(_shut_down(loop))


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _shut_down(loop: asyncio.AbstractEventLoop) -> None:
    others = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await loop.shutdown_asyncgens()
    await loop.shutdown_default_executor()
