"""A model that reasons, over a Triton that takes grammars."""

from functools import partial

import pytest

from tests.support.scripted_triton import INPUTS, ScriptedTriton
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, write_model, write_tokenizer

from ..dialects import Speaker, claude

# It shows past reasoning and the switch, so that a test can see them reach the prompt.
_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
).replace("{{ mood }}", "{% if enable_thinking is defined %}[{{ enable_thinking }}]{% endif %}")


@pytest.fixture(scope="module")
def new_triton():
    inputs = [*INPUTS, "guided_decoding_guide", "guided_decoding_guide_type"]
    return partial(ScriptedTriton, inputs, {"guided_decoding_backend": "xgrammar"})


@pytest.fixture(scope="module")
def shared_settings(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("thinker"), max_position_embeddings=4096)
    return {"model": write_tokenizer(folder, _TEMPLATE), "stream_interval": 0}


@pytest.fixture
def speaker(triton, tokenizers):
    return Speaker(triton, tokenizers["byte-fallback"])


@pytest.fixture
async def http(http, speaker):
    async with claude(http) as http.claude:
        yield http
