"""Sends each request to one of an engine's servers, and resumes it if that server crashes."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace

from ..config import Settings
from ..engines import resume
from ..engines.base import Chunk, Engine, EngineRequest
from ..errors import EngineCrashed, EngineError, KVCacheTooSmall
from ..system.log import has_own_log, logger
from ..system.tasks import task_group
from .engine_process import EngineProcess
from .gathering import Pace
from .replica import Replica, State
from .routing import prefix_keys

# For its cached prefix, a replica may have this many more streams than the least busy one.
_SLACK_STREAMS = 2
_SLACK_SHARE = 0.25


class Supervisor:
    def __init__(self, engine: Engine, settings: Settings, count: int | None = None) -> None:
        self.engine = engine
        self._settings = settings
        self._changed = asyncio.Event()
        self._users = 0
        self._pace = Pace(settings.stream_interval)
        count = count or len(settings.engine_urls) or settings.replicas
        self.replicas = [self._new_replica(index) for index in range(count)]

    def _new_replica(self, index: int) -> Replica:
        return Replica(self.engine, self._settings, index, self._changed.set)

    @property
    def instance(self) -> EngineProcess:
        return self.replicas[0].instance

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    @property
    def healthy(self) -> bool:
        """True during a restart too, since requests then wait and are served."""
        return any(replica.state in (State.READY, State.RESTARTING) for replica in self.replicas)

    async def start(self, count: int | None = None) -> None:
        """Start the first `count` replicas, or all."""
        async with task_group() as group:
            for replica in self.replicas[:count]:
                group.create_task(replica.start())

    async def stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self.replicas))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A reply may take several requests, which must all reach the same weights."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._changed.set()

    async def retire(self, index: int) -> None:
        """Stop a replica once its streams have ended. The last to go waits for every reply."""
        replica = self.replicas[index]
        try:
            while True:
                others = [r for r in self.replicas if r is not replica and r.state is State.READY]
                replica.is_draining = bool(others)
                if not (replica.streams if others else self._users):
                    break
                self._changed.clear()
                await self._changed.wait()
        finally:
            replica.is_draining = False
        await replica.stop()

    async def revive(self, index: int) -> None:
        self.replicas[index] = self._new_replica(index)
        await self.replicas[index].start()

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Chunk, None]:
        ids: list[int] = []
        crashes = 0
        keys = prefix_keys(request) if len(self.replicas) > 1 else ()
        while True:
            replica = await self._choose(keys)
            instance = replica.instance
            rest = resume.remainder(request, ids)
            replica.streams += 1
            begun = 0.0
            before = 0
            crowd = 0
            try:
                size = self._pace.tokens_a_chunk(replica.streams)
                if size > 1:
                    rest = replace(rest, tokens_a_chunk=size)
                async with aclosing(instance.connection.generate(rest)) as chunks:
                    async for chunk in chunks:
                        instance.note_work()
                        ids += chunk.ids
                        crowd = max(crowd, replica.streams)
                        if not begun and chunk.ids:
                            begun = time.monotonic()
                            before = len(ids)
                        yield chunk
                return
            except EngineError as error:
                begun = 0
                failure = await self._failure_behind(error, replica, instance, crashes)
            finally:
                if begun and not request.scores:
                    self._pace.note(time.monotonic() - begun, len(ids) - before, crowd)
                replica.streams -= 1
                self._changed.set()
            if len(ids) >= request.max_tokens:
                return
            obstacle = resume.obstacle(request, ids, instance.connection.capabilities.limits)
            # One that a dead server merely refused did not kill it.
            if crashes and (instance.child or before):
                obstacle = "it has been through a crash already, and may be the cause"
            if obstacle:
                raise EngineCrashed(
                    f"The engine crashed ({failure}). This request cannot be resumed, because "
                    f"{obstacle}. Send it again."
                )
            crashes += 1
            level = logging.WARNING if has_own_log.get() else logging.DEBUG
            logger.log(level, "The engine crashed. Resuming after %d tokens.", len(ids))

    async def _failure_behind(
        self, error: EngineError, replica: Replica, instance: EngineProcess, crashes: int
    ) -> str:
        """How the server has failed. Raises if it has not, or if the stream has nowhere to go."""
        failure = (
            None if isinstance(error, KVCacheTooSmall) else await replica.health_check(instance)
        )
        self._raise_if_all_have_ended()
        if failure is None:
            raise error
        others = [r for r in self.replicas if r is not replica and r.state is State.READY]
        if instance.child or (others and crashes < len(self.replicas)):
            return failure
        if instance.failure is None:
            raise error
        raise self.engine.timeout_error(
            f"The server at engine_url has failed: {failure}. Restart it, or raise "
            "stall_timeout if it is only busy."
        ) from None

    async def _choose(self, keys: Sequence[int]) -> Replica:
        while True:
            able = [replica for replica in self.replicas if replica.takes_requests]
            while able:
                able.remove(replica := _best(able, keys))
                # A death that the watcher has yet to see would cost the request its one retry.
                if not replica.instance.death():
                    replica.prefixes.add(keys)
                    return replica
            self._raise_if_all_have_ended()
            self._changed.clear()
            await self._changed.wait()

    def _raise_if_all_have_ended(self) -> None:
        if all(replica.error for replica in self.replicas) and (error := self.replicas[-1].error):
            raise type(error)(error.detail) from None


def _best(replicas: Sequence[Replica], keys: Sequence[int]) -> Replica:
    """The one with the most of the prompt cached, among those that are about the least busy."""
    if len(replicas) == 1:
        return replicas[0]
    replicas = [r for r in replicas if r.state is State.READY and not r.is_draining] or replicas
    least = min(replica.streams for replica in replicas)
    limit = least + max(_SLACK_STREAMS, least * _SLACK_SHARE)
    near = [replica for replica in replicas if replica.streams <= limit]
    return min(near, key=lambda replica: (-replica.prefixes.shared(keys), replica.streams))
