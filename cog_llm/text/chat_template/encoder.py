"""Chat messages to token ids, such that their content cannot forge a turn.

Harmless messages are rendered and tokenised as transformers does it. Otherwise special-token text
in them is swapped for placeholders while the template runs. The special tokens left in the result
are the template's own: they become secret aliases, the placeholders become their text again, and
a copy of the tokenizer that knows only the aliases tokenises the whole in one pass.

transformers' `sanitize_control_tokens` does not serve: it skips object keys, also escapes harmless
tags such as `</think>`, and switches a flag on a tokenizer that our threads share.
"""

import copy
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...errors import ChatTemplateError, InvalidArgument
from ..tokenizer import Tokenizer
from ..windows import encode_with

Message = Mapping[str, Any]

# Arguments of `apply_chat_template` that would change more than the template's variables.
_RESERVED = frozenset(
    {"conversation", "conversations", "messages", "tools", "chat_template", "tokenize", "self"}
    | {"return_assistant_tokens_mask", "sanitize_control_tokens", "tokenizer_kwargs"}
)


@dataclass(frozen=True, slots=True)
class RenderedChat:
    text: str
    guarded: str | None  # the text with aliases, if the content has special-token text


class ChatEncoder:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, *, adds_bos: bool = False
    ) -> None:
        """With `adds_bos`, a chat gets the tokenizer's BOS if the template gives it none."""
        self._adds_bos = adds_bos
        self.tokenizer = tokenizer
        self._template = template
        self.is_replaced = template is not None
        source = template or tokenizer.pretrained.chat_template
        self.available = bool(source)
        self.source = str(source or "")  # a model may have several templates
        self.sources = list(source.values()) if isinstance(source, dict) else [self.source]
        # Digits pass through a template's filters and `tojson` unchanged.
        secret = f"{secrets.randbits(100):031d}"
        self._aliases = {text: f"{secret}{i:07d}" for text, i in tokenizer.special_ids.items()}
        self._texts = {alias: text for text, alias in self._aliases.items()}
        self._alias_or_special = re.compile(rf"{secret}\d{{7}}|{tokenizer.special_text.pattern}")
        self._trusted = f"{secrets.randbits(100):031d}"
        self.filler = f"{secrets.randbits(100):031d}"  # it is taken out of what is rendered
        unknown = tokenizer.pretrained.unk_token_id
        self._forgeable = set(tokenizer.special_ids.values()) - {unknown}

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        shield: Callable[[Any], Message] | None = None,
    ) -> RenderedChat:
        """Apply the template. `shield` may put `filler` into each message for that time."""
        if not self.available:
            raise ChatTemplateError(
                "This model has no chat template. Send `prompt` instead of `messages`, or give "
                "the deployment a `chat_template`.",
                "messages",
            )
        given: Any = [list(messages), dict(variables)]
        is_harmless = self.find_special(given) is None
        turns, named = given if is_harmless else self._mask(given)
        if shield:
            text = self._apply_template([*map(shield, turns)], named).replace(self.filler, "")
        else:
            text = self._apply_template(turns, named)
        if self._trusted in text:
            spelling = self.tokenizer.backend.id_to_token
            text = re.sub(rf"{self._trusted}(\d{{7}})", lambda m: spelling(int(m[1])), text)
        if is_harmless:
            return RenderedChat(text, None)
        plain = self._alias_or_special.sub(lambda match: self._texts.get(match[0], match[0]), text)
        return RenderedChat(plain, self._swap(text))

    def trusted(self, markup: str) -> str:
        """Markup of our own, in a form whose special tokens count as such in a message."""
        ids = self.tokenizer.special_ids
        return self.tokenizer.special_text.sub(lambda m: f"{self._trusted}{ids[m[0]]:07d}", markup)

    def encode(self, chat: RenderedChat) -> list[int]:
        ids = self._encode(chat)
        return self.tokenizer.with_bos(ids) if self._adds_bos else ids

    def _encode(self, chat: RenderedChat) -> list[int]:
        if chat.guarded is not None:
            return self._encode_guarded(chat.guarded)
        ids = self.tokenizer.encode(chat.text)
        written = len(self.tokenizer.special_text.findall(chat.text))
        # A normaliser can make a special token out of look-alike characters.
        if len([*filter(self._forgeable.__contains__, ids)]) > written:
            return self._encode_guarded(self._swap(chat.text))
        return ids

    def find_special(self, value: Any) -> str | None:
        """A special token whose text is anywhere in a JSON value."""
        pending = [value]
        for item in pending:
            if isinstance(item, str):
                match = self.tokenizer.special_text.search(item)
                if match:
                    return match[0]
            elif isinstance(item, (list, tuple)):
                pending += item
            elif isinstance(item, (dict, Mapping)):  # the first is much sooner tested
                pending += (*item, *item.values())
        return None

    def syntax_error(self) -> str | None:
        """Compile the template, which the first request would otherwise wait for."""
        from jinja2 import TemplateSyntaxError

        try:
            self.render([{"role": "user", "content": "Hi"}], {})
        except ChatTemplateError as error:
            cause = error.__cause__
            if isinstance(cause, TemplateSyntaxError):
                return f"line {cause.lineno}: {cause.message}"
        return None

    def _apply_template(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if not variables.get("continue_final_message"):
            variables = {"add_generation_prompt": True} | variables
        try:
            text: str = self.tokenizer.pretrained.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ChatTemplateError(
                f"The chat template refused the messages: {str(error)[:300]!r}. Change their "
                "roles or order to suit the model.",
                "messages",
            ) from error
        return text

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.tokenizer.special_text.sub(lambda match: self._aliases[match[0]], value)
        if isinstance(value, Mapping):
            return {self._mask(key): self._mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._mask(item) for item in value]
        return value

    def _swap(self, text: str) -> str:
        return self._alias_or_special.sub(
            lambda match: self._texts.get(match[0]) or self._aliases[match[0]], text
        )

    def _encode_guarded(self, text: str) -> list[int]:
        backend, real_ids = self._guarded_backend
        ids = []
        for token_id in encode_with(backend, text):
            if token_id in self._forgeable:
                # A Unigram vocabulary holds its special tokens as ordinary pieces too.
                spelling = backend.id_to_token(token_id)
                ids += [token.id for char in spelling for token in backend.model.tokenize(char)]
            else:
                ids.append(real_ids.get(token_id, token_id))
        return ids

    @cached_property
    def _guarded_backend(self) -> tuple[Any, dict[int, int]]:
        from tokenizers import AddedToken

        backend = copy.deepcopy(self.tokenizer.backend)
        backend.encode_special_tokens = True
        specials = {i: t for i, t in backend.get_added_tokens_decoder().items() if t.special}
        backend.add_tokens(
            [
                AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in specials.values()
            ]
        )
        return backend, {
            backend.token_to_id(self._aliases[t.content]): i for i, t in specials.items()
        }


def check_variables(variables: Mapping[str, Any]) -> None:
    reserved = sorted(_RESERVED & variables.keys())
    if reserved:
        raise InvalidArgument(
            f"chat_template_kwargs cannot set '{reserved[0]}'. It only passes variables to the "
            "model's chat template.",
            "chat_template_kwargs",
        )
