"""One of an engine's servers, kept running through its crashes.

STARTING     Its first start. Requests wait.
READY        It takes requests.
RESTARTING   A server that we launched died or stalled, and is being replaced. Requests wait.
UNREACHABLE  A server at `engine_url` stalled. It is not ours to restart, so requests still go to
             it, and the first sign of work makes it READY again.
DOWN         It did not start, or failed `max_restarts` times in a row. Requests get E2004.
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
from .instance import Instance, PortTaken

_PORT_RETRIES = 3
# An engine that generated this long after its start was not in a crash loop.
_STABLE_SECONDS = 60.0
_FIRST_BACKOFF, _MAX_BACKOFF = 0.25, 30.0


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
    State.DOWN: {State.STOPPED},
    State.STOPPED: set(),
}


class Replica:
    instance: Instance  # from its first READY on

    def __init__(self, engine: Engine, settings: Settings, on_change: Callable[[], None]) -> None:
        self.state = State.STARTING
        self.error: CogLLMError | None = None  # what requests get once it is DOWN or STOPPED
        self.restarts = 0
        self.streams = 0
        self._engine, self._settings, self._on_change = engine, settings, on_change
        self._watcher: asyncio.Task[None] | None = None

    @property
    def takes_requests(self) -> bool:
        """A death that the watcher has yet to see counts, or a request would lose its one retry."""
        return self.state in (State.READY, State.UNREACHABLE) and not self.instance.death()

    def _enter(self, state: State, error: CogLLMError | None = None) -> None:
        if state is not self.state:
            assert state in TRANSITIONS[self.state], f"{self.state} cannot become {state}"
            self.state, self.error = state, error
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
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
            await self.instance.stop()

    async def _bring_up(self) -> None:
        with phase(f"Engine {self._engine.name} ready"):
            for _ in range(_PORT_RETRIES):
                with contextlib.suppress(PortTaken):
                    return await self._start_instance()
                logger.warning("Another program took the engine's port. Trying a new one.")
            return await self._start_instance()

    async def _start_instance(self) -> None:
        instance = Instance(self._engine, self._settings.engine_url)
        try:
            await instance.wait_until_ready(self._settings.start_timeout)
        except BaseException:
            await instance.stop()
            raise
        self.instance = instance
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
        attempts = 0
        while True:
            instance, ready_at = self.instance, self.instance.last_sign
            failure = await instance.next_failure(self._settings.stall_timeout)
            if instance.last_sign - ready_at > _STABLE_SECONDS:
                attempts = 0
            self._enter(State.RESTARTING)
            await instance.stop(failure)
            assert instance.child
            logger.error("The engine failed: %s. Its log says:%s", failure, instance.child.cause())
            while self.state is State.RESTARTING:
                if attempts >= self._settings.max_restarts:
                    down = EngineUnhealthy(
                        f"The engine is down after {attempts} restarts in a row ({failure}). "
                        "Fix the cause in the log, then restart the model."
                    )
                    logger.error("%s", down)
                    return self._enter(State.DOWN, down)
                await asyncio.sleep(min(_FIRST_BACKOFF * 2 ** min(attempts, 16), _MAX_BACKOFF))
                attempts += 1
                self.restarts += 1
                try:
                    await self._bring_up()
                except CogLLMError as error:
                    logger.error("%s", error)
                    failure = error.detail.partition(". ")[0]

    async def _keep_in_touch(self) -> None:
        patience = self._settings.stall_timeout
        while True:
            stalled = self.instance
            failure = await stalled.next_failure(patience, lambda: self._enter(State.READY))
            logger.error("The server at engine_url has failed: %s.", failure)
            self.instance = stalled.reconnected()
            self._enter(State.UNREACHABLE)
            await stalled.stop(failure)  # which fails its streams
            if await self.instance.canary_failure(patience) is None:
                self._enter(State.READY)
