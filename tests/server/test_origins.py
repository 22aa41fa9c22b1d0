"""Which pages may use the server, by the headers that their browsers send."""

import pytest

from cog_llm import errors
from cog_llm.config import load_settings
from cog_llm.server.origins import Origins
from tests.support.processes import assert_refused, run_cli

from .support import CHAT, HI, error_of

APP = "https://app.example"
SHORT = HI | {"max_tokens": 2}
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "anthropic-version,content-type,x-api-key,x-stainless-os",
    "access-control-request-private-network": "true",
}
PROXIED = {"x-forwarded-for": "192.0.2.1"}
SAME = {"sec-fetch-site": "same-origin"}


def listed(value):
    return load_settings({"cors_origins": value}).cors_origins


def passes(origin, more=None, origins=(), has_key=False):
    headers = {"host": "127.0.0.1:8000", "content-type": "application/json", "origin": origin}
    headers |= more or {}
    return Origins(listed(origins), has_key=has_key).refusal("POST", headers) is None


@pytest.mark.parametrize(
    ("origin", "more"),
    [
        ("http://127.0.0.1:8000", {}),
        ("http://localhost:9000", {"host": "localhost:9000"}),  # a tunnel
        ("http://llm.localhost", {"host": "llm.localhost"}),
        ("http://[::1]:8000", {"host": "[::1]:8000"}),
        ("http://192.0.2.7:8000", {"host": "192.0.2.7:8000"}),
        ("https://llm.example", {"host": "llm.example"}),  # a proxy that keeps Host
        ("https://llm.example", SAME),  # and one that does not
        ("http://localhost:5173", SAME),
        ("http://192.0.2.7:8080", PROXIED),
        (APP, PROXIED),  # a proxy with CORS of its own
        ("chrome-extension://abcdef", {}),
        ("app://obsidian.md", {}),
    ],
)
def test_our_own_page_and_installed_programs_need_no_listing(origin, more):
    assert passes(origin, more)


@pytest.mark.parametrize(
    ("origin", "more"),
    [
        (APP, {}),
        (APP, {"sec-fetch-site": "cross-site"}),
        (APP, PROXIED | {"content-type": "text/plain"}),
        ("http://127.0.0.1:8001", {"sec-fetch-site": "same-site"}),
        ("http://localhost:8000", {}),
        ("null", {}),
        ("", {}),
        # A rebound page has our origin, and so may add headers or withhold its name.
        ("http://rebound.example:8000", {"host": "rebound.example:8000"}),
        ("http://rebound.example:8000", {"host": "rebound.example:8000"} | PROXIED),
        ("null", {"host": "rebound.example:8000"} | PROXIED),
        ("http://localhost.example:8000", {"host": "localhost.example:8000"}),
        ("http://127.0.0.1.example:8000", {"host": "127.0.0.1.example:8000"}),
    ],
)
def test_any_other_page_needs_the_key_or_a_listing(origin, more):
    assert not passes(origin, more)
    assert not passes(origin, more, "https://other.example")
    assert passes(origin, more, has_key=True)


@pytest.mark.parametrize(
    ("origins", "yes", "no"),
    [
        (APP, [APP], [f"{APP}.org", f"{APP}:8", "http://app.example", "https://appxexample"]),
        ("https://*.example", [APP, "https://a.b.example"], ["https://example", f"{APP}.org"]),
        ("http://localhost:*", ["http://localhost", "http://localhost:5"], ["http://localhost.a"]),
        ("http://a:1, http://[::1]:2", ["http://a:1", "http://[::1]:2"], ["http://a:12", "null"]),
        ("*", [APP, "null"], [""]),
    ],
)
def test_a_listing_matches_whole_origins(origins, yes, no):
    assert [origin for origin in yes + no if passes(origin, origins=origins)] == yes


def test_origins_are_read_as_people_write_them():
    assert load_settings().cors_origins == ()
    for value in (
        ["HTTPS://App.Example:443/", "http://b:81"],
        f"{APP}, http://b:81",
        f"{APP} http://b:81",
        f"[{APP}, http://b:81]",
        f'["{APP}", "http://b:81"]',
    ):
        assert listed(value) == (APP, "http://b:81")
    for value in ("null", "app.example", f"{APP}/chat", "http://a:99999", "http://*", "http://ü"):
        with pytest.raises(errors.InvalidConfig, match="cors_origins"):
            listed(value)


async def test_a_keyless_server_does_not_generate_for_a_stranger(serve, triton):
    async with serve() as http:
        triton.requests.clear()
        for response in [
            await http.options(CHAT, headers={"origin": APP} | PREFLIGHT),
            await http.post(CHAT, json=SHORT, headers={"origin": APP}),
            await http.post(CHAT, content=b"{}", headers={"origin": "null"}),
            await http.post(CHAT, json=SHORT, headers={"origin": "http://a.b", "host": "a.b"}),
        ]:
            assert error_of(response) == (403, "E1018", None)
            assert not [name for name in response.headers if name.startswith("access-control")]
        ruler = await http.put("/generate", json={"prompts": ["a"]}, headers={"origin": APP})
        assert ruler.json()[0].startswith("E1018")
        assert not triton.requests
        # Programs send no Origin, and may know the server by any name.
        assert (await http.post(CHAT, json=SHORT, headers={"host": "llm:8000"})).is_success
        assert error_of(await http.options(CHAT))[:2] == (405, "E1011")


async def test_a_listed_origin_can_read_streams_and_errors(serve):
    async with serve(cors_origins=APP, api_key="k") as http:
        page, keyed = {"origin": APP}, {"origin": APP, "authorization": "Bearer k"}
        responses = [
            preflight := await http.options(CHAT, headers=page | PREFLIGHT),
            await http.post(CHAT, json=SHORT, headers=page),
            await http.post(CHAT, json=SHORT, headers=keyed),
            await http.post(CHAT, json=SHORT | {"stream": True}, headers=keyed),
            await http.post(CHAT, json={}, headers=keyed),
            await http.get("/nowhere", headers=keyed),
        ]
        assert [response.status_code for response in responses] == [204, 401, 200, 200, 400, 404]
        for response in responses:
            assert response.headers.get_list("access-control-allow-origin") == [APP]
            assert response.headers["vary"] == "origin"
        granted = [preflight.headers[name.replace("request", "allow")] for name in [*PREFLIGHT][1:]]
        assert [preflight.headers["access-control-allow-methods"], *granted] == [
            *PREFLIGHT.values()
        ]
        other = {"origin": "https://other.example"}
        assert (await http.options(CHAT, headers=other | PREFLIGHT)).status_code == 403
        stream = await http.post(CHAT, json=SHORT | {"stream": True}, headers=keyed | other)
        assert stream.is_success
        assert "access-control-allow-origin" not in stream.headers
        # Only OPTIONS is a preflight.
        assert (await http.post(CHAT, json=SHORT, headers=page | PREFLIGHT)).status_code == 401


@pytest.mark.slow
def test_cogs_server_refuses_the_setting():
    assert_refused(run_cli("serve", "--api", "cog", "--cors-origins", APP), "cors_origins")
