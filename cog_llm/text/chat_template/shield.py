"""Keeping a message whole where it spells a marker at which the chat template cuts text.

Qwen's template, for one, keeps only what follows the last `</think>` of a past answer. A few digits
inside the marker hide it while the template runs, and are then taken out.
"""

import re
from collections.abc import Sequence

from ..tokenizer import any_of
from .encoder import ChatEncoder
from .probes import Message

# The opening and the closing of each way to write a thought into a past reply.
ReasoningTags = Sequence[tuple[str, str]]

# A string in the template's source. Switches such as /no_think are meant to be read, and so stay.
_MARKER = re.compile(r"""(['"])(?:\\n|\s)*([<\[#\u25c1][^'"\\\n]{2,40}?)(?:\\n|\s)*\1""")


def split_reasoning(message: Message, tags: ReasoningTags) -> tuple[str, str]:
    """Return the thought that a reply's content opens with, tags and all, and the rest."""
    content: str = message["content"]
    for opening, closing in tags if message["role"] == "assistant" else ():
        if content.lstrip().startswith(opening):
            answer = content.partition(closing)[2].lstrip()
            return content[: len(content) - len(answer)], answer
    return "", content


class Shield:
    def __init__(self, chat: ChatEncoder, tags: ReasoningTags) -> None:
        found = {match[2] for source in chat.sources for match in _MARKER.finditer(source)}
        self._markers = any_of(text for text in found if chat.find_special(text) is None)
        self._filler = chat.filler
        self._tags = tags

    def is_needed(self, messages: Sequence[Message]) -> bool:
        texts = (message["content"] for message in messages)
        return any(self._markers.search(text) for text in texts if isinstance(text, str))

    def apply(self, message: Message) -> Message:
        """Hide the markers in its text. What becomes of a past thought is up to the template."""
        content = message["content"]
        if isinstance(content, list):
            parts = [p | {"text": self._hidden(p["text"])} if "text" in p else p for p in content]
            return message | {"content": parts}
        if not content:
            return message
        thought, text = split_reasoning(message, self._tags)
        return message | {"content": thought + self._hidden(text)}

    def _hidden(self, text: str) -> str:
        return self._markers.sub(lambda match: match[0][0] + self._filler + match[0][1:], text)
