"""Cog's own HTTP server, without Docker."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sys
from pathlib import Path

import httpx

from ...config import Settings
from ...errors import EngineStartFailed, find_error
from ...system.log import logger
from ...system.net import listen, url_of
from ...system.process import Child, RunFolder
from ...system.shipped import IMPORT_ROOT, PREDICTOR
from .predictor import SETTINGS_VARIABLE, predictor_class
from .schema import openapi_document


async def serve_cog(settings: Settings, host: str, port: int) -> None:
    """Serve until cancelled, and then let running predictions finish for a while."""
    with listen(host, port) as probe:  # a taken port gets our message, and port 0 a number
        (host, port), url = probe.getsockname()[:2], url_of(probe)
    server = start_cog(settings, f"[{host}]" if ":" in host else host, port)
    try:
        await _wait_until_ready(server, url)
        logger.info("Serving Cog's API at %s", url)
        try:
            await server.wait()
        except asyncio.CancelledError:
            server.send_signal(signal.SIGTERM)
            await server.wait(settings.drain_timeout)
            raise
        if server.exit_code != 0:
            raise EngineStartFailed(f"Cog's server {server.ending()}. It said:{server.cause()}")
    finally:
        await server.stop()


def start_cog(settings: Settings, host: str, port: int) -> Child:
    folder = RunFolder()
    (folder.path / ".cog").mkdir()
    document = openapi_document(predictor_class().run)
    (folder.path / ".cog" / "openapi_schema.json").write_text(json.dumps(document))
    # Cog runs its worker with whichever `python` comes first on PATH.
    launcher = folder.path / "bin" / "python"
    launcher.parent.mkdir()
    launcher.write_text('#!/bin/sh\nexec "$COG_LLM_PYTHON" "$@"\n')
    launcher.chmod(0o700)
    import_path = [str(IMPORT_ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = {
        "COG_MAX_CONCURRENCY": str(settings.max_concurrency),
        **os.environ,
        SETTINGS_VARIABLE: str(settings.hand_over(folder.path)),
        "COG_LLM_PYTHON": sys.executable,
        "COG_PREDICT_TYPE_STUB": f"{PREDICTOR}:Predictor",
        "PATH": os.pathsep.join([str(launcher.parent), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in import_path if p),
        "PORT": str(port),
    }
    command = [sys.executable, "-m", "cog.server.http", "--host", host]
    return Child(command, folder, env=env, cwd=folder.path, on_line=_relay)


def _relay(line: str) -> None:
    """Cog logs JSON. Show the model's lines as text, and Cog's own steps only to debug."""
    try:
        record = json.loads(line)
        message, level = record["fields"]["message"], record["level"]
    except (ValueError, KeyError, TypeError):
        logger.info("%s", line)
        return
    if record.get("target") in ("coglet::setup", "coglet::user"):
        logger.info("%s", message)
    else:
        logger.log(logging.WARNING if level == "WARN" else logging.DEBUG, "cog: %s", line)


async def _wait_until_ready(server: Child, url: str) -> None:
    async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as client:
        while not await server.wait(0.1):
            with contextlib.suppress(httpx.HTTPError, ValueError):
                health = (await client.get("/health-check")).json()
                if health["status"] in ("READY", "BUSY"):
                    return
                if health["status"] != "STARTING":
                    logs = str((health.get("setup") or {}).get("logs", ""))
                    raise find_error(logs) or EngineStartFailed(f"Setup failed: {logs[-2000:]}")
    raise EngineStartFailed(f"Cog's server {server.ending()}. It said:{server.cause()}")
