"""Predictions against Cog's HTTP API."""

import asyncio
import contextlib

import httpx
from httpx_sse import aconnect_sse


class CogClient:
    def __init__(self, url):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.AsyncClient(base_url=url, timeout=200, trust_env=False, limits=limits)

    async def predict(self, **inputs):
        # Cog's pool of slots refuses a request that finds another one taking a slot. The tries
        # end long before a running prediction would, so a slot that is missing still shows.
        for _ in range(5):
            response = await self.http.post("/predictions", json={"input": inputs})
            if response.status_code != 409:
                break
            await asyncio.sleep(0.01)
        assert response.status_code == 200, response.text
        return response.json()

    async def text(self, **inputs):
        prediction = await self.predict(**inputs)
        assert prediction["status"] == "succeeded", prediction
        return "".join(prediction["output"] or [])

    @contextlib.asynccontextmanager
    async def stream(self, prediction_id=None, **inputs):
        """Start a prediction, and yield an iterator of (event, data)."""
        body = {"input": inputs} | ({"id": prediction_id} if prediction_id else {})
        while True:
            async with aconnect_sse(self.http, "POST", "/predictions", json=body) as source:
                # Cog frees a slot just after it has replied, so a full one may be free at once.
                if source.response.status_code != 409:
                    source.response.raise_for_status()
                    yield ((event.event, event.json()) async for event in source.aiter_sse())
                    return
            await asyncio.sleep(0.01)

    async def health(self):
        return (await self.http.get("/health-check")).json()["status"]


async def first_output(events):
    async for name, data in events:
        assert name != "completed", data
        if name == "output":
            return data["chunk"]
    raise AssertionError("the stream ended without output")


async def rest_of(events):
    """Return the text still to come, and the finished prediction."""
    seen = [event async for event in events]
    assert seen[-1][0] == "completed", seen[-1]
    return "".join(data["chunk"] for name, data in seen if name == "output"), seen[-1][1]
