import pytest
from huggingface_hub import constants

from cog_llm.weights.sources import retry
from tests.support.file_server import FileServer
from tests.support.hub import TOKEN


@pytest.fixture(autouse=True)
def _no_pause_between_retries(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS", (0,) * len(retry.RETRY_DELAYS))
    monkeypatch.setattr(retry, "_CHECK_RETRY_DELAYS", (0, 0))


@pytest.fixture
def hub(monkeypatch):
    """A loopback Hub, for this process and its children."""
    with FileServer() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        for name in ("HF_HUB_CACHE", "HF_HOME", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        # The client read its variables when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
