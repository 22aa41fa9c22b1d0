"""The routes for health checks and Prometheus."""

from dataclasses import asdict

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from ..errors import EngineUnhealthy
from .routing import AppLLM, AppMetrics
from .streaming import Json

router = APIRouter()


@router.get("/health")
async def health(llm: AppLLM) -> Response:
    replicas = llm.status.replicas  # which raises until it has started
    if not llm.healthy:
        raise EngineUnhealthy("The engine does not generate. The server's log says why.")
    if len(replicas) == 1:
        return Json({"status": "ok"})
    return Json({"status": "ok", "replicas": [asdict(replica) for replica in replicas]})


@router.get("/metrics")
async def prometheus(metrics: AppMetrics) -> Response:
    return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)
