"""What has been said and set so far, and the request that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...request.options import TYPES, FrontEnd, offered_in
from ..input_flags import read_input_flags

# Nobody here could answer a call, and every turn is a whole message.
_NOT_HERE = {"tools", "tool_choice", "parallel_tool_calls"}
_NOT_HERE |= {"add_generation_prompt", "continue_final_message"}
INPUTS = sorted({*offered_in(FrontEnd.CHAT), "system_prompt", "json_schema"} - _NOT_HERE)


@dataclass
class ChatTurn:
    """A user's message, with the reply so far."""

    prompt: str
    content: str = ""
    reasoning: str = ""

    @property
    def is_answered(self) -> bool:
        return bool(self.content.strip())


class Conversation:
    """The turns of a chat, and the inputs that go with every request."""

    def __init__(self) -> None:
        self.turns: list[ChatTurn] = []
        self.system_prompt: str | None = None  # None leaves it to the deployment
        self.inputs: dict[str, Any] = {}

    def set_inputs(self, pairs: Sequence[str]) -> None:
        """Check and set inputs that are given as NAME=VALUE."""
        given = read_input_flags(pairs, INPUTS)
        for name, value in given.items():
            TYPES[name].check(name, value)
        self.system_prompt = given.pop("system_prompt", self.system_prompt)
        self.inputs |= given

    def request(self, prompt: str) -> dict[str, Any]:
        """Return the body of the chat completion that answers `prompt`."""
        messages = []
        if self.system_prompt:
            messages.append({"role": "system", "content": self.system_prompt})
        for turn in self.turns:
            if turn.is_answered:
                answer = {"role": "assistant", "content": turn.content}
                if turn.reasoning:
                    answer["reasoning_content"] = turn.reasoning
                messages += [{"role": "user", "content": turn.prompt}, answer]
        messages.append({"role": "user", "content": prompt})
        body = dict(self.inputs)
        if "json_schema" in body:
            body["guided_json"] = body.pop("json_schema")
        return body | {
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
