"""The markers with which a chat template opens and ends a turn."""

import re
from collections.abc import Collection

from ..tokenizer import any_of
from . import probes
from .encoder import ChatEncoder
from .fitter import Fitter

_MARKER = re.compile(r"<[^\s<>]{1,40}>|\[/?[A-Z_]{2,40}\]")
_NO_PROMPT = {"add_generation_prompt": False}


def plain_turn_markers(fitter: Fitter) -> list[str]:
    """Return the template's turn markers that the tokenizer has, but does not call special.

    Left so, they would show in a reply, and a message could forge a turn with them.
    """
    chat = fitter.chat
    traits = fitter.traits
    turns = [probes.question(), probes.answer(), probes.question()]
    system = {"role": "system", "content": probes.VALUE}
    text = traits.shown(chat, [system, *turns]) or traits.shown(chat, turns) or ""
    added = chat.tokenizer.backend.get_added_tokens_decoder().values()
    plain = [token.content for token in added if not token.special]
    found = any_of(filter(_MARKER.fullmatch, plain)).findall(text)
    return [marker for marker in dict.fromkeys(found) if not fitter.format.has_markup(marker)]


def turn_end(fitter: Fitter, end_ids: Collection[int]) -> str | None:
    """Return the marker that ends an assistant's turn, unless an end token does so already."""
    chat = fitter.chat
    exchange = [probes.question(), probes.answer()]
    # The last turn comes first, since some templates end earlier ones with other markup.
    for turns in (exchange, [*exchange, probes.question()]):
        text = fitter.traits.shown(chat, turns, (), _NO_PROMPT) or ""
        _, answer, after = text.partition(probes.ANSWER)
        markers = _leading_markers(chat, after if answer else "")
        if markers:
            for marker in markers:
                if chat.tokenizer.special_ids.get(marker) in end_ids:
                    return None
                if not fitter.format.has_markup(marker):
                    return marker
            return None
    return None


def _leading_markers(chat: ChatEncoder, text: str) -> list[str]:
    markers = []
    while match := chat.tokenizer.special_text.match(text := text.lstrip()) or _MARKER.match(text):
        markers.append(match[0])
        text = text[match.end() :]
    return markers
