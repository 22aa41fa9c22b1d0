"""Concurrent work that a signal can always end, and whose errors keep their codes."""

import asyncio
import contextvars
import os
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from typing import TypeVar

T = TypeVar("T")

# transformers and the Hub's client import their parts lazily, and two threads that do so at once
# see them half made.
IMPORTING = threading.Lock()


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open a TaskGroup that raises its first failure itself, and not in a group."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


def in_daemon_thread(read: Callable[[], T]) -> Future[T]:
    """Start work that only reads. Unlike with `to_thread`, an exit does not wait for it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(read())
        except Exception as error:  # noqa: BLE001 - the caller raises it
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


async def in_background(read: Callable[[], T]) -> T:
    """Await `in_daemon_thread`."""
    return await asyncio.wrap_future(in_daemon_thread(read))


async def in_turn(work: Callable[[], T]) -> T:
    """Run work that keeps Python busy in one shared thread, since each more slows the loop."""
    return await asyncio.wrap_future(_one_thread().submit(work))


@cache
def _one_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


os.register_at_fork(after_in_child=_one_thread.cache_clear)
