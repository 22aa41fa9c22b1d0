"""ASGI middleware that refuses every request without the engine's key.

vLLM's own check leaves out /invocations and other routes, and trtllm-serve has none. This file is
copied to where the server imports it, in an environment that does not have cog-llm.
"""

import hmac
import os
from typing import Any

VARIABLE = "COG_LLM_RUN_KEY"


class RequireKey:
    """Answers 401 unless a request has the key that is in the environment."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[VARIABLE]}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})
