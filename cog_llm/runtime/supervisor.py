"""Keeps an engine running, and its streams whole when it does not."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from ..config import Settings
from ..engines import resume
from ..engines.base import Engine, Event, Request
from ..errors import (
    CogLLMError,
    EngineCrashed,
    EngineError,
    EngineStopped,
    EngineUnhealthy,
    KVCacheTooSmall,
)
from ..system.log import logger, phase
from .instance import Instance, PortTaken

_PORT_RETRIES = 3
_WATCH_INTERVAL = 0.2
# A stream can see a death before the watch does.
_DEATH_LAG = 1.0
# An engine that generated this long after its start was not in a crash loop.
_STABLE_SECONDS = 60.0
_FIRST_BACKOFF, _MAX_BACKOFF = 0.25, 30.0


class Supervisor:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        self.restarts = 0
        self.instance: Instance | None = None
        self._settings = settings
        self._settled = asyncio.Event()  # clear only while the engine is (re)starting
        self._final: CogLLMError | None = None
        self._answering = True
        self._watcher: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        """True during a restart too, since requests then wait and are served."""
        return self._watcher is not None and self._final is None and self._answering

    async def start(self) -> None:
        try:
            instance = await self._bring_up()
        except CogLLMError as error:
            self._finish(EngineUnhealthy(f"The engine did not start: {error}"))
            raise
        self._watcher = asyncio.create_task(self._watch(instance))

    async def stop(self) -> None:
        self._finish(EngineStopped("The model is shutting down. Send the request elsewhere."))
        if self._watcher:
            self._watcher.cancel()
            await asyncio.gather(self._watcher, return_exceptions=True)
        if self.instance:
            await self.instance.stop()

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        ids: list[int] = []
        crashed_before = False
        while True:
            instance = await self._running()
            events = self.engine.generate(instance.client, resume.remainder(request, ids))
            try:
                async with contextlib.aclosing(events):
                    async for event in events:
                        instance.last_sign = time.monotonic()
                        ids += event.ids
                        yield event
                return
            except EngineError as error:
                failure = await self._explain(instance, error)
            if len(ids) >= request.max_tokens:
                return
            obstacle = resume.obstacle(request, ids, self.engine.limits)
            if crashed_before:
                obstacle = "it has been through a crash already, and may be the cause"
            if obstacle:
                raise EngineCrashed(
                    f"The engine crashed ({failure}). This request cannot be resumed, because "
                    f"{obstacle}. Send it again."
                )
            crashed_before = True
            logger.warning("The engine crashed. Resuming after %d tokens.", len(ids))

    async def _running(self) -> Instance:
        while True:
            await self._settled.wait()
            if self._final:
                raise type(self._final)(self._final.detail)
            assert self.instance
            if not self._settled.is_set():
                continue
            if not self.instance.death():
                return self.instance
            await self.instance.retired.wait()  # spare this request its one crash

    async def _explain(self, instance: Instance, error: EngineError) -> str:
        """Return the crash behind a stream's error. If there was none, raise."""
        if instance.child and not isinstance(error, KVCacheTooSmall):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DEATH_LAG):
                    await instance.examine()
                    await instance.retired.wait()
        if self._final:
            raise type(self._final)(self._final.detail) from None
        if instance.failure is None:
            raise error
        if not instance.child:
            raise self.engine.timeout_error(
                f"The server at engine_url has failed: {instance.failure}. Restart it, or raise "
                "stall_timeout if it is only busy."
            ) from None
        return instance.failure

    async def _bring_up(self) -> Instance:
        with phase(f"Engine {self.engine.name} ready"):
            for _ in range(_PORT_RETRIES):
                with contextlib.suppress(PortTaken):
                    return await self._start_instance()
                logger.warning("Another program took the engine's port. Trying a new one.")
            return await self._start_instance()

    async def _start_instance(self) -> Instance:
        instance = Instance(self.engine, self._settings.engine_url)
        try:
            await instance.wait_until_ready(self._settings.start_timeout)
        except BaseException:
            await instance.stop()
            raise
        self.instance = instance
        self._settled.set()
        return instance

    async def _watch(self, instance: Instance) -> None:
        if self.engine.is_metered:
            return
        try:
            await (self._keep_running if instance.child else self._keep_in_touch)(instance)
        except Exception as error:  # noqa: BLE001 - or waiting requests would hang
            logger.exception("The supervisor failed.")
            self._finish(EngineUnhealthy(f"The supervisor failed: {error!r}. Restart the model."))
            assert self.instance
            await self.instance.stop()

    async def _keep_running(self, instance: Instance) -> None:
        attempts = 0
        while True:
            ready_at = time.monotonic()
            failure = await self._await_failure(instance)
            if instance.last_sign - ready_at > _STABLE_SECONDS:
                attempts = 0
            self._settled.clear()
            await instance.stop(failure)
            assert instance.child
            logger.error("The engine failed: %s. Its log says:%s", failure, instance.child.cause())
            while not self._settled.is_set():
                if attempts >= self._settings.max_restarts:
                    self._finish(
                        EngineUnhealthy(
                            f"The engine is down after {attempts} restarts in a row ({failure}). "
                            "Mend the cause in the log, then restart the model."
                        )
                    )
                    logger.error("%s", self._final)
                    return
                await asyncio.sleep(min(_FIRST_BACKOFF * 2 ** min(attempts, 16), _MAX_BACKOFF))
                attempts += 1
                self.restarts += 1
                try:
                    instance = await self._bring_up()
                except CogLLMError as error:
                    logger.error("%s", error)
                    failure = error.detail.partition(". ")[0]

    async def _keep_in_touch(self, instance: Instance) -> None:
        """Someone else's server cannot be restarted. Fail its streams, and wait for its return."""
        while True:
            failure = await self._await_failure(instance)
            logger.error("The server at engine_url has failed: %s.", failure)
            self._answering = False
            stalled, instance = instance, Instance(self.engine, self._settings.engine_url)
            self.instance = instance
            await stalled.stop(failure)
            self._answering = await self._canary_failure(instance) is None

    async def _await_failure(self, instance: Instance) -> str:
        patience = self._settings.stall_timeout
        heard = instance.last_sign
        while not (death := instance.death()):
            if instance.last_sign != heard:
                self._answering = True
            stalled = time.monotonic() - instance.last_sign > patience
            if stalled and (failure := await self._canary_failure(instance)):
                return failure
            await asyncio.sleep(_WATCH_INTERVAL)
        return death

    async def _canary_failure(self, instance: Instance) -> str | None:
        """Any sign of work passes, since the canary may only be queued behind others."""
        patience = self._settings.stall_timeout
        sent = time.monotonic()
        canary = asyncio.create_task(instance.canary())
        try:
            while instance.last_sign < sent:
                if death := instance.death():
                    return death
                if time.monotonic() - sent > patience or (canary.done() and canary.exception()):
                    return f"no token came for {patience:g} s, and then a canary request failed"
                await asyncio.sleep(_WATCH_INTERVAL)
            return None
        finally:
            canary.cancel()
            await asyncio.gather(canary, return_exceptions=True)

    def _finish(self, error: CogLLMError) -> None:
        self._final = error
        self._settled.set()
