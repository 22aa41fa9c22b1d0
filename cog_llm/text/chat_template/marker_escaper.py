"""Keeping a message whole where it spells a marker at which the chat template cuts text.

Qwen's template, for one, keeps only what follows the last `</think>` of a past answer. A few digits
inside the marker hide it while the template runs, and are then taken out.
"""

import re
from collections.abc import Sequence

from ..tokenizer import any_of
from .encoder import ChatEncoder
from .probes import Message

# The opening and the closing tag of each way to write reasoning into a past reply.
ReasoningTags = Sequence[tuple[str, str]]

# A string in the template's source. Switches such as /no_think are meant to be read, and so stay.
_MARKER = re.compile(r"""(['"])(?:\\n|\s)*([<\[#\u25c1][^'"\\\n]{2,40}?)(?:\\n|\s)*\1""")


def split_reasoning(message: Message, tags: ReasoningTags) -> tuple[str, str]:
    """Return the reasoning that a reply's content opens with, tags and all, and the rest."""
    content: str = message["content"]
    if message["role"] == "assistant":
        for opening, closing in tags:
            if content.lstrip().startswith(opening):
                answer = content.partition(closing)[2].lstrip()
                return content.removesuffix(answer), answer
    return "", content


class MarkerEscaper:
    """Hides from a template the markers that its source mentions."""

    def __init__(self, encoder: ChatEncoder, tags: ReasoningTags) -> None:
        found = {match[2] for source in encoder.sources for match in _MARKER.finditer(source)}
        self._markers = any_of(text for text in found if encoder.find_special(text) is None)
        self._filler = encoder.filler
        self._tags = tags

    def is_needed(self, messages: Sequence[Message]) -> bool:
        texts = (message["content"] for message in messages)
        return any(self._markers.search(text) for text in texts if isinstance(text, str))

    def escape(self, message: Message) -> Message:
        """Hide the markers in a message. What becomes of past reasoning is up to the template."""
        content = message["content"]
        if isinstance(content, list):
            parts = [p | {"text": self._hide(p["text"])} if "text" in p else p for p in content]
            return message | {"content": parts}
        if not content:
            return message
        reasoning, text = split_reasoning(message, self._tags)
        return message | {"content": reasoning + self._hide(text)}

    def _hide(self, text: str) -> str:
        return self._markers.sub(lambda match: match[0][0] + self._filler + match[0][1:], text)
