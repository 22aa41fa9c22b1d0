"""One life of an engine's server: started or reached, probed, watched, and in the end stopped."""

import asyncio
import contextlib
import re
import time
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from ..engines.base import Connection, Engine, EngineRequest
from ..engines.placement import Share
from ..errors import CogLLMError, EngineStartFailed, EngineStartTimeout, StorageError
from ..system.log import logger
from ..system.net import LOOPBACK, free_port, public_url
from ..system.process import Child, RunFolder
from ..system.process.child import has_died, on_exit
from ..system.process.guardian import CORES_VARIABLE
from ..system.resource_errors import is_own_shortage
from ..system.transport import StreamingClient

_PORT_TAKEN = re.compile(r"already in use", re.I)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|bad_alloc|Cannot allocate memory|not enough GPU memory"
    r"|No (available|enough gpu) memory|larger than the available KV cache"
    r"|(Free|Available) memory on .* less",
    re.I,
)
_PROBE_INTERVAL = 0.05
# How long a server that is said to be running may refuse connections.
_CONNECT_PATIENCE = 2.0
_WATCH_INTERVAL = 0.2
_REPORT_INTERVAL = 15.0
# A stream can see a death before the watcher does.
_DEATH_LAG = 1.0


class PortTaken(EngineStartFailed):
    """Another program took the port between our choosing it and the engine binding it."""

    def __str__(self) -> str:
        return str(EngineStartFailed(self.detail))


