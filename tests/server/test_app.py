"""`create_app` as an ordinary ASGI app: called directly, mounted in another, and under uvicorn."""

import asyncio

import httpx
import pytest

from cog_llm import LLM, SyncLLM, create_app, limits
from tests.support.processes import eventually
from tests.support.scripted_triton import HANG

from .support import CHAT, HI, client_of, error_of, mounted, samples, under_uvicorn

SHORT = HI | {"max_tokens": 2}
KEY = {"authorization": "Bearer k"}
APP = "https://app.example"
POSTS = {
    CHAT: SHORT,
    "/v1/completions": {"prompt": "hi", "max_tokens": 2},
    "/v1/responses": {"input": "hi", "max_output_tokens": 2},
    "/v1/messages": SHORT,
}


def client(app, path=""):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://app{path}")


async def test_each_dialect_answers_whole_and_streamed_without_a_server(shared_llm):
    async with client(create_app(shared_llm)) as http:
        for path, body in POSTS.items():
            whole = await http.post(path, json=body)
            assert whole.json()["model"] == shared_llm.info.name
            stream = await http.post(path, json=body | {"stream": True})
            assert stream.headers["content-type"] == "text/event-stream; charset=utf-8"
            last = stream.text.split("\n\n")[-2]
            assert any(word in last for word in ("[DONE]", "response.incomplete", "message_stop"))


async def test_the_openapi_document_describes_the_bodies(shared_llm):
    async with client(create_app(shared_llm)) as http:
        document = (await http.get("/openapi.json")).json()
    body = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]
    assert body["schema"] == {"$ref": "#/components/schemas/ChatBody"}
    fields = document["components"]["schemas"]["ChatBody"]["properties"]
    assert {"messages", "temperature"} <= fields.keys()


async def test_it_answers_503_until_the_model_starts_and_after_it_closes(triton, tiny_model):
    async def assert_stopped():
        responses = [await http.post(path, json=body) for path, body in POSTS.items()]
        responses += [await http.get(path) for path in ("/health", "/v1/models")]
        responses.append(await http.post("/tokenize", json={"prompt": "hi"}))
        assert {error_of(response) for response in responses} == {(503, "E2006", None)}
        assert (await samples(http))["cog_llm_healthy",] == 0

    llm = LLM(tiny_model, engine_url=triton.url)
    async with client(create_app(llm)) as http:
        await assert_stopped()
        async with llm:
            assert (await http.post(CHAT, json=SHORT)).status_code == 200
        await assert_stopped()


def test_a_blocking_model_is_refused(tiny_model):
    with pytest.raises(TypeError, match="SyncLLM"):
        create_app(SyncLLM(tiny_model))


async def test_an_unexpected_failure_is_coded_logged_and_counted(shared_llm, monkeypatch, caplog):
    monkeypatch.setattr(shared_llm, "prepare", lambda *arguments, **options: 1 / 0)
    async with client(create_app(shared_llm)) as http:
        assert error_of(await http.post(CHAT, json=SHORT)) == (500, "E2008", None)
        assert (await samples(http))["cog_llm_http_requests_total", CHAT, "500"] == 1
    assert "ZeroDivisionError" in caplog.text


async def test_mounted_it_keeps_its_key_origins_limits_and_labels(triton, tiny_model):
    llm = LLM(tiny_model, engine_url=triton.url, api_key="k", cors_origins=APP)
    app = mounted(llm)
    async with llm, client(app) as outer, client(app, "/llm") as http:
        assert (await outer.get("/mine")).json() == "mine"
        assert (await outer.get("/llm")).headers["location"] == "http://app/llm/"
        for path in ("/", "/static/chat.js", "/health"):
            assert (await http.get(path)).status_code == 200
        for path in ("/v1/models", "/metrics", "/openapi.json", "/llm/health"):
            assert error_of(await http.get(path))[:2] == (401, "E1010")
        assert (await http.post("/v1/messages", json=SHORT)).json()["type"] == "error"

        reply = await http.post(CHAT, json=SHORT, headers=KEY | {"origin": APP})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, APP)
        preflight = {"origin": "https://other.example", "access-control-request-method": "POST"}
        assert error_of(await http.options(CHAT, headers=preflight))[:2] == (403, "E1018")
        huge = await http.post(CHAT, content=bytes(limits.MAX_BODY_BYTES + 1), headers=KEY)
        assert error_of(huge)[:2] == (413, "E1009")
        for path in ("/nowhere", "/v1/models/other"):
            assert (await http.get(path, headers=KEY)).status_code == 404
        counted = await samples(http, headers=KEY)
    assert {key[1:] for key in counted if key[0] == "cog_llm_http_requests_total"} == {
        *((path, "200") for path in ("/", "/static/chat.js", "/health", CHAT)),
        *(("other", status) for status in ("401", "403", "404")),
        (CHAT, "413"),
        ("/v1/models/{name:path}", "404"),
    }


async def test_under_plain_uvicorn_it_serves_and_sees_clients_leave(shared_llm, triton):
    async with under_uvicorn(create_app(shared_llm)) as url, client_of(url) as http:
        stream = await http.sdk.chat.completions.create(**SHORT, stream=True)
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"
        triton.script = [HANG]
        for is_streamed in (False, True):
            request = asyncio.create_task(http.post(CHAT, json=HI | {"stream": is_streamed}))
            await eventually(lambda: triton.open_streams == 1)
            request.cancel()
            await eventually(lambda: triton.open_streams == 0, 10)
        assert (await samples(http))["cog_llm_http_requests_total", CHAT, "499"] == 2
