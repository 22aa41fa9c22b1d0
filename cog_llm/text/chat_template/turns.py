"""The markers with which a chat template opens and ends a turn."""

import re
from collections.abc import Collection

from ..tokenizer import Tokenizer, any_of
from . import probes
from .renderer import ChatRenderer

_MARKER = re.compile(r"<[^\s<>]{1,40}>|\[/?[A-Z_]{2,40}\]")
_NO_PROMPT = {"add_generation_prompt": False}


def plain_turn_markers(renderer: ChatRenderer) -> list[str]:
    """Return the template's turn markers that the tokenizer has, but does not call special.

    Left so, they would show in a reply, and a message could forge a turn with them.
    """
    encoder = renderer.encoder
    render = renderer.capabilities.try_render
    turns = [probes.question(), probes.answer(), probes.question()]
    system = {"role": "system", "content": probes.VALUE}
    text = render(encoder, [system, *turns]) or render(encoder, turns)
    added = encoder.tokenizer.backend.get_added_tokens_decoder().values()
    plain = [token.content for token in added if not token.special]
    found = any_of(filter(_MARKER.fullmatch, plain)).findall(text)
    return [marker for marker in dict.fromkeys(found) if not renderer.format.has_markup(marker)]


def turn_end(renderer: ChatRenderer, end_ids: Collection[int]) -> str | None:
    """Return the marker that ends an assistant's turn, unless an end token does so already."""
    encoder = renderer.encoder
    exchange = [probes.question(), probes.answer()]
    # The last turn comes first, since some templates end earlier ones with other markup.
    for turns in (exchange, [*exchange, probes.question()]):
        text = renderer.capabilities.try_render(encoder, turns, (), _NO_PROMPT)
        markers = _leading_markers(encoder.tokenizer, text.partition(probes.ANSWER)[2])
        if markers:
            break
    for marker in markers:
        if encoder.tokenizer.special_ids.get(marker) in end_ids:
            return None
        if not renderer.format.has_markup(marker):
            return marker
    return None


def _leading_markers(tokenizer: Tokenizer, text: str) -> list[str]:
    markers = []
    text = text.lstrip()
    while match := tokenizer.special_text.match(text) or _MARKER.match(text):
        markers.append(match[0])
        text = text[match.end() :].lstrip()
    return markers
