"""The chat page's files: how they are served, and that every install has them."""

import io
import sys
import zipfile

import pytest

from cog_llm.cog.scaffold.wheel import wheel_bytes
from cog_llm.server.page.routes import STATIC
from tests.support import ROOT
from tests.support.processes import run_cli

FILES = {file.name: file.read_bytes() for file in STATIC.iterdir()}


@pytest.mark.slow
async def test_only_the_pages_own_files_need_no_key(serve):
    async with serve(api_key="k") as http:
        for name, content in FILES.items():
            response = await http.get("/" if name == "index.html" else f"/static/{name}")
            assert response.content == content
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy
            assert "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
        for path in ("/static/", "/static/%2e%2e/routes.py", "/metrics", "/openapi.json"):
            assert (await http.get(path)).status_code == 401
        described = await http.get("/openapi.json", headers={"authorization": "Bearer k"})
        assert not {"/", "/static/chat.js"} & described.json()["paths"].keys()


@pytest.mark.slow
def test_a_built_wheel_and_a_projects_wheel_have_the_page(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    assert run_cli(command=command, cwd=ROOT).returncode == 0
    for wheel in (next(tmp_path.glob("*.whl")), io.BytesIO(wheel_bytes())):
        folder = zipfile.Path(wheel, "cog_llm/server/page/static/")
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == FILES
