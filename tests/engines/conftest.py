import pytest

from tests.support.stand_ins import no_stand_in_failed  # noqa: F401
from tests.support.tiny_tokenizer import write_model


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """A second tiny model, to reload to."""
    return write_model(tmp_path_factory.mktemp("other"), "qwen3")
