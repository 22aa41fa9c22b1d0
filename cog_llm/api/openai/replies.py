"""Choices in OpenAI's JSON: whole, or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from ...request.results import Completion, Item, TokenLogprob
from ...text.decoding import Decoder
from ...text.tokenizer import Tokenizer
from ...text.tool_calls import ToolCall
from .choices import Choices, Update

Object = dict[str, Any]


def _text(items: Sequence[Item]) -> str:
    return "".join([item for item in items if isinstance(item, str)])


def _logprobs(items: Sequence[Item]) -> list[TokenLogprob]:
    return [item for item in items if isinstance(item, TokenLogprob)]


class Replies(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, choices: Choices, model: str, tokenizer: Tokenizer | None) -> None:
        self._choices = choices
        self._local_tokenizer = tokenizer
        self._wants_logprobs = choices.generations[0].inputs.logprobs is not None
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._local_tokenizer  # an engine without one refuses log-probs
        return self._local_tokenizer

    async def whole(self) -> Object:
        results = await self._choices.results()
        listed = [{"index": n} | self._whole_choice(n, result) for n, result in enumerate(results)]
        return self._head | {"object": self.whole_object, "choices": listed, "usage": self._usage()}

    async def chunks(
        self, *, include_usage: bool, running_usage: bool = False
    ) -> AsyncGenerator[Object, None]:
        head = (
            self._head | {"object": self.chunk_object} | ({"usage": None} if include_usage else {})
        )
        async with aclosing(self._choices.updates()) as updates:
            async for update in updates:
                is_first = update.index not in self._begun
                self._begun.add(update.index)
                for choice in self._chunk_choices(update, is_first):
                    blank = {"index": update.index, "logprobs": None, "finish_reason": None}
                    usage = {"usage": self._usage()} if include_usage and running_usage else {}
                    yield head | {"choices": [blank | choice]} | usage
        if include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        return self._choices.usage()

    def _token(self, token_id: int) -> str:
        """As OpenAI spells it, with a part of a character as escaped bytes."""
        data = self._tokenizer.token_bytes[token_id]
        try:
            return data.decode() or self._tokenizer.backend.id_to_token(token_id) or ""
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _whole_choice(self, index: int, result: Completion) -> Object: ...

    @abstractmethod
    def _chunk_choices(self, update: Update, is_first: bool) -> Iterator[Object]: ...


class ChatReplies(Replies):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, choices: Choices, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(choices, model, tokenizer)
        self._calls_sent = [0] * len(choices.generations)

    def _whole_choice(self, index: int, result: Completion) -> Object:
        message: Object = {"role": "assistant", "content": result.text, "refusal": None}
        if result.tool_calls:
            message["content"] = result.text or None
            message["tool_calls"] = [call.as_openai() for call in result.tool_calls]
        logprobs = self._listed(result.logprobs) if self._wants_logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": result.finish_reason}

    def _chunk_choices(self, update: Update, is_first: bool) -> Iterator[Object]:
        if is_first:
            yield {"delta": {"role": "assistant", "content": ""}}
        text, tokens = _text(update.items), _logprobs(update.items)
        if text or tokens:
            yield {"delta": {"content": text}, "logprobs": self._listed(tokens) if tokens else None}
        for call in update.items:
            if isinstance(call, ToolCall):
                position = {"index": self._calls_sent[update.index]}
                self._calls_sent[update.index] += 1
                yield {"delta": {"tool_calls": [position | call.as_openai()]}}
        if update.result:
            yield {"delta": {}, "finish_reason": update.result.finish_reason}

    def _listed(self, tokens: Sequence[TokenLogprob]) -> Object:
        def entry(token_id: int, logprob: float | None) -> Object:
            data = list(self._tokenizer.token_bytes[token_id]) or None
            return {"token": self._token(token_id), "logprob": logprob, "bytes": data}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top]}
            for token in tokens
            if self._tokenizer.token_bytes[token.id]  # the end token is no part of the content
        ]
        return {"content": content, "refusal": None}


class TextReplies(Replies):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        choices: Choices,
        model: str,
        tokenizer: Tokenizer | None,
        *,
        echo: bool,
        echoes_only: bool,
    ) -> None:
        super().__init__(choices, model, tokenizer)
        self._echo, self._echoes_only = echo, echoes_only
        # Offsets count from the start of the prompt, echoed or not.
        self._offsets = [len(prompt.text) for prompt in choices.prompts]
        prompts = choices.prompts if self._wants_logprobs else []
        self._decoders = [Decoder(self._tokenizer.token_bytes, prompt.ids) for prompt in prompts]

    def _usage(self) -> dict[str, int]:
        return self._choices.usage(counts_output=not self._echoes_only)

    def _whole_choice(self, index: int, result: Completion) -> Object:
        return self._choice(index, [result.text, *result.logprobs], True) | self._ending(result)

    def _chunk_choices(self, update: Update, is_first: bool) -> Iterator[Object]:
        if is_first or update.items:
            yield self._choice(update.index, update.items, is_first)
        if update.result:
            yield {"text": ""} | self._ending(update.result)

    def _ending(self, result: Completion) -> Object:
        return {"finish_reason": "length" if self._echoes_only else result.finish_reason}

    def _choice(self, index: int, items: Sequence[Item], is_first: bool) -> Object:
        items = [] if self._echoes_only else items
        text, tokens, offsets = _text(items), _logprobs(items), []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].feed(token.id))
        if self._echo and is_first:
            prompt = self._choices.prompts[index].text
            scored = self._choices.generations[index].prompt_logprobs
            text, tokens = prompt + text, scored + tokens
            offsets = [*self._prompt_offsets(prompt, scored), *offsets]
        if not self._wants_logprobs:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": [self._token(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_offsets(self, prompt: str, tokens: Sequence[TokenLogprob]) -> Iterator[int]:
        decoder, offset = Decoder(self._tokenizer.token_bytes), 0
        for token in tokens:
            yield min(offset, len(prompt))
            offset += len(decoder.feed(token.id))
            # A special token takes room only if the prompt spelt it out.
            is_special = not self._tokenizer.token_bytes[token.id]
            if is_special and prompt.startswith(name := self._token(token.id), offset):
                offset += len(name)

    def _alternatives(self, token: TokenLogprob) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        found: dict[str, float] = {}
        for token_id, logprob in (*token.top, (token.id, token.logprob)):
            found.setdefault(self._token(token_id), logprob)  # two ids can spell alike
        return found
