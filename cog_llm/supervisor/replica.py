"""One of an engine's servers, kept running through its crashes.

STARTING     Its first start. Requests wait.
READY        It takes requests.
RESTARTING   A server that we launched died or stalled, and is being replaced. Requests wait.
UNREACHABLE  A server at `engine_url` stalled or failed. It is not ours to restart, so requests go
             to it if no other is READY, and a canary each second finds when it works again.
DOWN         It did not start, or failed `max_restarts` times in a row. Requests get E2004. If
             it was for want of memory, descriptors or disk, it is tried again now and then.
STOPPED      It was told to stop. Requests get E2006.

Only `_enter` changes the state, and only as TRANSITIONS allows.
"""

import asyncio
import contextlib
from collections.abc import Callable
from enum import Enum, auto

from ..config import Settings
from ..engines.base import Engine
from ..errors import CogLLMError, EngineStopped, EngineUnhealthy
from ..system.log import logger, phase
from ..system.resource_errors import shortage_behind
from .engine_process import EngineProcess, PortTaken
from .routing import SentPrefixes

_PORT_RETRIES = 3
# An engine that generated this long after its start was not in a crash loop.
_STABLE_SECONDS = 60.0
_PROBE_INTERVAL = 1.0
# What an engine logged longer than this before its last token does not explain a crash.
_LAST_WORDS = 2.0
_FIRST_BACKOFF = 0.25
_MAX_BACKOFF = 30.0


class State(Enum):
    STARTING = auto()
    READY = auto()
    RESTARTING = auto()
    UNREACHABLE = auto()
    DOWN = auto()
    STOPPED = auto()


TRANSITIONS = {
    State.STARTING: {State.READY, State.DOWN, State.STOPPED},
    State.READY: {State.RESTARTING, State.UNREACHABLE, State.DOWN, State.STOPPED},
    State.RESTARTING: {State.READY, State.DOWN, State.STOPPED},
    State.UNREACHABLE: {State.READY, State.DOWN, State.STOPPED},
    State.DOWN: {State.READY, State.STOPPED},
    State.STOPPED: set(),
}


