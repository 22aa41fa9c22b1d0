"""Sends each request to one of an engine's servers, and resumes it if that server crashes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ..config import Settings
from ..engines import resume
from ..engines.base import Chunk, Engine, Request
from ..errors import EngineCrashed, EngineError, KVCacheTooSmall
from ..system.log import logger
from ..system.tasks import task_group
from .instance import Instance
from .replica import Replica, State


class Supervisor:
    def __init__(self, engine: Engine, settings: Settings, count: int = 1) -> None:
        self.engine = engine
        self._changed = asyncio.Event()
        self.replicas = [Replica(engine, settings, self._changed.set) for _ in range(count)]

    @property
    def instance(self) -> Instance:
        return self.replicas[0].instance

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    @property
    def healthy(self) -> bool:
        """True during a restart too, since requests then wait and are served."""
        return any(replica.state in (State.READY, State.RESTARTING) for replica in self.replicas)

    async def start(self) -> None:
        async with task_group() as group:
            for replica in self.replicas:
                group.create_task(replica.start())

    async def stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self.replicas))

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        ids: list[int] = []
        crashed_before = False
        while True:
            replica = await self._least_busy()
            instance = replica.instance
            chunks = instance.connection.generate(resume.remainder(request, ids))
            replica.streams += 1
            try:
                async with aclosing(chunks):
                    async for chunk in chunks:
                        instance.note_work()
                        ids += chunk.ids
                        yield chunk
                return
            except EngineError as error:
                if not isinstance(error, KVCacheTooSmall):
                    await instance.examine()
                self._raise_if_all_have_ended()
                if (failure := instance.failure) is None:
                    raise
                if not instance.child:
                    raise self.engine.timeout_error(
                        f"The server at engine_url has failed: {failure}. Restart it, or raise "
                        "stall_timeout if it is only busy."
                    ) from None
            finally:
                replica.streams -= 1
            if len(ids) >= request.max_tokens:
                return
            obstacle = resume.obstacle(request, ids, instance.connection.capabilities.limits)
            if crashed_before:
                obstacle = "it has been through a crash already, and may be the cause"
            if obstacle:
                raise EngineCrashed(
                    f"The engine crashed ({failure}). This request cannot be resumed, because "
                    f"{obstacle}. Send it again."
                )
            crashed_before = True
            logger.warning("The engine crashed. Resuming after %d tokens.", len(ids))

    async def _least_busy(self) -> Replica:
        while not (able := [replica for replica in self.replicas if replica.takes_requests]):
            self._raise_if_all_have_ended()
            self._changed.clear()
            await self._changed.wait()
        return min(able, key=lambda replica: (replica.state is not State.READY, replica.streams))

    def _raise_if_all_have_ended(self) -> None:
        if all(replica.error for replica in self.replicas) and (error := self.replicas[0].error):
            raise type(error)(error.detail) from None
