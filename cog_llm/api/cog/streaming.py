"""Making Cog send each chunk when it is yielded.

Cog 0.23's worker reads an async generator to its end before it sends the first item, so a client
would get nothing until the reply is complete. What it does send item by item is a plain generator
that an async `run` returns. So inside that worker, and only there, `run` is wrapped to return one.

Cog cancels a prediction by cancelling the future of `run`, which by then has finished. To hear of
it, the call with which Cog makes that future is wrapped too.
https://github.com/replicate/cog/blob/main/crates/coglet-python/src/predictor.rs
"""

import asyncio
import functools
import queue
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import aclosing
from contextvars import ContextVar
from types import MethodType
from typing import Any

import coglet

_submit = asyncio.run_coroutine_threadsafe
# Completes when Cog cancels the prediction that this context belongs to.
_cancellation: ContextVar[Future[None]] = ContextVar("cancellation")


def send_chunks_as_they_come(predictor: Any) -> None:
    if coglet.server.active:
        asyncio.run_coroutine_threadsafe = _submit_and_hear_cancel  # type: ignore[assignment]
        predictor.run = MethodType(_returning_generator(type(predictor).run), predictor)


def _submit_and_hear_cancel(
    coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop
) -> Future[Any]:
    cancellation: Future[None] = Future()
    token = _cancellation.set(cancellation)
    try:
        future = _submit(coroutine, loop)
    finally:
        _cancellation.reset(token)
    cancel_future = future.cancel

    def cancel() -> bool:
        cancellation.cancel()
        return cancel_future()

    future.cancel = cancel  # type: ignore[method-assign]
    return future


def _returning_generator(run: Callable[..., AsyncGenerator[str, None]]) -> Callable[..., Any]:
    @functools.wraps(run)
    async def start(self: Any, **inputs: Any) -> Generator[str, None, None]:
        chunks: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        task = asyncio.create_task(_pump(run(self, **inputs), chunks))
        task.add_done_callback(lambda _: chunks.put(None))
        _cancellation.get().add_done_callback(lambda _: _cancel(task))
        return _drain(chunks, task)

    return start


async def _pump(source: AsyncGenerator[str, None], chunks: queue.SimpleQueue[str | None]) -> None:
    async with aclosing(source):
        async for chunk in source:
            chunks.put(chunk)


def _drain(
    chunks: queue.SimpleQueue[str | None], task: asyncio.Task[None]
) -> Generator[str, None, None]:
    """Runs on the thread that Cog gives this prediction."""
    try:
        yield from iter(chunks.get, None)
    except GeneratorExit:
        _cancel(task)
        raise
    task.result()


def _cancel(task: asyncio.Task[None]) -> None:
    task.get_loop().call_soon_threadsafe(task.cancel)
