import pytest

from tests.support.file_server import FileServer
from tests.support.hub import TOKEN


@pytest.fixture
def hub(monkeypatch):
    with FileServer() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        for name in ("HF_HUB_CACHE", "HF_HOME", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield server