class EngineProcess:
    connection: Connection  # once it is ready

    def __init__(self, engine: Engine, url: str | None, share: Share | None = None) -> None:
        """Launch the engine's server on its share of the machine, or use the one at `url`."""
        self.failure: str | None = None
        self.retired = asyncio.Event()
        self.child: Child | None = None
        self.clock = time.monotonic  # by which silence is judged
        self.last_sign = self.clock()  # of work, on any stream
        self._engine = engine
        self._folder: Path | None = None
        self._vital_names: tuple[str, ...] = ()
        self._sickness: str | None = None
        self._examination: asyncio.Task[str | None] | None = None
        self._alarm = asyncio.Event()  # for the watcher to look now
        self._first_death: str | None = None  # which may bring about others before we look
        self._vital: dict[psutil.Process, str] = {}
        self.url = url or self._launch(share or Share())
        address = engine.address(httpx.URL(self.url))
        self.client = StreamingClient(address, engine.api_key, keeps_alive=engine.keeps_alive)

    def reconnected(self) -> "EngineProcess":
        """A new client for the same server, so that the streams of this one can be ended."""
        other = EngineProcess(self._engine, self.url)
        other.connection = replace(self.connection, client=other.client)
        return other

    def _launch(self, share: Share) -> str:
        folder = RunFolder()
        port = free_port()
        try:
            launch = self._engine.launch(folder.path, port)
            own = {"CUDA_VISIBLE_DEVICES": share.gpus, CORES_VARIABLE: share.cores}
            own_env = {name: ",".join(map(str, items)) for name, items in own.items() if items}
            self.child = Child(
                launch.command,
                folder,
                env={**launch.env, **own_env},
                cwd=folder.path,
                on_line=lambda line: logger.debug("engine: %s", line),
                secrets=[self._engine.api_key or "", *launch.secrets],
            )
        except BaseException as error:
            folder.remove()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot set up {folder.path}: {error}.") from error
            raise
        self._folder = folder.path
        self._vital_names = tuple(launch.required_processes)
        return f"http://{LOOPBACK}:{port}"

    async def wait_until_ready(self, seconds: float) -> None:
        """Return once the server has produced a token, which its health check does not prove."""
        proof = asyncio.create_task(self._prove())
        try:
            started = time.monotonic()
            deadline = started + seconds
            next_report = started + _REPORT_INTERVAL
            while not (await asyncio.wait([proof], timeout=0.1))[0] or proof.exception():
                self._find_vital(is_starting=True)
                if self.child and (proof.done() or self.death()):
                    # The command may be about to exit, and its code and its log say more.
                    await self.child.wait(1)
                    if self.death():
                        raise self._exit_error(self.child)
                if proof.done():
                    proof.result()
                if time.monotonic() > next_report:
                    next_report += _REPORT_INTERVAL
                    self._report_progress(time.monotonic() - started)
                if time.monotonic() > deadline:
                    log = f" Its log says:{self.child.cause()}" if self.child else ""
                    raise EngineStartTimeout(
                        f"The {self._engine.name} engine was not ready after {seconds:g} s. Raise "
                        f"start_timeout if the model needs longer.{log}"
                    )
        finally:
            proof.cancel()
            await asyncio.gather(proof, return_exceptions=True)

    def _report_progress(self, seconds: float) -> None:
        lines = self.child.lines if self.child else ()
        # A progress bar redraws itself within one line.
        last = f" It says: {lines[-1].rpartition(chr(13))[2][-200:]}" if lines else ""
        logger.info(
            "The %s engine is still starting, after %.0f s.%s", self._engine.name, seconds, last
        )

    async def _prove(self) -> None:
        started = time.monotonic()
        while True:
            try:
                connection = await self._engine.connect(self.client, self._folder)
                if connection:
                    break
            except httpx.HTTPError as error:
                if not self.child and time.monotonic() - started > _CONNECT_PATIENCE:
                    raise EngineStartFailed(
                        f"Nothing answers at {public_url(self.url)} ({type(error).__name__}). "
                        "Start the server there, or correct engine_url."
                    ) from None
            await asyncio.sleep(_PROBE_INTERVAL)
        self.connection = connection
        self._find_vital(is_starting=False)
        if not connection.capabilities.is_metered:
            await self._canary()
        if self.child:
            self.child.forget_log()  # the start's log would not explain a later crash

    def _find_vital(self, *, is_starting: bool) -> None:
        """A starting Triton runs its stub once without arguments, to see that it can.

        https://github.com/triton-inference-server/python_backend/blob/main/src/stub_launcher.cc
        """
        for process in self.child.processes() if self.child else ():
            with contextlib.suppress(psutil.Error, ValueError):
                program, *arguments = process.cmdline()
                parent = process.parent()
                if parent and parent.cmdline() == [program, *arguments]:
                    continue  # a fork that is about to run another program, and may soon end
                for name in (process.name(), Path(program).name):  # it may have changed either
                    if name.startswith(self._vital_names) and (arguments or not is_starting):
                        self._vital[process] = name

    def worker_pid(self) -> int | None:
        """The process that runs the model, if we launched it."""
        for prefix in reversed(self._vital_names):
            for process, name in self._vital.items():
                if name.startswith(prefix):
                    return process.pid
        return psutil.Process(self.child.pid).children()[0].pid if self.child else None

    def _exit_error(self, child: Child) -> CogLLMError:
        lost_port = any(_PORT_TAKEN.search(line) for line in child.lines)
        what = child.ending() if child.has_ended() else f"failed ({self.death()})"
        if any(map(_OUT_OF_MEMORY.search, child.lines)):
            what = f"ran out of memory and {what}"
        advice = f" {self._engine.memory_advice}" if "memory" in what else ""
        detail = f"The {self._engine.name} engine {what} while starting.{advice}"
        detail += f" Its log says:{child.cause()}"
        return PortTaken(detail) if lost_port else self._engine.start_error(detail, child.lines)

    async def health_check(self, patience: float) -> str | None:
        """After a stream's error, find whether the server has failed, or only that request.

        A server can outlive its workers, and then fails every request while it says it is healthy.
        """
        if self.connection.capabilities.is_metered:
            return None
        if not (self._examination and not self._examination.done()):
            self._examination = asyncio.create_task(self._examine(patience))
        failure = await asyncio.shield(self._examination)
        if failure and self.child:
            self._sickness = failure
            self._alarm.set()
            await self.retired.wait()
        return self.failure or failure

    async def _examine(self, patience: float) -> str | None:
        if self.retired.is_set():
            return self.failure
        # Other streams may still be reading what it sent before it failed.
        failure = await self.canary_failure(patience, "a request failed", trust_after=_DEATH_LAG)
        return self.death() or failure

    def note_work(self) -> None:
        self.last_sign = self.clock()

    async def next_failure(self, patience: float) -> str:
        """Wait until the server dies or stalls, and say how."""
        sign = f"no token came for {patience:g} s"
        names = {process.pid: name for process, name in self._vital.items()}

        def note_death(pid: int) -> None:
            self._first_death = self._first_death or f"{names[pid]} died"
            self._alarm.set()

        with on_exit(names, note_death):
            while not (death := self.death()):
                is_silent = self.clock() - self.last_sign > patience
                if is_silent and (failure := await self.canary_failure(patience, sign)):
                    return failure
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_INTERVAL):
                        await self._alarm.wait()
                self._alarm.clear()
        return death

    async def canary_failure(
        self, patience: float, sign: str = "", *, trust_after: float = 0
    ) -> str | None:
        """Any sign of work passes, since the canary may only be queued behind others."""
        sent = self.clock()
        canary = asyncio.create_task(self._canary())
        try:
            while self.last_sign < sent + trust_after:
                death = self.death() or self.failure
                if death:
                    return death
                if canary.done() and (not (error := canary.exception()) or is_own_shortage(error)):
                    return None
                if self.clock() - sent > patience or canary.done():
                    return f"{sign}, and then a canary request failed"
                await asyncio.wait([canary], timeout=_WATCH_INTERVAL)
            return None
        finally:
            canary.cancel()
            await asyncio.gather(canary, return_exceptions=True)

    async def _canary(self) -> None:
        request = EngineRequest(prompt_ids=[0], max_tokens=1)
        async with contextlib.aclosing(self.connection.generate(request)) as chunks:
            async for _ in chunks:
                self.note_work()

    def death(self) -> str | None:
        """Say which of the server's processes has died, if one has."""
        if self._first_death:
            return self._first_death
        if self.child and self.child.has_ended():
            return f"its process {self.child.ending()}"
        for process, name in self._vital.items():
            if has_died(process):
                return f"{name} died"
        return self._sickness

    async def stop(self, failure: str | None = None) -> None:
        """End the server. Its streams break, and find the reason in `failure`."""
        self.failure = self.failure or failure
        self.retired.set()
        try:
            if self.child:
                await self.child.stop()
        finally:
            await self.client.aclose()
