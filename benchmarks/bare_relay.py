"""The least that a relay can do: parse each of the engine's chunks, and send it on.

python bare_relay.py ENGINE_PORT OWN_PORT
"""

import json
import sys

import aiohttp
from aiohttp import web


async def make_app(engine):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def relay(request):
        async with session.post(engine, json=await request.json()) as upstream:
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            async for line in upstream.content:
                if line.startswith(b"data: {"):
                    await response.write(f"data: {json.dumps(json.loads(line[6:]))}\n\n".encode())
            await response.write(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", relay)
    return app


if __name__ == "__main__":
    app = make_app(f"http://127.0.0.1:{sys.argv[1]}/v1/completions")
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), backlog=4096, access_log=None)
