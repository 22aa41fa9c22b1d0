"""The routes for health checks and Prometheus."""

from collections.abc import Sequence
from dataclasses import asdict

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from ..errors import EngineUnhealthy
from .dialect import Dialect, Route
from .streaming import Json


class Monitoring(Dialect):
    def routes(self) -> Sequence[Route]:
        return [("GET", "/health", self.health), ("GET", "/metrics", self.prometheus)]

    async def health(self) -> Response:
        if not (self.llm.info and self.llm.healthy):  # the first raises until it has started
            raise EngineUnhealthy("The engine does not generate. The server's log says why.")
        replicas = [asdict(replica) for replica in self.llm.status.replicas]
        return Json({"status": "ok"} | ({"replicas": replicas} if replicas[1:] else {}))

    async def prometheus(self) -> Response:
        return Response(self.metrics.render(), media_type=CONTENT_TYPE_LATEST)
