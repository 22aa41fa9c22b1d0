"""The process that runs a machine's engine, for as long as any worker is connected to it.

    python -m cog_llm.beam.host LISTENING_SOCKET

Beam's own sharing keeps a model inside the first worker that asks for it, so the others lose the
model when that worker ends, and nothing ever stops it. This process belongs to no worker.
"""

import asyncio
import contextlib
import json
import logging
import socket
import sys
from collections import deque
from dataclasses import replace

from .. import errors
from ..llm import LLM
from ..system.log import logger
from ..system.process import RunFolder
from . import protocol

_ATTEMPTS = 3
_RETRY_SECONDS = 0.5


class _Relay(logging.Handler):
    """Hands each log line to one worker, since a runner collects only its workers' logs."""

    def __init__(self) -> None:
        super().__init__()
        self.readers: list[asyncio.StreamWriter] = []
        self._lines: deque[protocol.Log] = deque(maxlen=1000)
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(protocol.Log(record.levelno, self.format(record)))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.deliver)

    def deliver(self) -> None:
        while self.readers and self._lines:
            _send(self.readers[0], self._lines.popleft())


class Host:
    """Serves the workers' connections, and stops the engine when the last has closed."""

    def __init__(self) -> None:
        self._relay = _Relay()
        self._workers: set[asyncio.StreamWriter] = set()
        self._spec: asyncio.Future[protocol.EngineSpec] = asyncio.Future()
        self._started: asyncio.Future[LLM | errors.CogLLMError] = asyncio.Future()
        self._slots = asyncio.Semaphore()
        self._ending = asyncio.Event()
        self._stopped = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        logger.addHandler(self._relay)
        server = await asyncio.start_unix_server(self._serve, sock=listener, backlog=4096)
        engine = asyncio.create_task(self._keep_engine())
        await self._ending.wait()
        engine.cancel()
        await asyncio.wait([engine])
        # Only now is the address given up, so the next engine finds the memory free.
        server.close()
        self._stopped.set()
        await asyncio.sleep(0)

    async def _keep_engine(self) -> None:
        """Start the engine that the first worker asks for, and run it until cancelled."""
        spec = await self._spec
        settings = spec.settings
        folder = None
        logger.setLevel(settings.log_level.upper())
        # Rows beyond these wait here, so no batch is too large for the pipeline's queue.
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        try:
            if spec.template is not None:
                folder = RunFolder()
                path = folder.path / "chat_template.jinja"
                path.write_text(spec.template, encoding="utf-8")
                settings = replace(settings, chat_template=path)
            async with LLM(settings) as llm:
                self._started.set_result(llm)
                await asyncio.Future()  # until cancelled
        except Exception as cause:  # noqa: BLE001 - or the workers would wait for ever
            error = _coded(cause)
            if folder:
                error.detail = error.detail.replace(str(path), spec.template_name)
            if not self._started.done():
                self._started.set_result(error)
        finally:
            if folder:
                folder.remove()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            if not protocol.is_same_user(writer.get_extra_info("socket")):
                return
            if not self._ending.is_set():
                self._workers.add(writer)
                with contextlib.suppress(OSError, EOFError):
                    answer = asyncio.create_task(
                        self._answer(await protocol.receive(reader), writer)
                    )
                    try:
                        await reader.read()
                    finally:
                        answer.cancel()
                self._workers.remove(writer)
                if not self._workers:
                    self._ending.set()
            if self._ending.is_set():
                await self._stopped.wait()

    async def _answer(
        self, request: protocol.EngineSpec | dict[int, str], writer: asyncio.StreamWriter
    ) -> None:
        if isinstance(request, protocol.EngineSpec) and not self._spec.done():
            self._spec.set_result(request)
        self._relay.readers.append(writer)
        self._relay.deliver()
        try:
            if not self._spec.done():  # a batch for a host that has been replaced
                writer.write_eof()
                return
            llm = await asyncio.shield(self._started)
            if not isinstance(llm, LLM):
                _send(writer, llm)
                self._ending.set()  # so that the runner's next try starts afresh
            elif isinstance(request, protocol.EngineSpec):
                _send(writer, protocol.READY)
            else:
                await self._run_batch(llm, request, writer)
        finally:
            self._relay.readers.remove(writer)

    async def _run_batch(
        self, llm: LLM, batch: dict[int, str], writer: asyncio.StreamWriter
    ) -> None:
        async def run_row(number: int, inputs: str) -> None:
            async with self._slots:
                _send(writer, protocol.RowOutcome(number, await generate_row(llm, inputs)))

        try:
            async with asyncio.TaskGroup() as group:
                for number, inputs in batch.items():
                    group.create_task(run_row(number, inputs))
        except ExceptionGroup as failures:
            error = _coded(failures.exceptions[0])
            self._relay.deliver()
            _send(writer, error)
            if isinstance(error, errors.EngineUnhealthy):
                self._ending.set()  # so that the runner's next try gets a new engine


async def generate_row(llm: LLM, inputs: str) -> protocol.Outcome:
    """Return the row's reply or its own error. Raise what is not its fault."""
    attempt = 1
    while True:
        try:
            return await llm.generate(**json.loads(inputs))
        except (errors.EngineCrashed, errors.QueueFull):
            # Nobody has read the part that was written, so the row can start over.
            if attempt == _ATTEMPTS:
                raise
        except errors.CogLLMError as error:
            if error.fault == "request":
                return error
            raise
        await asyncio.sleep(_RETRY_SECONDS * attempt)
        attempt += 1


def _coded(cause: Exception) -> errors.CogLLMError:
    if isinstance(cause, errors.CogLLMError):
        return cause
    logger.error("The engine's host failed unexpectedly.", exc_info=cause)
    return errors.InternalError(f"The engine's host failed: {cause!r}. Its log has the details.")


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    if not writer.is_closing():
        writer.write(protocol.pack(message))


async def _main(descriptor: int) -> None:
    await Host().run(socket.socket(fileno=descriptor))


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1])))
