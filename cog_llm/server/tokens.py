"""Tokenising and detokenising for clients that have no tokenizer of their own."""

import asyncio
from collections.abc import Callable, Sequence, Sized
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field
from starlette.responses import Response

from ..errors import ConflictingInputs, InvalidArgument, UnsupportedOption, brief
from ..limits import MAX_PROMPT_BYTES, MAX_PROMPT_IDS, check_limit, text_size
from ..system.fast_json import Bulky
from ..system.tasks import in_turn
from ..text.tokenizer import Tokenizer
from .bodies import Body, Ids, Objects
from .dialect import Dialect, Route
from .openai.routes import OpenAi
from .openai.service import chosen_adapter, own_tokenizer, prompt_ids
from .streaming import Deferred, Json

T = TypeVar("T")

# lm-evaluation-harness drops its own tokenizer wherever it finds /tokenizer_info. It then fails on
# --apply_chat_template and ignores add_bos_token, so a user must choose that by the base URL.
_HARNESS = "/lm-eval"
_LITTLE = 1 << 16  # characters or ids


class TokenizeBody(Body):
    # Those that change a chat's prompt.
    options = frozenset(
        {"tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"}
        | {"add_generation_prompt", "continue_final_message"}
    )
    unsupported: ClassVar = {
        "chat_template": (),
        **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
    }

    model: str | None = None
    prompt: str | None = None
    messages: Objects | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[Ids, Field(max_length=MAX_PROMPT_IDS)]


class Tokens(Dialect):
    def routes(self) -> Sequence[Route]:
        usual: list[Route] = [
            ("POST", "/tokenize", self.tokenize),
            ("POST", "/detokenize", self.detokenize),
        ]
        more: list[Route] = [
            ("GET", "/tokenizer_info", self.tokenizer_info),
            ("POST", "/v1/completions", OpenAi(self.llm, self.metrics).completions),
        ]
        return usual + [(method, _HARNESS + path, run) for method, path, run in usual + more]

    async def tokenize(self, body: TokenizeBody) -> Response:
        async def make() -> Bulky:
            tokenizer = self._tokenizer(body.model)
            if (body.prompt is None) == (body.messages is None):
                raise InvalidArgument("Send either a prompt or messages.", "prompt")
            if body.prompt is None:
                ids = await self._chat_ids(body)
            else:
                ids = await self._raw_ids(tokenizer, body.prompt, body)
            spelt = None
            spell = cache(tokenizer.backend.id_to_token)
            if body.return_token_strs:
                spelt = await _aside(ids, lambda: [*map(spell, ids)])
            context = self.llm.info.context_length
            return Bulky(count=len(ids), max_model_len=context, tokens=ids, token_strs=spelt)

        return Deferred(make, self)

    async def detokenize(self, body: DetokenizeBody) -> Response:
        async def make() -> dict[str, str]:
            tokenizer = self._tokenizer(body.model)
            return {"prompt": await _aside(body.tokens, lambda: _decoded(tokenizer, body.tokens))}

        return Deferred(make, self)

    async def tokenizer_info(self) -> Response:
        pretrained = self._tokenizer(None).pretrained
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        info: dict[str, Any] = {name: pretrained.special_tokens_map.get(name) for name in names}
        info["tokenizer_class"] = type(pretrained).__name__
        info["model_max_length"] = self.llm.info.context_length
        return Json(info | {"chat_template": self.llm.chat_template})

    def _tokenizer(self, model: str | None) -> Tokenizer:
        chosen_adapter(self.llm, model, None)
        return own_tokenizer(self.llm)

    async def _chat_ids(self, body: TokenizeBody) -> list[int]:
        if body.add_special_tokens:
            raise UnsupportedOption(
                "A chat template adds the special tokens itself. Leave add_special_tokens out.",
                "add_special_tokens",
            )
        inputs = body.given_options() | {"messages": body.messages}
        return await prompt_ids(self.llm, body.model, inputs)

    async def _raw_ids(self, tokenizer: Tokenizer, text: str, body: TokenizeBody) -> list[int]:
        for name in body.given_options():
            raise ConflictingInputs(f"{name} needs messages, not a prompt.", name)

        def encode() -> list[int]:
            check_limit("prompt", text_size("prompt", text), MAX_PROMPT_BYTES, "bytes")
            return tokenizer.encode(text, add_bos=body.add_special_tokens is not False)

        return await _aside(text, encode)


async def _aside(given: Sized, work: Callable[[], T]) -> T:
    """Small work must not wait in line behind a book."""
    return await (asyncio.to_thread(work) if len(given) <= _LITTLE else in_turn(work))


def _decoded(tokenizer: Tokenizer, ids: list[int]) -> str:
    backend = tokenizer.backend
    for token_id in set(ids):
        if not 0 <= token_id < 2**31 or backend.id_to_token(token_id) is None:
            raise InvalidArgument(
                f"tokens has {brief(token_id)}, which is no id of this model's tokenizer.", "tokens"
            )
    # Unlike `decode`, the batch call lets other threads run.
    return str(backend.decode_batch([ids], skip_special_tokens=False)[0])
