"""The text pipeline without an engine, for a chat template and a reply that are given as text."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from huggingface_hub import snapshot_download

from cog_llm.engines.capabilities import YES, Capabilities
from cog_llm.generation.planning import Planner
from cog_llm.generation.prompts import PromptBuilder
from cog_llm.limits import Limits
from cog_llm.request.inputs import Inputs
from cog_llm.request.options import OPTIONS
from cog_llm.text.chat_template.capabilities import probe
from cog_llm.text.chat_template.encoder import ChatEncoder
from cog_llm.text.chat_template.renderer import ChatRenderer
from cog_llm.text.formats.recognition import recognise
from cog_llm.text.reasoning import Reasoning
from cog_llm.text.tokenizer import Tokenizer, load_pretrained
from cog_llm.text.tool_calls import ToolCall, ToolCallDelta

from . import SMOLLM2

EOS = 2
_VOCABULARY = 4096
_ANY_ENGINE = Capabilities("any", Limits(10**7, 10**7 - 1), dict.fromkeys(OPTIONS, YES))


@cache
def _small_tokenizer():
    """A folder with SmolLM2's tokenizer less its rarer tokens, so that it loads quickly."""
    source = Path(snapshot_download(SMOLLM2, allow_patterns=["config.json", "token*.json"]))
    content = json.loads((source / "tokenizer.json").read_bytes())
    model = content["model"]
    model["vocab"] = {token: i for token, i in model["vocab"].items() if i < _VOCABULARY}
    model["merges"] = [pair for pair in model["merges"] if pair.replace(" ", "") in model["vocab"]]
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "tokenizer.json").write_text(json.dumps(content))
    for name in ("config.json", "tokenizer_config.json"):
        Path(folder.name, name).write_bytes((source / name).read_bytes())
    return folder


@cache
def tokenizer_with(specials=()):
    pretrained = load_pretrained(Path(_small_tokenizer().name))
    pretrained.add_tokens(list(specials), special_tokens=True)
    return Tokenizer(pretrained)


def renderer_for(tokenizer, template=None, declared=None):
    encoder = ChatEncoder(tokenizer, template)
    capabilities = probe(encoder)
    return ChatRenderer(encoder, capabilities, recognise(encoder, capabilities, declared))


@lru_cache(maxsize=64)
def planner_for(tokenizer, template=None):
    return _planner(renderer_for(tokenizer, template))


def _planner(renderer):
    return Planner(_ANY_ENGINE, PromptBuilder(renderer, 10**7), [EOS])


@dataclass
class Parsed:
    """A reply's parts, by their kind."""

    parts: list

    def _of(self, kind):
        return [part for part in self.parts if isinstance(part, kind)]

    @property
    def reasoning(self):
        return "".join(part.text for part in self._of(Reasoning))

    @property
    def answer(self):
        return "".join(self._of(str))

    @property
    def text(self):
        return "".join(getattr(part, "inline", part) for part in self._of(str | Reasoning))

    @property
    def calls(self):
        return self._of(ToolCall)

    @property
    def deltas(self):
        return self._of(ToolCallDelta)

    @property
    def whole(self):
        return self.reasoning, self.answer, self.calls


class TextModel:
    """Renders prompts and parses replies as a model with this chat template would."""

    def __init__(self, template, specials=(), declared=None):
        self.tokenizer = tokenizer_with(tuple(specials))
        self.renderer = renderer_for(self.tokenizer, template, declared)
        self.planner = _planner(self.renderer)

    def plan(self, **inputs):
        asked = {} if "messages" in inputs else {"prompt": "Hi"}
        return self.planner.plan(Inputs.parse(asked | {"max_tokens": 10**6} | inputs))

    def prompt(self, messages, **inputs):
        return self.plan(messages=messages, **inputs).prompt.text

    def ids(self, text):
        return self.tokenizer.encode_further(text)

    def parse(self, written, *, ends=True, **inputs):
        """Parse a reply, as text or ids. Unless the model `ends` it, it is cut off."""
        reply = self.plan(**inputs).new_reply()
        ids = self.ids(written) if isinstance(written, str) else written
        for token_id in [*ids, EOS] if ends else ids:
            if reply.finish_reason:
                break
            reply.feed(token_id)
        if not reply.finish_reason:
            reply.finish("length")
        return Parsed(reply.parts)
