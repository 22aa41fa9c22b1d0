"""Choosing a request's template, and tokenising the result once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ChatTemplateError, PromptRequired, PromptTooLong
from ..inputs import Inputs
from ..log import logger
from .chat import ChatEncoder, Message, RenderedChat
from .templates import format_prompt

# Ordinary text has about four characters a token. A prompt this many times the limit is judged
# by its start, which spares tokenising megabytes only to refuse them.
_SUSPECT_CHARS_PER_TOKEN = 16


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    ids: list[int]


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    chat: ChatEncoder
    max_tokens: int
    template: str | None = None
    system_prompt: str | None = None
    add_bos: bool = True

    def build(self, inputs: Inputs) -> Prompt:
        rendered = self._render(inputs)
        text = rendered if isinstance(rendered, str) else rendered.text
        self._refuse_if_far_too_long(text)
        if isinstance(rendered, str):
            ids = self.chat.tokenizer.encode(text, add_bos=self.add_bos)
        else:
            ids = self.chat.encode(rendered)
        if not ids:
            raise _prompt_required()
        if len(ids) > self.max_tokens:
            raise self._too_long(str(len(ids)))
        return Prompt(text, ids)

    def _render(self, inputs: Inputs) -> str | RenderedChat:
        system = self.system_prompt if inputs.system_prompt is None else inputs.system_prompt
        variables = inputs.chat_template_kwargs or {}
        if inputs.messages is not None:
            if inputs.messages[0]["role"] != "system":
                return self._render_chat(system, inputs.messages, variables)
            if inputs.system_prompt:
                logger.warning("system_prompt is not used: the messages bring their own.")
            return self.chat.render(inputs.messages, variables)
        template = inputs.prompt_template or self.template
        if not template and self.chat.available:
            if not inputs.prompt.strip():
                raise _prompt_required()
            user = {"role": "user", "content": inputs.prompt}
            return self._render_chat(system, [user], variables)
        if variables:
            raise ChatTemplateError(
                "chat_template_kwargs has no effect, since this prompt does not go through a "
                "chat template. Remove it, or send `messages`.",
                "chat_template_kwargs",
            )
        text = format_prompt(inputs.prompt, template, system)
        if not text.strip():
            raise _prompt_required()
        return text

    def _render_chat(
        self, system: str | None, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> RenderedChat:
        if not system:
            return self.chat.render(messages, variables)
        try:
            return self.chat.render([{"role": "system", "content": system}, *messages], variables)
        except ChatTemplateError:
            if messages[0]["role"] != "user":
                raise
        # Some templates, such as Gemma's and early Mistral's, have no system role.
        first: Message = messages[0] | {"content": f"{system}\n\n{messages[0]['content']}"}
        return self.chat.render([first, *messages[1:]], variables)

    def _refuse_if_far_too_long(self, text: str) -> None:
        length = _SUSPECT_CHARS_PER_TOKEN * (self.max_tokens + 1000)
        if len(text) > 2 * length:
            count = len(self.chat.tokenizer.encode(text[:length]))
            if count > self.max_tokens + 1000:
                raise self._too_long(f"over {count}")

    def _too_long(self, count: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt has {count} tokens, but this model takes at most {self.max_tokens}. "
            "Shorten it.",
            "prompt",
        )


def _prompt_required() -> PromptRequired:
    return PromptRequired("The prompt is blank. Send a `prompt` or `messages`.", "prompt")
