"""Chat messages to token ids, such that their content cannot forge a turn.

Harmless messages are rendered and tokenised as transformers does it. Otherwise special-token text
in them is swapped for secret aliases while the template runs. The special tokens left in the result
are the template's own. Then the two change places, and a copy of the tokenizer to which only the
aliases are special tokenises the whole in one pass.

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
    """A chat's prompt, before it is tokenised."""

    text: str
    # If the content has special-token text: the text with aliases for the template's own tokens.
    aliased: str | None


def _secret() -> str:
    """Make a secret of digits, which pass through a template's filters and `tojson` unchanged."""
    return f"{secrets.randbits(100):031d}"


class ChatEncoder:
    """Runs a chat template, and tokenises what it renders.

    With `adds_bos`, a chat gets the tokenizer's BOS if the template gives it none.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, *, adds_bos: bool = False
    ) -> None:
        source = template or tokenizer.pretrained.chat_template
        self.tokenizer = tokenizer
        self.is_replaced = template is not None
        self.available = bool(source)
        self.source = str(source or "")
        # A model may have several templates, by name.
        self.sources = list(source.values()) if isinstance(source, dict) else [self.source]
        self.filler = _secret()  # it is taken out of what is rendered
        self._template = template
        self._adds_bos = adds_bos
        prefix = _secret()
        self._aliases = {text: f"{prefix}{i:07d}" for text, i in tokenizer.special_ids.items()}
        self._texts = {alias: text for text, alias in self._aliases.items()}
        self._alias_or_special = re.compile(rf"{prefix}\d{{7}}|{tokenizer.special_text.pattern}")
        self._trusted = _secret()
        self._forgeable = set(tokenizer.special_ids.values()) - {tokenizer.pretrained.unk_token_id}

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        escape: Callable[[Any], Message] | None = None,
    ) -> RenderedChat:
        """Apply the template. `escape` may put `filler` into each message while it runs."""
        if not self.available:
            raise ChatTemplateError(
                "This model has no chat template. Send `prompt` instead of `messages`, or give "
                "the deployment a `chat_template`.",
                "messages",
            )
        messages = list(messages)
        is_harmless = self.find_special([messages, variables]) is None
        if not is_harmless:
            messages = self._with_aliases(messages)
            variables = self._with_aliases(variables)
        if escape:
            messages = [escape(message) for message in messages]
        text = self._apply_template(messages, dict(variables)).replace(self.filler, "")
        if self._trusted in text:
            spell = self.tokenizer.backend.id_to_token
            text = re.sub(rf"{self._trusted}(\d{{7}})", lambda match: spell(int(match[1])), text)
        if is_harmless:
            return RenderedChat(text, None)
        plain = self._alias_or_special.sub(lambda match: self._texts.get(match[0], match[0]), text)
        return RenderedChat(plain, self._swap_aliases(text))

    def trusted(self, markup: str) -> str:
        """Rewrite markup of our own so that its special tokens count as such inside a message."""
        ids = self.tokenizer.special_ids
        return self.tokenizer.special_text.sub(lambda m: f"{self._trusted}{ids[m[0]]:07d}", markup)

    def encode(self, chat: RenderedChat) -> list[int]:
        """Tokenise a rendered chat. Only the template's own special tokens become special ids."""
        if chat.aliased is None:
            ids = self.tokenizer.encode(chat.text)
            written = len(self.tokenizer.special_text.findall(chat.text))
            # A normaliser can make a special token out of look-alike characters.
            if sum(map(self._forgeable.__contains__, ids)) > written:
                ids = self._encode_aliased(self._swap_aliases(chat.text))
        else:
            ids = self._encode_aliased(chat.aliased)
        return self.tokenizer.with_bos(ids) if self._adds_bos else ids

    def find_special(self, value: Any) -> str | None:
        """Return a special token whose text is anywhere in a JSON value."""
        pending = [value]
        for item in pending:
            if isinstance(item, str):
                match = self.tokenizer.special_text.search(item)
                if match:
                    return match[0]
            elif isinstance(item, (list, tuple)):
                pending += item
            elif isinstance(item, Mapping):
                pending += item.keys()
                pending += item.values()
        return None

    def syntax_error(self) -> str | None:
        """Compile the template, and describe its syntax error if it has one."""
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

    def _with_aliases(self, value: Any) -> Any:
        """Copy a JSON value, with aliases in the place of special-token text."""
        if isinstance(value, str):
            return self.tokenizer.special_text.sub(lambda match: self._aliases[match[0]], value)
        if isinstance(value, Mapping):
            return {self._with_aliases(k): self._with_aliases(v) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._with_aliases(item) for item in value]
        return value

    def _swap_aliases(self, text: str) -> str:
        """Turn each alias into its token's text, and each token's text into its alias."""
        return self._alias_or_special.sub(
            lambda match: self._texts.get(match[0]) or self._aliases[match[0]], text
        )

    def _encode_aliased(self, text: str) -> list[int]:
        backend, real_ids = self._alias_backend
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
    def _alias_backend(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer to which only the aliases are special, and the real id for each of theirs."""
        from tokenizers import AddedToken

        backend = copy.deepcopy(self.tokenizer.backend)
        backend.encode_special_tokens = True
        aliases = {}
        for token_id, token in backend.get_added_tokens_decoder().items():
            if token.special:
                alias = self._aliases[token.content]
                aliases[token_id] = AddedToken(
                    alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
        backend.add_tokens(list(aliases.values()))
        real_ids = {backend.token_to_id(alias.content): i for i, alias in aliases.items()}
        return backend, real_ids


def check_variables(variables: Mapping[str, Any]) -> None:
    """Refuse `chat_template_kwargs` that transformers would take for its own arguments."""
    reserved = sorted(_RESERVED & variables.keys())
    if reserved:
        raise InvalidArgument(
            f"chat_template_kwargs cannot set '{reserved[0]}'. It only passes variables to the "
            "model's chat template.",
            "chat_template_kwargs",
        )
