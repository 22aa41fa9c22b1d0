"""Choosing a request's template, and tokenising the result once."""

from dataclasses import dataclass
from typing import Any

from ..errors import ChatTemplateError, InvalidMessages, PromptRequired, PromptTooLong
from ..request.inputs import Inputs
from ..request.tools import with_tools_in_text
from ..system.log import logger
from ..text.chat import ChatEncoder, RenderedChat
from ..text.decoding import Decoder
from ..text.templates import format_prompt

# Ordinary text has about four characters a token. A prompt this many times the limit is judged
# by its start, which spares tokenising megabytes only to refuse them.
_SUSPECT_CHARS_PER_TOKEN = 16


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    ids: list[int]  # none if the engine tokenises it
    messages: list[dict[str, Any]] | None = None  # if the engine renders it too


def choose_form(
    inputs: Inputs, template: str | None, system: str | None, has_chat: bool
) -> str | list[dict[str, Any]]:
    """The filled-in template, or else the messages for a chat template."""
    system = system if inputs.system_prompt is None else inputs.system_prompt
    messages, template = inputs.messages, inputs.prompt_template or template
    if messages is None and not template and has_chat:
        if not inputs.prompt.strip():
            raise _prompt_required()
        messages = [{"role": "user", "content": inputs.prompt}]
    if messages is not None:
        if messages[0]["role"] == "system":
            if inputs.system_prompt:
                logger.warning("system_prompt is not used: the messages bring their own.")
        elif system:
            messages = [{"role": "system", "content": system}, *messages]
        return messages
    for name in ("chat_template_kwargs", "tools"):
        if getattr(inputs, name):
            raise ChatTemplateError(
                f"{name} has no effect, since this prompt does not go through a chat "
                "template. Remove it, or send `messages`.",
                name,
            )
    text = format_prompt(inputs.prompt, template, system)
    if not text.strip():
        raise _prompt_required()
    return text


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    chat: ChatEncoder
    max_tokens: int
    template: str | None = None
    system_prompt: str | None = None
    add_bos: bool = True

    def build(self, inputs: Inputs) -> Prompt:
        if inputs.prompt_ids is not None:
            ids = self._checked(list(inputs.prompt_ids))
            decoder = Decoder(self.chat.tokenizer.token_bytes)
            return Prompt("".join(map(decoder.feed, ids)), ids)
        rendered = self._render(inputs)
        text = rendered if isinstance(rendered, str) else rendered.text
        self._refuse_if_far_too_long(text)
        if not isinstance(rendered, str):
            return Prompt(text, self._checked(self.chat.encode(rendered)))
        add_bos = self.add_bos if inputs.add_bos is None else inputs.add_bos
        return Prompt(text, self._checked(self.chat.tokenizer.encode(text, add_bos=add_bos)))

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise _prompt_required()
        if len(ids) > self.max_tokens:
            raise self._too_long(str(len(ids)))
        return ids

    def _render(self, inputs: Inputs) -> str | RenderedChat:
        form = choose_form(inputs, self.template, self.system_prompt, self.chat.available)
        return form if isinstance(form, str) else self._render_chat(form, inputs)

    def for_images(self, inputs: Inputs) -> Prompt:
        """The engine will render it, so our guard against forged turns cannot be used."""
        messages = choose_form(inputs, None, self.system_prompt, has_chat=True)
        assert not isinstance(messages, str)
        if match := self.chat.find_special([messages, inputs.chat_template_kwargs]):
            raise InvalidMessages(
                f"A prompt with images cannot have the text of a special token. Remove {match!r}.",
                "messages",
            )
        return Prompt("", [], messages)

    def _render_chat(self, messages: list[dict[str, Any]], inputs: Inputs) -> RenderedChat:
        variables, tools = inputs.chat_template_kwargs or {}, inputs.tools
        if self.chat.knows_tools:
            variables = variables | ({"tools": tools.for_template()} if tools else {})
        elif tools or any("tool_calls" in message for message in messages):
            messages = with_tools_in_text(messages, tools if tools and tools.allowed else None)
        try:
            return self.chat.render(messages, variables)
        except ChatTemplateError:
            if [message["role"] for message in messages[:2]] != ["system", "user"]:
                raise
        # Some templates, such as Gemma's and early Mistral's, have no system role.
        system, first, *rest = messages
        first = first | {"content": f"{system['content']}\n\n{first['content']}"}
        return self.chat.render([first, *rest], variables)

    def _refuse_if_far_too_long(self, text: str) -> None:
        length = _SUSPECT_CHARS_PER_TOKEN * (self.max_tokens + 1000)
        while len(text) > 2 * length:
            count = len(self.chat.tokenizer.encode(text[:length]))
            if count > self.max_tokens + 1000:
                raise self._too_long(f"over {count}")
            length *= 4

    def _too_long(self, count: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt has {count} tokens, but this model takes at most {self.max_tokens}. "
            "Shorten it.",
            "prompt",
        )


def _prompt_required() -> PromptRequired:
    return PromptRequired("The prompt is blank. Send a `prompt` or `messages`.", "prompt")
