"""Choosing a request's template, and tokenising the result once."""

from dataclasses import dataclass
from typing import Any

from ..errors import (
    ChatTemplateError,
    InvalidMessages,
    PromptRequired,
    PromptTooLong,
    UnsupportedOption,
)
from ..request.inputs import SWITCHES, Inputs
from ..request.limits import MAX_PROMPT_BYTES
from ..request.results import Prompt
from ..request.tools import with_tools_in_text
from ..system.log import logger
from ..text.chat import ChatEncoder, RenderedChat
from ..text.decoding import Decoder
from ..text.templates import format_prompt

# Ordinary text has about four characters a token. A prompt this many times the limit is judged
# by its start, so that megabytes are not tokenised only to be refused.
_SUSPECT_CHARS_PER_TOKEN = 16


def _choose_form(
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
    for name in ("chat_template_kwargs", "tools", *inputs.template_variables.keys() & SWITCHES):
        if getattr(inputs, name) is not None:
            raise ChatTemplateError(
                f"{name} has no effect, since this prompt does not go through a chat "
                "template. Remove it, or send `messages`.",
                name,
            )
    text = format_prompt(inputs.prompt, template, system, MAX_PROMPT_BYTES)
    if not text.strip():
        raise _prompt_required()
    return text


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    chat: ChatEncoder | None  # None for a hosted API, which renders and tokenises itself
    max_tokens: int
    template: str | None = None
    system_prompt: str | None = None
    add_bos: bool = True

    @property
    def has_chat(self) -> bool:
        return self.chat is None or self.chat.available

    def build(self, inputs: Inputs) -> Prompt:
        chat = self.chat
        if chat and inputs.prompt_ids is not None:
            ids = self._checked(list(inputs.prompt_ids))
            return Prompt("".join(map(Decoder(chat.tokenizer.token_bytes).feed, ids)), ids)
        form = _choose_form(inputs, self.template, self.system_prompt, self.has_chat)
        if chat is None:
            return Prompt(form, []) if isinstance(form, str) else Prompt("", [], form)
        if isinstance(form, str):
            self._refuse_if_far_too_long(chat, form)
            add_bos = self.add_bos if inputs.add_bos is None else inputs.add_bos
            return Prompt(form, self._checked(chat.tokenizer.encode(form, add_bos=add_bos)))
        if inputs.image:
            _check_for_images(chat, form, inputs)
            return Prompt("", [], form)
        rendered = _render_chat(chat, form, inputs)
        self._refuse_if_far_too_long(chat, rendered.text)
        return Prompt(rendered.text, self._checked(chat.encode(rendered)))

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise _prompt_required()
        if len(ids) > self.max_tokens:
            raise self._too_long(str(len(ids)))
        return ids

    def _refuse_if_far_too_long(self, chat: ChatEncoder, text: str) -> None:
        length = _SUSPECT_CHARS_PER_TOKEN * (self.max_tokens + 1000)
        while len(text) > 2 * length:
            count = len(chat.tokenizer.encode(text[:length]))
            if count > self.max_tokens + 1000:
                raise self._too_long(f"over {count}")
            length *= 4

    def _too_long(self, count: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt has {count} tokens, but this model takes at most {self.max_tokens}. "
            "Shorten it.",
            "prompt",
        )


def _check_for_images(chat: ChatEncoder, messages: list[dict[str, Any]], inputs: Inputs) -> None:
    """The engine will render them, so neither our template nor our guard for turns can be used."""
    if chat.is_replaced:
        raise UnsupportedOption(
            "The engine renders a prompt with images, and would not use this deployment's "
            "chat template. Put that template among the model's files instead.",
            "image",
        )
    if match := chat.find_special([messages, inputs.template_variables]):
        raise InvalidMessages(
            f"A prompt with images cannot have the text of a special token. Remove {match!r}.",
            "messages",
        )


def _render_chat(chat: ChatEncoder, messages: list[dict[str, Any]], inputs: Inputs) -> RenderedChat:
    variables, tools = inputs.template_variables, inputs.tools
    if chat.knows_tools:
        variables |= {"tools": tools.for_template()} if tools else {}
    elif tools or any("tool_calls" in message for message in messages):
        messages = with_tools_in_text(messages, tools if tools and tools.allowed else None)
    try:
        return chat.render(messages, variables)
    except ChatTemplateError:
        if [message["role"] for message in messages[:2]] != ["system", "user"]:
            raise
    # Some templates, such as Gemma's and early Mistral's, have no system role.
    system, first, *rest = messages
    first = first | {"content": f"{system['content']}\n\n{first['content']}"}
    return chat.render([first, *rest], variables)


def _prompt_required() -> PromptRequired:
    return PromptRequired("The prompt is blank. Send a `prompt` or `messages`.", "prompt")