class Replica:
    instance: EngineProcess  # from its first READY on

    def __init__(
        self, engine: Engine, settings: Settings, index: int, on_change: Callable[[], None]
    ) -> None:
        self.state = State.STARTING
        self.error: CogLLMError | None = None  # what requests get once it is DOWN or STOPPED
        self.restarts = 0
        self.streams = 0
        self.is_draining = False  # it finishes its streams, and is then stopped
        self.prefixes = SentPrefixes()
        self._engine = engine
        self._settings = settings
        self._on_change = on_change
        self._url = settings.engine_urls[index] if settings.engine_url else None
        self._share = engine.shares[index] if engine.shares else None
        is_alone = max(settings.replicas, len(settings.engine_urls)) == 1
        self._label = "" if is_alone else f" (replica {index})"
        self._watcher: asyncio.Task[None] | None = None
        self._prober: asyncio.Task[None] | None = None

    @property
    def takes_requests(self) -> bool:
        return self.state in (State.READY, State.UNREACHABLE)

    async def health_check(self, instance: EngineProcess) -> str | None:
        """After a stream's error: how its server has failed, if it has."""
        failure = await instance.health_check(self._settings.stall_timeout)
        if failure and instance is self.instance and self._url and self.state is State.READY:
            self._become_unreachable(failure)
        return failure

    def _become_unreachable(self, failure: str) -> None:
        async def probe() -> None:
            while self.state is State.UNREACHABLE:
                await asyncio.sleep(_PROBE_INTERVAL)
                if await self.instance.canary_failure(self._settings.stall_timeout) is None:
                    self._enter(State.READY)

        if self.state is State.READY:
            logger.error("The server at engine_url%s has failed: %s.", self._label, failure)
        self._enter(State.UNREACHABLE)
        self.prefixes = SentPrefixes()
        if self._prober is None or self._prober.done():
            self._prober = asyncio.create_task(probe())

    def _enter(self, state: State, error: CogLLMError | None = None) -> None:
        allowed = {self.state, *TRANSITIONS[self.state]}  # it may be DOWN again, for another reason
        assert state in allowed, f"{self.state} cannot become {state}"
        self.state = state
        self.error = error
        self._on_change()

    async def start(self) -> None:
        try:
            await self._bring_up()
        except CogLLMError as error:
            self._enter(State.DOWN, EngineUnhealthy(f"The engine did not start: {error}"))
            raise
        self._watcher = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        self._enter(
            State.STOPPED, EngineStopped("The model is shutting down. Send the request elsewhere.")
        )
        if self._watcher:
            tasks = [task for task in (self._watcher, self._prober) if task]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.instance.stop()

    async def _bring_up(self) -> None:
        with phase(f"Engine {self._engine.name}{self._label} ready"):
            for _ in range(_PORT_RETRIES):
                with contextlib.suppress(PortTaken):
                    return await self._start_process()
                logger.warning("Another program took the engine's port. Trying a new one.")
            return await self._start_process()

    async def _start_process(self) -> None:
        instance = EngineProcess(self._engine, self._url, self._share)
        try:
            await instance.wait_until_ready(self._settings.start_timeout)
        except BaseException:
            await instance.stop()
            raise
        self.instance = instance
        self.prefixes = SentPrefixes()
        self._enter(State.READY)

    async def _watch(self) -> None:
        if self._engine.capabilities.is_metered:
            return
        try:
            await (self._keep_running() if self.instance.child else self._keep_in_touch())
        except Exception as error:  # noqa: BLE001 - or waiting requests would hang
            logger.exception("The supervisor failed.")
            failure = EngineUnhealthy(f"The supervisor failed: {error!r}. Restart the model.")
            self._enter(State.DOWN, failure)
            await self.instance.stop()

    async def _keep_running(self) -> None:
        attempts: int | None = 0
        while attempts is not None:
            instance = self.instance
            ready_at = self.instance.last_sign
            failure = await instance.next_failure(self._settings.stall_timeout)
            if instance.last_sign - ready_at > _STABLE_SECONDS:
                attempts = 0
            self._enter(State.RESTARTING)
            streams = self.streams
            await instance.stop(failure)
            self._report_crash(instance, failure, streams)
            attempts = await self._restart(failure, attempts)

    async def _restart(self, failure: str, attempts: int) -> int | None:
        """Returns the attempts in a row so far, or None if it stays down."""
        may_pass = False
        while self.state is not State.READY:
            if attempts >= self._settings.max_restarts and not (may_pass and self.error):
                then = "It is tried again" if may_pass else "Fix the cause in the log, then restart"
                down = EngineUnhealthy(
                    f"The engine is down after {attempts} restarts in a row ({failure}). {then} "
                    f"{'until the machine has room for it' if may_pass else 'the model'}."
                )
                logger.error("%s", down)
                self._enter(State.DOWN, down)
                if not may_pass:
                    return None
            await asyncio.sleep(min(_FIRST_BACKOFF * 2 ** min(attempts, 16), _MAX_BACKOFF))
            attempts += 1
            self.restarts += 1
            try:
                await self._bring_up()
            except Exception as error:
                may_pass = shortage_behind(error) is not None
                if not (may_pass or isinstance(error, CogLLMError)):
                    raise
                logger.error("%s", error)
                failure = getattr(error, "detail", str(error)).partition(". ")[0]
        return 0 if may_pass else attempts

    def _report_crash(self, instance: EngineProcess, failure: str, streams: int) -> None:
        assert instance.child
        said = instance.child.recent_cause(instance.clock() - instance.last_sign + _LAST_WORDS)
        broken = f" It had {streams} running streams, which resume if they can." * bool(streams)
        said = said and f" Its log says:{said}"
        logger.error("The engine%s failed: %s.%s%s", self._label, failure, broken, said)

    async def _keep_in_touch(self) -> None:
        patience = self._settings.stall_timeout
        while True:
            stalled = self.instance
            failure = await stalled.next_failure(patience)
            self.instance = stalled.reconnected()
            self._become_unreachable(failure)
            await stalled.stop(failure)  # which fails its streams
